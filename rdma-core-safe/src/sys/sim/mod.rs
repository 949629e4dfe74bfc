//! The simulated device. It stands behind the table of C functions, so all of the library runs above it.
//!
//! A [`Fabric`] is one network. All of its state is a [`World`] under one lock, and all that happens by itself is a
//! task in that world's agenda, which the fabric's thread runs. The functions in [`abi`] translate between C's
//! structs and that state.
//!
//! Where the specification leaves a device a choice, this one takes the harsher way. `docs/sim.md` lists those.

pub(super) mod abi;
mod agenda;
mod completions;
mod constants;
mod devices;
mod events;
mod fabric;
mod host;
mod link;
mod manager;
mod memory;
mod message;
mod packet;
mod queue_pair;
mod receives;
mod world;

pub(crate) use self::fabric::Fabric;
pub(crate) use self::host::{Host, current_host};
pub(crate) use self::link::Way;
pub(crate) use self::world::World;
use super::declare;

/// Names an object of a world. It is never reused.
type Handle = u32;

/// The place of a NIC in its world's list.
pub(crate) type NicIndex = usize;
