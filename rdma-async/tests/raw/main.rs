//! Raw connections and datagram sockets on one device.

#[path = "../support/mod.rs"]
mod support;

mod verbs;
