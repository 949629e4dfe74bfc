//! Several NICs as one peer, with failover and a cancel that holds at both ends.
//!
//! A *rail* is one connection between a NIC of ours and one of the peer's. A transfer is cut into slices, which go over
//! all the rails that are up. A rail that dies or stalls costs time and never data, and is used again when it returns.
//! The manual's page `docs/rails.md` has the times and the limits.
//!
//! ```
//! use rdma_async::rails::Rails;
//! use rdma_async::{Access, Region};
//!
//! # async_io::block_on(async {
//! let (here, there) = (Rails::open()?, Rails::open()?);
//! let listener = there.listen("0.0.0.0:0").await?;
//! let (sender, receiver) = futures::try_join!(here.connect(listener.local_addr()), listener.accept())?;
//!
//! let arena = Region::from_vec(there.domain(), b"......".to_vec(), Access::REMOTE_WRITE)?;
//! let target = there.register(&arena)?;
//! let expected = receiver.expect()?;
//! // Two programs would send these in a message.
//! let (descriptor, ticket) = (target.descriptor(), expected.ticket());
//!
//! let source = here.register(&Region::from_vec(here.domain(), b"aabbccdd".to_vec(), Access::empty())?)?;
//! sender.write_pages(2, &source, &[3, 1], &descriptor, &[0, 2]).ticket(ticket).notice(b"done").await?;
//!
//! assert_eq!(expected.await?, b"done");
//! drop(target);
//! assert_eq!(arena.into_owner::<Vec<u8>>()?, b"dd..bb");
//! # Ok::<(), rdma_async::Error>(()) }).unwrap();
//! ```

// All of this stands on the library's public names. `tests/host_rails_outside.rs` builds it in another crate.

mod control;
mod descriptor;
mod dialer;
mod handles;
mod listener;
mod memory;
mod news;
mod nics;
mod options;
mod peer;
mod plan;
mod rail;
mod root;
mod session;
mod state;
mod stats;
mod task;
mod transfers;
mod wire;
mod worker;

pub use descriptor::Descriptor;
pub use handles::{Expected, Transfer};
pub use listener::Listener;
pub use memory::Memory;
pub use options::Options;
pub use peer::Peer;
pub use root::Rails;
pub use stats::{RailState, RailStats};
