//! Cancelled means that nothing more is posted, and after a drain nothing more moves.

use std::time::Duration;

use futures::try_join;
use rdma_async::managed::Connection;
use rdma_async::{Access, Cancelled, Moved, Region, RemoteRegion};

use crate::support::managed::{options, pair, works};
use crate::support::*;
use crate::{KIB, MIB, READ_WRITE, ones, region, stubbed_pair};

const PAGE: usize = 4096;

/// Checks that nothing has arrived ahead of a new message and a new immediate.
async fn assert_nothing_came(from: &Connection, to: &Connection) {
    let notice = from.write("", RemoteRegion::default()).immediate(u32::MAX);
    assert_eq!(try_join!(to.recv_immediate(), notice).unwrap().0, u32::MAX);
    works(from, to).await;
}

#[test]
fn a_span_whose_send_timed_out_waiting_for_room_can_be_reused() {
    run(async {
        let (a, b) = pair(&options().window(1)).await;
        for len in [8, grown(4 * KIB), grown(MIB)] {
            let source = region(&a, vec![1; len], Access::empty());
            a.send("fills the window").await.unwrap();
            for _ in 0..grown(1) {
                assert!(timeout(Duration::from_millis(10), a.send(&source)).await.is_none());
            }
            source.write_at(&vec![2; len], 0).unwrap();
            assert_eq!(&b.recv().await.unwrap()[..], b"fills the window");
            assert_nothing_came(&a, &b).await;
            source.into_owner::<Vec<u8>>().unwrap();
        }
    });
}

#[test]
fn a_message_that_is_dropped_half_way_is_never_seen() {
    run(async {
        let (a, b, stub) = stubbed_pair().await;
        let bytes = vec![1; grown(6 * MIB)];
        let source = region(&a, bytes.clone(), Access::empty());
        stub.stalled(|| drop(pending(a.send(&source).immediate(1))));
        a.drain().await.unwrap();
        source.into_owner::<Vec<u8>>().unwrap();
        stub.stalled(|| drop(pending(a.send(&bytes).immediate(2))));
        a.send("next").await.unwrap();
        a.drain().await.unwrap();
        let next = b.recv().await.unwrap();
        assert_eq!((&next[..], next.immediate()), (&b"next"[..], None));
    });
}

#[test]
fn a_long_write_read_or_batch_that_is_dropped_after_one_poll_stops_and_has_no_immediate() {
    run(async {
        let len = grown(8 * MIB);
        let pages = Vec::from_iter((0..(len / PAGE) as u32).rev());
        for way in ["write", "write_pages", "read_into", "read_pages"] {
            let (a, b, stub) = stubbed_pair().await;
            let writes = way.starts_with("write");
            let ours = region(&a, vec![u8::from(writes); len], Access::empty());
            let theirs = region(&b, vec![u8::from(!writes); len], READ_WRITE);
            let remote = theirs.remote();
            stub.stalled(|| match way {
                "write" => drop(pending(a.write(&ours, remote).immediate(1))),
                "write_pages" => {
                    drop(pending(a.write_pages(PAGE, &ours, &pages, remote, &pages).immediate(1)))
                }
                "read_into" => drop(pending(a.read_into(&ours, remote))),
                _ => drop(pending(a.read_pages(PAGE, &ours, &pages, remote, &pages).immediate(1))),
            });
            a.drain().await.unwrap();

            let (source, target) = if writes { (&ours, &theirs) } else { (&theirs, &ours) };
            let landed = contents(target);
            assert!(ones(target) <= MIB, "{way} has moved {} bytes", ones(target));
            source.write_at(&vec![2; len], 0).unwrap();
            assert_nothing_came(&a, &b).await;
            assert!(contents(target) == landed, "{way} went on");
            ours.into_owner::<Vec<u8>>().unwrap();
        }
    });
}

#[test]
fn a_cancelled_transfer_that_was_waiting_is_withdrawn_with_its_buffer() {
    run(async {
        let (a, b) = pair(&options().window(1)).await;
        let target = region(&b, vec![0; 8], READ_WRITE);
        let buffer = |byte| a.pool().copy_from(&[byte; 8]).unwrap();
        a.send("fills the window").await.unwrap();
        // The send waits for room, and the others wait behind it.
        let mut transfers = [
            a.send(buffer(1)),
            a.write(buffer(2), target.remote()).immediate(1),
            a.read(buffer(3), target.remote()),
        ];
        assert!(transfers.iter_mut().all(|transfer| poll_once(transfer).is_pending()));
        for (transfer, byte) in transfers.into_iter().rev().zip([3, 2, 1]) {
            match transfer.cancel().await.unwrap() {
                Cancelled::Withdrawn(buffer) => assert_eq!(buffer.unwrap()[..], [byte; 8]),
                Cancelled::Finished(_) => panic!("transfer {byte} has passed the send"),
            }
        }
        assert!(matches!(a.send("never polled").cancel().await, Ok(Cancelled::Withdrawn(_))));
        assert_eq!(&b.recv().await.unwrap()[..], b"fills the window");
        assert_nothing_came(&a, &b).await;
        assert_eq!(contents(&target), [0; 8]);
    });
}

#[test]
fn a_cancelled_transfer_that_had_started_finishes() {
    run(async {
        let ((a, b, stub), bytes) = (stubbed_pair().await, pattern(grown(MIB), 1));
        let source = region(&a, bytes.clone(), Access::empty());
        let target = region(&b, vec![0; bytes.len()], READ_WRITE);
        for mut transfer in [a.send(&source), a.write(&source, target.remote()).immediate(1)] {
            let cancelled = stub.stalled(|| {
                assert!(poll_once(&mut transfer).is_pending());
                transfer.cancel()
            });
            assert!(matches!(cancelled.await, Ok(Cancelled::Finished(()))));
        }
        assert!(contents(&target) == bytes && b.recv().await.unwrap()[..] == bytes);
        assert_eq!(b.recv_immediate().await.unwrap(), 1);
    });
}

#[test]
fn a_cancelled_batch_tells_exactly_which_pages_have_moved() {
    run(async {
        let (a, b, stub) = stubbed_pair().await;
        let pages = Vec::from_iter((0..grown(512) as u32).rev());
        let ours = region(&a, vec![1; pages.len() * PAGE], Access::empty());
        let theirs = Region::anonymous(b.resources().domain(), ours.len(), READ_WRITE).unwrap();
        let start = || a.write_pages(PAGE, &ours, &pages, theirs.remote(), &pages).immediate(1);
        assert_eq!(start().cancel().await.unwrap(), Moved::default());

        let mut batch = start();
        let cancelled = stub.stalled(|| {
            assert!(poll_once(&mut batch).is_pending());
            batch.cancel()
        });
        let Moved { count, bytes, is_complete, .. } = cancelled.await.unwrap();
        assert!(
            count > 0 && count < pages.len() && bytes == count * PAGE && !is_complete,
            "{count}, {bytes}"
        );
        let expected = [vec![0; ours.len() - bytes], vec![1; bytes]].concat();
        assert!(contents(&theirs) == expected);
        assert_nothing_came(&a, &b).await;
        assert!(contents(&theirs) == expected);
    });
}
