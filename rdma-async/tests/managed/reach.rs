//! An untrusted peer reaches only what is lent to it, as it is lent, and while it is lent.

use std::time::Duration;

use futures::join;
use rdma_async::managed::LoanEnd;
use rdma_async::{Access, ErrorKind, RemoteKey, RemoteRegion, unblock};

use crate::imitation::{self, Need, has, needs};
use crate::peer::*;
use crate::support::managed::{options, pair};
use crate::support::*;

/// Checks that a lease was of the memory at `address`. Of the real address, it keeps the offset in a huge page.
/// Soft-iWARP is given a copy instead.
#[track_caller]
fn assert_same_memory(region: RemoteRegion, address: usize) {
    if !has(Need::Iwarp) {
        assert_eq!(region.address() % (2 << 20), address as u64 % (2 << 20));
    }
}

#[test]
fn no_byte_outside_a_loan_can_be_reached() {
    run(async {
        // Before it, after it, across its end, and by the key of the pool's slab.
        for (start, len, pool_key) in [(-1, 1, false), (16, 1, false), (8, 9, false), (0, 1, true)] {
            for writes in [false, true] {
                let (peer, server) = Peer::with(&options()).await;
                let mut buffer = server.pool().copy_from(&[1; 48]).unwrap();
                buffer.select(16..32);
                let local = (buffer.as_ptr().addr() as u64, RemoteKey(buffer.local_key().get()));
                let mut loan = server.lend(buffer, Access::REMOTE).await.unwrap();
                let lent = peer.lent().await.region;
                assert_eq!(peer.read(lent).await.unwrap(), [1; 16]);
                let (address, key) = if pool_key { local } else { (lent.address(), lent.key()) };
                let outside = RemoteRegion::new(address.wrapping_add_signed(start), len, key).unwrap();
                let result =
                    if writes { peer.write(outside).await } else { peer.read(outside).await.map(drop) };
                assert_denied(&server, result).await;
                let (mut buffer, end) = loan.ended().await.unwrap();
                buffer.select(0..48);
                assert_eq!((&buffer[..], end), (&[1; 48][..], LoanEnd::Disconnected));
            }
        }
    });
}

#[test]
fn a_right_that_was_not_lent_cannot_be_used() {
    run(async {
        for right in imitation::remote_rights() {
            let (peer, server) = Peer::with(&options()).await;
            let mut loan =
                server.lend(server.pool().zeroed(8).unwrap(), Access::REMOTE - right).await.unwrap();
            let region = peer.lent().await.region;
            let result = match right {
                Access::REMOTE_READ => peer.read(region).await.map(drop),
                Access::REMOTE_WRITE => peer.write(region).await,
                _ => peer.raw.fetch_and_add(region, 1).await.map(drop),
            };
            assert_denied(&server, result).await;
            assert_eq!(loan.ended().await.unwrap().0[..], [0; 8]);
        }
    });
}

#[test]
fn a_key_is_useless_once_its_lease_has_ended() {
    run(async {
        for way in ["released", "handed back", "expired", "recalled", "revoked", "cut off", "disconnected"] {
            let term = if way == "expired" { Duration::from_millis(1) } else { Duration::MAX };
            let limit = if way == "cut off" { Duration::from_secs(2) } else { PATIENCE };
            let (peer, server) = Peer::with(&options().lease_term(term).raw(|raw| raw.timeout(limit))).await;
            // It keeps a second way into the domain, which outlives the first.
            let (accomplice, sibling) = Peer::with(&server.options()).await;
            let mut loan = server.lend(server.pool().zeroed(64).unwrap(), Access::REMOTE).await.unwrap();
            let lease = peer.lent().await;
            match way {
                "released" | "handed back" => peer.release(&lease, way == "handed back").await,
                "disconnected" => peer.raw.close().await.unwrap(),
                _ => {}
            }
            let mut buffer = match way {
                "recalled" => join!(loan.recall(), peer.stop(&lease)).0.unwrap(),
                "revoked" => join!(unblock(|| loan.revoke()), peer.stop(&lease)).0.unwrap(),
                "cut off" => loan.recall().await.unwrap(),
                _ => loan.ended().await.unwrap().0,
            };
            if way == "cut off" {
                assert_eq!(server.closed().await.kind(), ErrorKind::TimedOut);
            }
            buffer.fill(1);
            let written = accomplice.write(lease.region).await;
            assert_eq!(buffer[..], [1; 64], "{way}");
            assert_denied(&sibling, written).await;
        }
    });
}

#[test]
fn requested_memory_is_out_of_reach_before_the_pool_reuses_it() {
    run(async {
        for term in [Duration::from_millis(1), Duration::MAX] {
            let (peer, server) = Peer::with(&options().lease_term(term)).await;
            let lease = peer.request(1000, 0, Access::REMOTE).await.unwrap();
            match term {
                Duration::MAX => peer.release(&lease, false).await,
                _ => drop(peer.expect(RECALL).await),
            }
            // Memory is granted only once that of ended leases has gone.
            peer.request(1, 0, Access::REMOTE).await.unwrap();
            let reused = server.pool().copy_from(&[1; 1000]).unwrap();
            assert_same_memory(lease.region, reused.as_ptr().addr());
            let written = peer.write(lease.region).await;
            assert_eq!(reused[..], [1; 1000]);
            assert_denied(&server, written).await;
        }
    });
}

#[test]
fn a_late_write_cannot_land_in_the_next_lease_though_it_has_the_same_key() {
    needs!(KeyReuse);
    run(async {
        let has_same_key = async |requested| {
            let own = rdma_async::Resources::open().unwrap();
            let (peer, server) = Peer::with(&options().raw(|raw| raw.resources(&own))).await;
            let lease = async || match requested {
                true => peer.request(1000, 0, Access::REMOTE).await.unwrap(),
                false => {
                    server.lend(server.pool().zeroed(1000).unwrap(), Access::REMOTE).await.unwrap();
                    peer.lent().await
                }
            };
            let ended = lease().await;
            peer.release(&ended, true).await;
            let address = server.recv_handed_back().await.unwrap().as_ptr().addr();
            let next = lease().await;
            assert_same_memory(next.region, address);
            assert_denied(&server, peer.write(ended.region).await).await;
            next.region.key() == ended.region.key()
        };
        for requested in [false, true] {
            // mlx5 has one cache of keys for all programs, so another may take the key in between.
            let mut tries = 1..20;
            while !has_same_key(requested).await {
                assert!(tries.next().is_some() && !crate::imitation::has(crate::imitation::Need::Software));
            }
        }
    });
}

#[test]
fn a_message_that_is_not_copied_cannot_be_reached_while_it_is_sent() {
    run(async {
        for writes in [false, true] {
            let (peer, server) = Peer::with(&options()).await;
            let buffer = server.pool().copy_from(&vec![1; 300_000]).unwrap();
            let (address, key) = (buffer.as_ptr().addr() as u64, RemoteKey(buffer.local_key().get()));
            // The first credits take only a part of it, and the peer returns none.
            let sending = pending(server.send(buffer));
            peer.expect(START).await;
            peer.expect(DIRECT).await;
            let region = RemoteRegion::new(address, 8, key).unwrap();
            let result = if writes { peer.write(region).await } else { peer.read(region).await.map(drop) };
            assert_denied(&server, result).await;
            assert!(sending.await.unwrap_err().into_parts().1.unwrap()[..] == vec![1; 300_000]);
        }
    });
}

#[test]
fn another_connections_loan_is_in_reach_only_through_a_shared_domain() {
    run(async {
        let defaults = options();
        let (_client, first) = pair(&defaults).await;
        let (owner, lender) = Peer::with(&first.options()).await;
        let _loan = lender.lend(lender.pool().copy_from(b"secret").unwrap(), Access::REMOTE).await.unwrap();
        let region = owner.lent().await.region;
        let blind = first.options().raw(|raw| raw.access(Access::empty()));
        for apart in [defaults, first.options().own_domain(true)]
            .into_iter()
            .chain(has(Need::AccessFence).then_some(blind))
        {
            let (stranger, server) = Peer::with(&apart).await;
            assert_denied(&server, stranger.read(region).await).await;
        }
        let (neighbour, _server) = Peer::with(&first.options()).await;
        assert_eq!(neighbour.read(region).await.unwrap(), b"secret");
    });
}

#[test]
fn fresh_memory_holds_no_stale_data() {
    run(async {
        let (peer, server) = Peer::with(&options()).await;
        for len in [1, 1000, 100_000] {
            let stale = server.pool().copy_from(&vec![0xaa; len]).unwrap().as_ptr().addr();
            let region = peer.request(len as u64, 0, Access::REMOTE_READ).await.unwrap().region;
            assert_same_memory(region, stale);
            assert!(peer.read(region).await.unwrap() == vec![0; len]);
        }
    });
}
