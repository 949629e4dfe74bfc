//! The connection manager's events, delivered to those who wait for them.

mod address;
mod link;

pub use address::ToSocketAddrs;
pub(crate) use address::try_each;
pub(crate) use link::{Link, Notice, SharedHub};
