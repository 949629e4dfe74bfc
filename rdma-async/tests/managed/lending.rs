//! Lent memory and its leases.

use std::alloc::Layout;
use std::io::Write;
use std::time::{Duration, Instant};

use async_io::Timer;
use futures::future::try_join_all;
use futures::try_join;
use rdma_async::managed::{Connection, LoanEnd};
use rdma_async::{Access, Buffer, ErrorKind, Region, unblock};

use crate::imitation::{Need, has, needs};
use crate::peer::{LEND, Peer, REQUEST, nowhere};
use crate::support::managed::{options, options_from, pair, pair_at, works};
use crate::support::*;

on_every_executor!(every_operation_works_on_part_of_lent_memory, requested_memory_comes_back_to_its_owner);

fn zeros(connection: &Connection, len: usize) -> Buffer {
    connection.pool().zeroed(len).unwrap()
}

async fn every_operation_works_on_part_of_lent_memory(executor: Executor) {
    needs!(Atomics);
    let (a, b) = pair(&options_from(executor.options())).await;
    let borrower = executor.spawn(async move {
        let remote = b.recv_lent().await.unwrap();
        assert_eq!((remote.len(), remote.access()), (64, Access::REMOTE));
        assert_eq!(&remote.read(zeros(&b, 3), 2).await.unwrap()[..], b"fil");
        remote.write(b.pool().copy_from(b"final").unwrap(), 59).await.unwrap();
        assert_eq!(remote.compare_and_swap(16, 0, 5).await.unwrap(), 0);
        assert_eq!(remote.compare_and_swap(16, 0, 6).await.unwrap(), 5);
        assert_eq!(remote.fetch_and_add(16, 10).await.unwrap(), 5);
        remote.write(b"note", 30).immediate(0x0102_0304).await.unwrap();
        b.recv().await.unwrap();
        assert_eq!(&remote.read(zeros(&b, 5), 40).await.unwrap()[..], b"owner");
        remote.hand_back().unwrap();
    });
    let mut buffer = zeros(&a, 80);
    buffer.select(8..8);
    buffer.write_all(b"a filled buffer").unwrap();
    buffer.select(8..72);
    let (mut loan, mut note) = (a.lend(buffer, Access::REMOTE).await.unwrap(), [0; 4]);
    assert_eq!(a.recv_immediate().await.unwrap(), 0x0102_0304);
    loan.read_at(&mut note, 30).unwrap();
    assert_eq!(&note, b"note");
    loan.write_at(b"owner", 40).unwrap();
    a.send(b"").await.unwrap();
    let (buffer, end) = loan.ended().await.unwrap();
    assert_eq!(
        (&buffer[16..24], &buffer[59..], end),
        (&15u64.to_ne_bytes()[..], &b"final"[..], LoanEnd::HandedBack)
    );
    borrower.await;
}

async fn requested_memory_comes_back_to_its_owner(executor: Executor) {
    let (a, b) = pair(&options_from(executor.options())).await;
    // Nobody polls `b` meanwhile.
    let layout = Layout::from_size_align(100, 8192).unwrap();
    let remote = a.request_layout(layout, Access::REMOTE_WRITE).await.unwrap();
    remote.write(&[1; 50], 50).await.unwrap();
    remote.hand_back().unwrap();
    a.close().await.unwrap();
    let buffer = b.recv_handed_back().await.unwrap();
    assert_eq!((buffer.split_at(50), buffer.as_ptr().addr() % 8192), ((&[0; 50][..], &[1; 50][..]), 0));
    assert_eq!(b.recv_handed_back().await.unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_mistaken_operation_fails_alone() {
    run(async {
        let (a, b) = pair(&options().window(8)).await;
        let remote = a.request_memory(16, Access::REMOTE).await.unwrap();
        let useless = a.request_memory(16, Access::empty()).await.unwrap();
        let (limit, denied) = (ErrorKind::LimitExceeded, ErrorKind::PermissionDenied);
        for (memory, offset, kind) in [(&remote, 9, limit), (&remote, u64::MAX, limit), (&useless, 0, denied)]
        {
            // More than the window for immediates, none of which may be lost.
            for _ in 0..10 {
                let (read, write) = (memory.read(zeros(&a, 8), offset), memory.write(zeros(&a, 8), offset));
                let notify = memory.write(zeros(&a, 8), offset).immediate(1);
                for (error, buffer) in
                    [read.await, write.await, notify.await].map(|result| result.unwrap_err().into_parts())
                {
                    assert_eq!((error.kind(), buffer.is_some()), (kind, true), "{error}");
                }
            }
        }
        assert_eq!(useless.fetch_and_add(0, 1).await.unwrap_err().kind(), denied);
        if has(Need::Atomics) {
            assert_eq!(remote.fetch_and_add(16, 1).await.unwrap_err().kind(), limit);
            assert_eq!(remote.compare_and_swap(4, 0, 1).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        // A buffer of another domain is copied, and a region is not.
        let foreign = Region::anonymous(b.resources().domain(), 8, Access::empty()).unwrap();
        assert_eq!(remote.write(&foreign, 0).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        remote.write(b.pool().copy_from(b"foreign").unwrap(), 0).await.unwrap();
        assert_eq!(&remote.read(zeros(&b, 7), 0).await.unwrap()[..], b"foreign");
        assert_eq!(a.request_memory(0, Access::REMOTE).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        let (error, buffer) = a.lend(zeros(&a, 0), Access::REMOTE).await.unwrap_err().into_parts();
        assert_eq!((error.kind(), buffer.is_some()), (ErrorKind::InvalidInput, true), "{error}");
        assert_eq!(try_join!(remote.write(b"", 16).immediate(2), b.recv_immediate()).unwrap().1, 2);
    });
}

#[test]
fn a_loan_tells_how_it_ended() {
    run(async {
        let (a, b) = pair(&options()).await;
        let lend = async || {
            let loan = a.lend(a.pool().copy_from(b"ours").unwrap(), Access::REMOTE).await.unwrap();
            (loan, b.recv_lent().await.unwrap())
        };
        let (mut loan, _) = lend().await;
        assert_eq!(loan.ended().await.unwrap().1, LoanEnd::Released);
        assert_eq!(loan.ended().await.unwrap_err().kind(), ErrorKind::InvalidState);

        let (loan, remote) = lend().await;
        assert_eq!(&unblock(|| loan.revoke()).await.unwrap()[..], b"ours");
        assert_eq!(remote.renew().await.unwrap_err().kind(), ErrorKind::Expired);
        assert_eq!(remote.write(b"late", 0).await.unwrap_err().kind(), ErrorKind::Expired);

        // With no `Loan` to take it, it goes to the connection.
        let (_, remote) = lend().await;
        remote.hand_back().unwrap();
        assert_eq!(&a.recv_handed_back().await.unwrap()[..], b"ours");

        // So it does if the `Loan` goes only afterwards.
        let (loan, remote) = lend().await;
        remote.hand_back().unwrap();
        works(&a, &b).await;
        let (returned, ()) = futures::join!(a.recv_handed_back(), async { drop(loan) });
        assert_eq!(&returned.unwrap()[..], b"ours");

        let (mut loan, remote) = lend().await;
        b.close().await.unwrap();
        let (buffer, end) = loan.ended().await.unwrap();
        assert_eq!((&buffer[..], end), (&b"ours"[..], LoanEnd::Disconnected));
        assert_eq!(remote.hand_back().unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn the_term_of_requested_memory_includes_the_wait_for_the_answer() {
    run(async {
        let (peer, borrower) = Peer::with(&options()).await;
        let asking = pending(borrower.request_memory(8, Access::REMOTE_READ));
        let request = peer.expect(REQUEST).await;
        Timer::after(Duration::from_millis(200)).await;
        let grant = [&request[..2], &[0; 4], &[4], &200u64.to_be_bytes(), &nowhere(8)].concat();
        let (remote, ()) = try_join!(asking, peer.send(LEND, &grant)).unwrap();
        assert_eq!(remote.remaining(), Duration::ZERO);
    });
}

#[test]
fn a_lease_expires_and_the_connection_lives_on() {
    run(async {
        let brief = options().lease_term(Duration::from_millis(50)).max_requested_bytes(64);
        let (a, b) = pair(&brief).await;
        let requested = b.request_memory(64, Access::REMOTE).await.unwrap();
        let mut loan = a.lend(zeros(&a, 8), Access::REMOTE).await.unwrap();
        let remote = b.recv_lent().await.unwrap();
        assert_eq!(loan.ended().await.unwrap().1, LoanEnd::Expired);
        assert_eq!(remote.renew().await.unwrap_err().kind(), ErrorKind::Expired);
        assert_eq!(remote.remaining(), Duration::ZERO);
        assert_eq!(remote.write(b"late", 0).await.unwrap_err().kind(), ErrorKind::Expired);
        assert_eq!(remote.hand_back().unwrap_err().kind(), ErrorKind::Expired);
        // What has expired no longer counts against the cap, though it is still held.
        b.request_memory(64, Access::REMOTE).await.unwrap();
        drop(requested);
        works(&a, &b).await;
    });
}

#[test]
fn renewing_starts_the_term_again_at_both_ends() {
    run(async {
        // On a stalled machine the renewal rightly comes too late, and a longer term is needed.
        for term in (0..7).map(|doublings| Duration::from_millis(400 << doublings)) {
            let ((a, b), start) = (pair(&options().lease_term(term)).await, Instant::now());
            let mut loan = a.lend(zeros(&a, 8), Access::REMOTE).await.unwrap();
            let remote = b.recv_lent().await.unwrap();
            let asked = Timer::after(term / 2).await;
            if remote.renew().await.is_err() {
                assert!(start.elapsed() >= term);
                continue;
            }
            assert!(remote.remaining() + asked.elapsed() >= term * 3 / 4);
            assert_eq!(loan.ended().await.unwrap().1, LoanEnd::Expired);
            return assert!(asked.elapsed() >= term);
        }
        panic!("no renewal came in time");
    });
}

#[test]
fn a_write_whose_lease_ends_while_it_waits_is_never_posted() {
    run(async {
        let (a, b) = pair(&options().window(8)).await;
        let (loan, remote) =
            (a.lend(zeros(&a, 8), Access::REMOTE).await.unwrap(), b.recv_lent().await.unwrap());
        try_join_all((0..8).map(|value| remote.write(b"early", 0).immediate(value))).await.unwrap();
        let (waiting, unpolled) = (pending(remote.write(b"late", 0).immediate(8)), remote.write(b"late", 0));
        loan.recall().await.unwrap();
        try_join_all((0..8).map(|_| a.recv_immediate())).await.unwrap();
        assert_eq!(
            [waiting.await, unpolled.await].map(|result| result.unwrap_err().kind()),
            [ErrorKind::Expired; 2]
        );
        works(&a, &b).await;
    });
}

#[test]
fn lending_waits_while_the_peer_holds_its_most_leases() {
    run(async {
        let (a, b) = pair_at(host(), &options().max_leases(0), &options().max_leases(1)).await;
        let (error, buffer) = b.lend(zeros(&b, 8), Access::REMOTE).await.unwrap_err().into_parts();
        assert_eq!((error.kind(), buffer.is_some()), (ErrorKind::LimitExceeded, true));
        a.lend(zeros(&a, 1), Access::REMOTE).await.unwrap();
        let second = pending(a.lend(zeros(&a, 2), Access::REMOTE));
        assert_eq!(b.recv_lent().await.unwrap().len(), 1);
        second.await.unwrap();
        assert_eq!(b.recv_lent().await.unwrap().len(), 2);
    });
}

#[test]
fn many_requests_at_once_take_turns_and_dropping_releases_them() {
    run(async {
        let (a, _b) = pair(&options().max_leases(150).lease_term(Duration::MAX)).await;
        for _ in 0..2 {
            let all = try_join_all((1..=150).map(|len| a.request_memory(len, Access::REMOTE))).await.unwrap();
            assert!(all.iter().map(|remote| remote.len()).eq(1..=150));
            assert_eq!(
                a.request_memory(1, Access::REMOTE).await.unwrap_err().kind(),
                ErrorKind::LimitExceeded
            );
        }
    });
}

#[test]
fn a_request_does_not_pass_the_release_that_makes_room_for_it() {
    run(async {
        let (a, _b) = pair(&options().max_leases(2)).await;
        let request = async || a.request_memory(1 << 20, Access::REMOTE).await;
        let (busy, idle, bytes) = (request().await.unwrap(), request().await.unwrap(), vec![0; 1 << 20]);
        try_join!(busy.write(&bytes, 0), async {
            drop(idle);
            request().await
        })
        .unwrap();
    });
}
