//! The work-arounds for faults in Soft-RoCE and Soft-iWARP. No other device runs any of this.
//!
//! [`Quirks`](crate::Quirks) says which device needs which, and `docs/software-devices.md` describes the faults.

mod completions;
mod read_proof;
mod states;

pub(crate) use completions::{KEY_INVALIDATED, Statuses, mend_invalidations};
pub(crate) use read_proof::{Canary, PLACES_WITH_PROOF};
pub(crate) use states::{
    connect_to_itself, fixed_responder_depth, granted_responder_depth, resume_held_sends,
};
