//! Messages of up to 1 GiB, lent memory and byte streams, for programs with this library at both ends.
//!
//! These run a small versioned protocol where a [raw connection](crate::Connection) has none. A slow reader slows
//! its sender, memory stays bounded, and the peer is not trusted: it reaches only what is lent to it,
//! until its lease ends, and a peer that breaks the protocol ends its own connection alone.
//!
//! ```
//! use rdma_async::Access;
//! use rdma_async::managed::{Connection, Listener};
//!
//! # async_io::block_on(async {
//! # let host = rdma_async::Resources::open()?.port().ip().unwrap();
//! let listener = Listener::bind((host, 0)).await?;
//! let (client, (server, _)) = futures::try_join!(Connection::connect(listener.local_addr()), listener.accept())?;
//!
//! client.send(b"hello").await?;
//! assert_eq!(&server.recv().await?[..], b"hello");
//!
//! // Borrow some of the server's memory, fill it, and hand it back.
//! let remote = client.request_memory(4096, Access::REMOTE_WRITE).await?;
//! remote.write(b"written", 100).await?;
//! remote.hand_back()?;
//! assert_eq!(&server.recv_handed_back().await?[100..107], b"written");
//! client.close().await
//! # }).unwrap();
//! ```

mod closer;
mod connection;
mod engine;
mod listener;
mod loan;
mod options;
mod receive;
mod remote;
mod session;
mod stream;
#[cfg(feature = "tokio-io")]
mod tokio_io;
mod verbs;
mod wire;

pub use connection::Connection;
pub use listener::{ConnectRequest, Listener};
pub use loan::{Loan, RegionLoan};
pub use options::Options;
pub use remote::RemoteMemory;
pub use session::LoanEnd;
pub use stream::ByteStream;
