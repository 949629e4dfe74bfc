//! The code that this package's binaries share. It is not an API, and any release may change it.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod arguments;
pub mod bandwidth;
pub mod cm;
pub mod doctor;
mod failure;
mod logging;
mod pattern;
mod port;
mod report;
mod spin;
mod statistics;
pub mod stock;
mod tcp;
#[cfg(test)]
mod testing;
mod watchdog;
