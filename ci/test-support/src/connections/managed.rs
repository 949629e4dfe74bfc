//! Managed connections.

use std::net::IpAddr;

use futures::{AsyncReadExt, AsyncWriteExt};
use rdma_async::managed::{ByteStream, Connection, Listener, Options};
use rdma_async::{Access, Region, Resources, RetryCount};

use crate::stub::Stub;

/// As [`super::options`], with no keep-alive.
pub fn options() -> Options {
    options_from(super::options())
}

/// Options on top of `raw`, with which a single receiver-not-ready fails the connection.
pub fn options_from(raw: rdma_async::Options) -> Options {
    Options::new().raw(|_| raw.rnr_retries(RetryCount::new(0).unwrap())).keep_alive(None)
}

/// A client and a server.
pub async fn pair(options: &Options) -> (Connection, Connection) {
    pair_at(super::host(), options, options).await
}

/// As [`pair`], with the server at `address` and each end's own options.
pub async fn pair_at(address: IpAddr, client: &Options, server: &Options) -> (Connection, Connection) {
    let listener = Listener::bind_with((address, 0), server).await.unwrap();
    let connecting = Connection::connect_with(listener.local_addr(), client);
    let (client, (server, _)) = futures::try_join!(connecting, listener.accept()).unwrap();
    (client, server)
}

/// As [`pair`], with a stub on the client's device.
pub async fn stubbed_pair(options: &Options) -> (Connection, Connection, Stub) {
    let resources = Resources::open().unwrap();
    let stub = Stub::new(resources.context());
    let (a, b) = pair_at(super::host(), &options.clone().raw(|raw| raw.resources(&resources)), options).await;
    (a, b, stub)
}

/// A region in a connection's domain.
pub fn region(on: &Connection, bytes: Vec<u8>, access: Access) -> Region {
    Region::from_vec(on.resources().domain(), bytes, access).unwrap()
}

/// Checks that a message gets through each way.
pub async fn works(a: &Connection, b: &Connection) {
    for (from, to) in [(a, b), (b, a)] {
        assert_eq!(&futures::try_join!(to.recv(), from.send(b"works")).unwrap().0[..], b"works");
    }
}

/// Writes `bytes` in pieces of random sizes, closes, and checks that exactly those are read.
pub async fn pour(from: &mut ByteStream, to: &mut ByteStream, bytes: &[u8], rng: &mut fastrand::Rng) {
    let (mut rest, mut read) = (bytes, Vec::new());
    let write = async {
        while !rest.is_empty() {
            let most = 1 << rng.u32(..18);
            from.write_all(rest.split_off(..rng.usize(..=most).min(rest.len())).unwrap()).await?;
        }
        from.close().await
    };
    futures::try_join!(write, to.read_to_end(&mut read)).unwrap();
    assert!(read == bytes);
}
