//! One end of a managed connection, as the driver's protocol for its queue pair.
//!
//! All of it runs under the driver's lock, on whichever thread polls the completion queue, makes a call or finishes a job.

mod arrivals;
mod borrower;
mod calls;
mod flights;
mod framer;
mod frames;
mod lease;
mod lender;
mod lent;
mod line;
mod memory;
mod progress;
mod protocol;
mod receives;
mod state;
mod submit;
mod timers;
mod work;

pub(super) use borrower::Question;
pub use lease::LoanEnd;
pub(super) use lease::Stage;
pub(super) use lender::Offer;
pub(super) use lent::{Contents, Lent};
pub(super) use state::{Core, Session};
