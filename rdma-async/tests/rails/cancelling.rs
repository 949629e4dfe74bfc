//! Cancelling at either end, while the rails are sound.

use rdma_async::rails::{Expected, Memory, Transfer};
use rdma_async::{ErrorKind, Region};

use crate::support::rails::*;
use crate::support::*;

const PAGE: usize = 16 << 10;

/// A transfer of 64 GiB, which writes one page over and over, and has begun to land.
struct Endless {
    a: End,
    _b: End,
    source: (Region, Memory),
    target: (Region, Memory),
}

impl Endless {
    async fn start() -> (Self, Transfer, Expected) {
        let (a, b) = peers(2).await;
        let (source, target) = (a.memory(&[1; PAGE]), b.memory(&[0; 2 * PAGE]));
        let expected = b.peer.expect().unwrap();
        let pages = vec![0; 1 << 22];
        let transfer = a.peer.write_pages(PAGE, &source.1, &pages, &target.1.descriptor(), &pages);
        let mut transfer = transfer.ticket(expected.ticket()).notice("never");
        assert!(poll_once(&mut transfer).is_pending());
        until(|| contents(&target.0)[0] == 1).await;
        (Self { a, _b: b, source, target }, transfer, expected)
    }

    /// Poisons the page, and shows that it stays so while another transfer passes over every rail.
    async fn is_quiet(&self) {
        self.target.0.write_at(&[0xee; PAGE], 0).unwrap();
        let other =
            self.a.peer.write_pages(PAGE, &self.source.1, &[0; 32], &self.target.1.descriptor(), &[1; 32]);
        other.await.unwrap();
        assert!(contents(&self.target.0) == [[0xee; PAGE], [1; PAGE]].concat());
        assert!(self.a.peer.stats().iter().all(|rail| rail.failures == 0));
    }
}

#[test]
fn the_receiver_cancels() {
    run(async {
        let (endless, transfer, expected) = Endless::start().await;
        assert_eq!(expected.cancel().await.unwrap(), None);
        endless.is_quiet().await;
        assert_eq!(transfer.await.unwrap_err().kind(), ErrorKind::Cancelled);
    });
}

#[test]
fn the_sender_cancels() {
    run(async {
        let (endless, transfer, expected) = Endless::start().await;
        assert!(!transfer.cancel().await.unwrap());
        endless.is_quiet().await;
        assert_eq!(expected.await.unwrap_err().kind(), ErrorKind::Cancelled);
    });
}

#[test]
fn dropping_either_handle_cancels() {
    run(async {
        let (endless, transfer, expected) = Endless::start().await;
        drop(transfer);
        assert_eq!(expected.await.unwrap_err().kind(), ErrorKind::Cancelled);
        endless.is_quiet().await;

        let (endless, transfer, expected) = Endless::start().await;
        drop(expected);
        assert_eq!(transfer.await.unwrap_err().kind(), ErrorKind::Cancelled);
        endless.is_quiet().await;
    });
}

#[test]
fn a_ticket_that_was_cancelled_used_or_never_issued_moves_nothing() {
    run(async {
        let (a, b) = peers(1).await;
        let ((_, local), (theirs, remote)) = (a.memory(b"new"), b.memory(b"old"));
        let write = |ticket| a.peer.write(&local, &remote.descriptor()).ticket(ticket);
        let [cancelled, used] = [(); 2].map(|()| b.peer.expect().unwrap());
        let ours = a.peer.expect().unwrap();
        let tickets = [cancelled.ticket(), used.ticket(), ours.ticket(), 7];
        assert_eq!(cancelled.cancel().await.unwrap(), None);
        write(used.ticket()).await.unwrap();
        assert_eq!(used.cancel().await.unwrap(), Some(Vec::new()));

        theirs.write_at(b"old", 0).unwrap();
        for ticket in tickets {
            assert_eq!(write(ticket).await.unwrap_err().kind(), ErrorKind::Cancelled);
        }
        assert_eq!(contents(&theirs), b"old");
    });
}

#[test]
fn the_receiver_hears_of_a_transfer_that_was_never_polled_or_was_invalid() {
    run(async {
        let (a, b) = peers(1).await;
        let ((_, local), (_, remote)) = (a.memory(b"long"), b.memory(b"ab"));
        let [dropped, invalid] = [(); 2].map(|()| b.peer.expect().unwrap());
        drop(a.peer.write_batch(&local, &remote.descriptor(), []).ticket(dropped.ticket()));
        let error = a.peer.write(&local, &remote.descriptor()).ticket(invalid.ticket()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
        assert_eq!(
            [dropped.await, invalid.await].map(|end| end.unwrap_err().kind()),
            [ErrorKind::Cancelled; 2]
        );
    });
}
