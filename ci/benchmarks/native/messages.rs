//! The rows for messages. Both ends spin in one thread, and share a completion queue as C's do.

use futures::executor::block_on;
use futures::future::join;
use rdma_async::{Connection, Options, managed};

use crate::ends::{self, DEPTH, SMALL};

/// The receives that each raw end keeps posted.
pub const RECEIVES: usize = 64;
/// How many messages go one way before the receiver takes them.
pub const BURST: u64 = 8;

fn raw_ends() -> (Connection, Connection) {
    let options = Options::new().resources(&ends::spinning_resources());
    ends::peers(&options.send_depth(DEPTH).receive_depth(RECEIVES))
}

fn managed_ends() -> (managed::Connection, managed::Connection) {
    let resources = ends::spinning_resources();
    ends::managed_peers(&managed::Options::new().raw(|raw| raw.resources(&resources)))
}

pub fn raw_round_trips() -> impl FnMut(u64) {
    let (client, server) = raw_ends();
    move |count| {
        block_on(async {
            for _ in 0..count {
                client.send(&[1; SMALL]).unsignalled().await.unwrap();
                assert_eq!(server.recv().await.unwrap().len(), SMALL);
                server.send(&[1; SMALL]).unsignalled().await.unwrap();
                assert_eq!(client.recv().await.unwrap().len(), SMALL);
            }
        })
    }
}

pub fn raw_one_way() -> impl FnMut(u64) {
    let (client, server) = raw_ends();
    move |count| {
        block_on(async {
            for _ in 0..count / BURST {
                for _ in 0..BURST {
                    client.send(&[1; SMALL]).unsignalled().await.unwrap();
                }
                for _ in 0..BURST {
                    assert_eq!(server.recv().await.unwrap().len(), SMALL);
                }
            }
        })
    }
}

pub fn managed_round_trips() -> impl FnMut(u64) {
    let (client, server) = managed_ends();
    move |count| {
        block_on(async {
            for _ in 0..count {
                client.send(&[1; SMALL]).await.unwrap();
                assert_eq!(server.recv().await.unwrap().len(), SMALL);
                server.send(&[1; SMALL]).await.unwrap();
                assert_eq!(client.recv().await.unwrap().len(), SMALL);
            }
        })
    }
}

/// A managed send may wait for the reader, so the reader runs beside each burst.
pub fn managed_borrowed<const LEN: usize>() -> impl FnMut(u64) {
    let (client, server) = managed_ends();
    let bytes = vec![1; LEN];
    move |count| {
        block_on(async {
            for _ in 0..count / BURST {
                let send = async {
                    for _ in 0..BURST {
                        client.send(&bytes[..]).await.unwrap();
                    }
                };
                join(send, receive(&server, BURST, LEN)).await;
            }
        })
    }
}

/// Like C, it makes its buffer once.
pub fn managed_buffer<const LEN: usize>() -> impl FnMut(u64) {
    let (client, server) = managed_ends();
    let mut buffer = Some(client.pool().copy_from(&vec![1; LEN]).unwrap());
    move |count| {
        let send = async {
            for _ in 0..count {
                buffer = Some(client.send(buffer.take().unwrap()).await.unwrap());
            }
        };
        block_on(join(send, receive(&server, count, LEN)));
    }
}

/// Takes `count` messages of `len` bytes, and drops each.
pub async fn receive(connection: &managed::Connection, count: u64, len: usize) {
    for _ in 0..count {
        assert_eq!(connection.recv().await.unwrap().len(), len);
    }
}
