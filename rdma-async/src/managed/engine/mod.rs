//! One end of a managed connection. It runs inside wake-ups and its user's calls, with no task.

mod borrower;
mod closing;
mod ending;
mod inbound;
mod keep_alive;
mod lender;
mod machine;
mod outbound;
mod receiving;
mod sending;
mod session;

pub(super) use borrower::{Answer, Lease};
pub(super) use lender::Lent;
pub use lender::LoanEnd;
pub(super) use machine::{Machine, Topic};
pub(super) use session::{Session, Wait, Waiting};
