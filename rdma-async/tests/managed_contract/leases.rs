//! A lease lasts until its owner or its borrower ends it, and then its memory is out of reach.

use std::mem;
use std::time::{Duration, Instant};

use async_io::Timer;
use futures::channel::oneshot;
use futures::{join, try_join};
use rdma_async::managed::{Connection, Listener, Loan, Options, RemoteMemory};
use rdma_async::{Access, Buffer, ErrorKind, unblock};

use crate::support::managed::{options, pair, works};
use crate::support::{self, *};
use crate::{KIB, MIB, READ_WRITE, region, stubbed_pair};

async fn assert_expired(borrower: &Connection, remote: &RemoteMemory) {
    let kinds = [
        remote.write("late", 0).await.unwrap_err().kind(),
        remote.read(borrower.pool().zeroed(4).unwrap(), 0).await.unwrap_err().error().kind(),
        remote.renew().await.unwrap_err().kind(),
    ];
    assert_eq!((kinds, remote.remaining()), ([ErrorKind::Expired; 3], Duration::ZERO));
}

#[test]
fn a_dropped_region_loan_is_recalled_and_its_span_can_be_reused() {
    run(async {
        let ((a, b), count) = (pair(&options()).await, grown(4));
        let memory = region(&a, vec![0; count * 4 * KIB], Access::empty());
        let (mut loans, mut remotes) = (Vec::new(), Vec::new());
        for start in (0..memory.len()).step_by(4 * KIB) {
            loans
                .push(a.lend_region(memory.span(start..start + 4 * KIB).unwrap(), READ_WRITE).await.unwrap());
            remotes.push(b.recv_lent().await.unwrap());
        }
        drop(loans);
        memory.write_at(&vec![1; memory.len()], 0).unwrap();
        works(&a, &b).await;
        for remote in &remotes {
            assert_expired(&b, remote).await;
        }

        // The region comes back only once no other key reaches it, and the borrower still holds its leases.
        let mut memory = Some(memory);
        until(|| match memory.take().unwrap().into_owner::<Vec<u8>>() {
            Ok(bytes) => bytes == vec![1; count * 4 * KIB] || panic!("the peer has written to it"),
            Err(busy) => memory.replace(busy.into_parts().1).is_some(),
        })
        .await;
        works(&a, &b).await;
    });
}

#[test]
fn a_detached_region_loan_goes_on_and_a_recalled_one_is_over_at_once() {
    run(async {
        let (a, b) = pair(&options()).await;
        let [detached, recalled] = [(); 2].map(|()| region(&a, vec![0; 4], Access::empty()));
        a.lend_region(&detached, READ_WRITE).await.unwrap().detach();
        let loan = a.lend_region(&recalled, READ_WRITE).await.unwrap();
        let (lasting, ended) = (b.recv_lent().await.unwrap(), b.recv_lent().await.unwrap());
        ended.write("last", 0).await.unwrap();
        loan.recall().await.unwrap();
        assert_eq!(recalled.into_owner::<Vec<u8>>().unwrap(), b"last");
        assert_expired(&b, &ended).await;

        lasting.renew().await.and(lasting.write("open", 0).await).unwrap();
        assert_eq!(contents(&detached), b"open");
    });
}

async fn take_back(loan: Loan, blocks: bool) -> Buffer {
    if blocks { unblock(|| loan.revoke()).await.unwrap() } else { loan.recall().await.unwrap() }
}

#[test]
fn a_loan_that_is_taken_back_while_the_peer_writes_expires_and_the_connection_lives() {
    run(async {
        let ((a, b), mut rng) = (pair(&options()).await, rng());
        for round in 0..grown(20) {
            let bytes = vec![1; if round % 4 < 2 { 64 } else { rng.usize(1..512 * KIB) }];
            let loan = a.lend(a.pool().zeroed(bytes.len().max(4)).unwrap(), READ_WRITE).await.unwrap();
            let (remote, (tell, started)) = (b.recv_lent().await.unwrap(), oneshot::channel());
            let write = async {
                remote.write(&bytes, 0).await.unwrap();
                tell.send(()).unwrap();
                loop {
                    if let (Err(error), _) | (_, Err(error)) =
                        join!(remote.write(&bytes, 0), remote.write(&bytes, 0))
                    {
                        break error;
                    }
                }
            };
            let take = async {
                started.await.unwrap();
                take_back(loan, round % 2 == 0).await
            };
            let (error, buffer) = join!(write, take);
            assert!(error.kind() == ErrorKind::Expired && !error.ended_connection(), "{error:?}");
            assert!(buffer.starts_with(&bytes));
            assert_expired(&b, &remote).await;
            works(&a, &b).await;
        }
    });
}

#[test]
fn a_peer_that_does_not_answer_a_recall_is_cut_off_after_the_timeout() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    // Version 2, with small messages of 64 bytes, none longer, a window of 16 and 16 leases.
    const HELLO: &[u8] = b"rdmamc\0\x02\0\0\0\x40\0\0\0\x40\0\x10\0\x10\0\0\0\0";
    let cut_off = async |blocks| {
        let listener =
            Listener::bind_with((host(), 0), &options().raw(|raw| raw.timeout(TIMEOUT))).await.unwrap();
        let silent = support::options().private_data(HELLO).receive_len(8 * KIB);
        let connecting = rdma_async::Connection::connect_with(listener.local_addr(), &silent);
        let (peer, (owner, _)) = try_join!(connecting, listener.accept()).unwrap();
        // On iWARP the server sends nothing before the client's first frame.
        peer.send("").await.unwrap();
        let loan = owner.lend(owner.pool().copy_from(b"mine").unwrap(), READ_WRITE).await.unwrap();
        let start = Instant::now();
        assert_eq!(&soon(take_back(loan, blocks)).await[..], b"mine");
        assert!(start.elapsed() >= TIMEOUT);
        assert_eq!(owner.close_reason().unwrap().kind(), ErrorKind::TimedOut);
        soon(peer.closed()).await;
    };
    run(async { join!(cut_off(false), cut_off(true)) });
}

#[test]
fn requested_memory_has_a_term_only_if_its_owner_sets_one() {
    run(async {
        let (a, b) = pair(&Options::new().raw(|_| support::options())).await;
        let bytes = pattern(grown(4 * KIB), 1);
        let endless = a.request_memory(bytes.len(), READ_WRITE).await.unwrap();
        endless.write(&bytes, 0).await.unwrap();
        assert!(endless.remaining() > Duration::from_secs(365 * 24 * 3600));

        let (c, _d) = pair(&options().lease_term(Duration::from_millis(100))).await;
        let brief = c.request_memory(4, READ_WRITE).await.unwrap();
        until(|| brief.remaining().is_zero()).await;
        assert_eq!(brief.hand_back().unwrap_err().kind(), ErrorKind::Expired);

        if grown(1) > 1 {
            Timer::after(Duration::from_secs(61)).await;
        }
        endless.hand_back().unwrap();
        assert!(b.recv_handed_back().await.unwrap()[..] == bytes);
    });
}

#[test]
fn memory_is_handed_back_only_after_its_own_operations() {
    run(async {
        let ((a, b, stub), bytes) = (stubbed_pair().await, pattern(grown(MIB), 1));
        let remote = a.request_memory(bytes.len(), READ_WRITE).await.unwrap();
        let source = region(&a, bytes.clone(), Access::empty());
        stub.stalled(|| {
            mem::forget(pending(remote.write(&source, 0)));
            remote.hand_back().unwrap();
        });
        assert!(try_join!(b.recv_handed_back(), a.drain()).unwrap().0[..] == bytes);
    });
}

#[test]
fn dropped_loans_that_the_peer_hands_back_pin_a_bounded_amount() {
    run(async {
        // The bound is 256 buffers or 64 MiB by default, and the second case meets the one on bytes first.
        for (options, len, most) in
            [(options(), 256 * KIB, 256), (options().max_requested_bytes(MIB), 64 * KIB, 16)]
        {
            let (a, b) = pair(&options).await;
            let (mut buffer, mut lent) = (None, 0);
            for _ in 0..grown(300) {
                let next = buffer.take().unwrap_or_else(|| a.pool().zeroed(len).unwrap());
                match a.lend(next, Access::REMOTE_READ).await.map_err(|failed| failed.into_parts()) {
                    Ok(loan) => {
                        drop(loan);
                        b.recv_lent().await.unwrap().hand_back().unwrap();
                        // The answer shows that the owner has dealt with the Release.
                        b.request_memory(usize::MAX >> 1, Access::empty()).await.unwrap_err();
                        lent += 1;
                    }
                    Err((error, returned)) => {
                        assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{error}");
                        buffer = Some(returned.unwrap());
                    }
                }
            }
            assert_eq!(lent, most);
            for _ in 0..lent {
                assert_eq!(a.recv_handed_back().await.unwrap().len(), len);
            }
            a.lend(buffer.unwrap(), Access::REMOTE_READ).await.unwrap();
        }
    });
}
