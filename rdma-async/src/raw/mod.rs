//! Raw connections and datagram sockets, which put nothing of ours on the wire.

mod connect;
mod connection;
mod datagram;
mod listener;
mod message;
mod options;
mod queue;
mod receive;
mod transfer;

pub use connection::Connection;
pub use datagram::{DatagramSocket, Membership};
pub use listener::{ConnectRequest, Incoming, Listener};
pub use message::Message;
pub use options::Options;
pub(crate) use options::maybe;
pub(crate) use queue::Queue;
pub(crate) use transfer::sealed::Borrowed;
pub use transfer::{Data, Returned, Transfer};
