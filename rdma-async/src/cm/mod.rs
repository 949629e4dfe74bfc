//! The connection manager's events, delivered to those who wait for them.

mod address;
mod link;
mod listening;
mod route;

pub use address::ToSocketAddrs;
pub(crate) use address::try_each;
pub(crate) use link::{Link, Notice};
pub(crate) use listening::Listening;
pub(crate) use route::{Origin, nearest};
