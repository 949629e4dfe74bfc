//! Raw connections and datagram sockets, which have no protocol of their own.

mod batch;
mod connect;
mod connection;
mod counter;
mod data;
mod datagram;
mod delivery;
mod foreign;
mod keep_alive;
mod listener;
mod message;
mod options;
mod placed;
mod placement;
mod queue;
mod receive;
mod transfer;

pub use batch::{Batch, Moved};
pub use connection::Connection;
pub(crate) use counter::AnyConnection;
pub use counter::ImmediateCounter;
pub use data::{Data, Returned};
pub use datagram::{DatagramSocket, Membership};
pub(crate) use listener::Acceptor;
pub use listener::{ConnectRequest, Incoming, Listener};
pub use message::Message;
pub(crate) use options::Managed;
pub use options::Options;
pub use placed::Placed;
pub use transfer::{Cancelled, Transfer};
