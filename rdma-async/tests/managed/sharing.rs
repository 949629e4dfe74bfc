//! A server whose connections share a receive queue.

use futures::{join, try_join};
use rdma_async::RetryCount;
use rdma_async::managed::{Connection, Listener, Options};

use crate::imitation::{Need, has};
use crate::peer::{MESSAGE, Peer, assert_broken, record};
use crate::support::managed::{options, works};
use crate::support::*;

/// Senders may have to wait for a shared receive.
fn patient() -> Options {
    options().raw(|raw| raw.rnr_retries(RetryCount::MAX))
}

async fn accept(listener: &Listener, client: &Options) -> (Connection, Connection) {
    let (client, (server, _)) =
        try_join!(Connection::connect_with(listener.local_addr(), client), listener.accept()).unwrap();
    (client, server)
}

#[test]
fn connections_share_their_receives_and_a_domain_only_where_the_device_demands_it() {
    run(async {
        let (listener, client) =
            (Listener::bind_with((host(), 0), &patient().shared_receive_queue(4)).await.unwrap(), patient());
        let (a, first) = accept(&listener, &client).await;
        works(&a, &first).await;
        let mut others = Vec::new();
        for _ in 0..10 {
            others.push(accept(&listener, &client).await);
        }
        let shares = has(Need::SharedReceives) && has(Need::LateReceives);
        let joins = shares && first.resources().context().quirks().shares_within_domain();
        for (a, b) in &others {
            assert_eq!(b.resources().domain() == first.resources().domain(), joins);
            works(a, b).await;
        }
        // One connection's own receives take more than this.
        if shares {
            assert!(first.pool().registered_bytes() < 16 * 4096, "{:?}", first.pool());
        }
        let bytes = pattern(400_000, 1);
        for len in [4096, 100_000, 400_000] {
            assert!(try_join!(first.recv(), a.send(&bytes[..len])).unwrap().0[..] == bytes[..len]);
        }
    });
}

#[test]
fn peers_that_flood_or_are_never_read_starve_nobody() {
    run(async {
        let (shared, client) = (patient().shared_receive_queue(4), patient());
        let listener = Listener::bind_with((host(), 0), &shared).await.unwrap();
        let (healthy, mut unread) = (accept(&listener, &client).await, Vec::new());
        for _ in 0..3 {
            let (a, b) = accept(&listener, &client).await;
            for _ in 0..16 {
                a.send(&[0; 4096]).await.unwrap();
            }
            unread.push((a, b));
        }
        let (flooder, flooded) = Peer::with(&healthy.1.options()).await;
        let flood = async {
            while flooder.raw.send(&record(MESSAGE, b"more")).await.is_ok() {
                // On iWARP a SEND that finds no receive would end the connection before the library saw it.
                if !has(Need::LateReceives) && flooded.recv().await.is_err() {
                    break;
                }
            }
        };
        let serve = async {
            for _ in 0..20 {
                works(&healthy.0, &healthy.1).await;
            }
        };
        join!(flood, serve);
        assert_broken(&flooded, "a SEND without a credit").await;
        works(&healthy.0, &healthy.1).await;
        for (_, server) in &unread {
            for _ in 0..16 {
                assert_eq!(server.recv().await.unwrap().len(), 4096);
            }
        }
    });
}
