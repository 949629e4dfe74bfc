//! The code that this package's binaries share. It is not an API, and any release may change it.
#![doc(hidden)]
#![forbid(unsafe_code)]

mod arguments;
pub mod cm;
pub mod doctor;
mod failure;
mod pattern;
mod report;
mod statistics;
pub mod stock;
#[cfg(test)]
mod testing;
mod watchdog;
