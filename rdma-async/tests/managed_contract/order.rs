//! All that is started on a connection takes effect in the order of its first poll.

use futures::future::try_join_all;
use futures::{FutureExt, join, try_join};
use rdma_async::{Access, RemoteRegion};

use crate::support::managed::{options, pair};
use crate::support::*;
use crate::{KIB, READ_WRITE, ones, region};

#[test]
fn a_read_does_not_see_a_write_that_was_started_after_it() {
    run(async {
        let (a, b) = pair(&options()).await;
        for len in [8, grown(4 * KIB), grown(256 * KIB)] {
            let _loan = b.lend(b.pool().copy_from(&pattern(len, 0)).unwrap(), READ_WRITE).await.unwrap();
            let remote = a.recv_lent().await.unwrap();
            let read = || remote.read(a.pool().zeroed(len).unwrap(), 0);
            for round in 0..4 {
                let (old, new) = (pattern(len, round), pattern(len, round + 1));
                let source = region(&a, new.clone(), Access::empty());
                let write = if round % 2 == 0 { remote.write(&new, 0) } else { remote.write(&source, 0) };
                let (before, written, after) = join!(read(), write, read());
                written.unwrap();
                assert!(
                    before.unwrap()[..] == old && after.unwrap()[..] == new,
                    "{len} bytes, round {round}"
                );
            }
        }
    });
}

#[test]
fn a_message_stays_behind_a_write_whose_immediate_waits_for_room() {
    run(async {
        // In the last case there is room.
        for (window, unread) in [(grown(8), grown(8)), (1024, 1024), (1024, grown(8))] {
            let (a, b) = pair(&options().window(window)).await;
            let (target, last) = (region(&b, vec![0; 4], READ_WRITE), unread as u32);
            let notify = |value| a.write("", RemoteRegion::default()).immediate(value);
            try_join_all((0..last).map(notify)).await.unwrap();

            let read = async {
                // The request passes what waits, and so would a message that was not held back.
                a.request_memory(1, Access::empty()).await?;
                assert!(unread < window || b.stats().unread == 0);
                for value in 0..last {
                    assert_eq!(b.recv_immediate().await?, value);
                }
                Ok(())
            };
            let arrival = b.recv().map(|message| {
                message?;
                Ok((contents(&target), b.count_immediates(last)?.count()))
            });
            let write = a.write("data", target.remote()).immediate(last);
            let found = try_join!(write, a.send("after"), read, arrival).unwrap().3;
            assert_eq!(found, (b"data".to_vec(), 1));
        }
    });
}

#[test]
fn a_message_behind_a_batch_proves_that_it_has_landed() {
    run(async {
        let ((a, b), pages) = (pair(&options()).await, Vec::from_iter((0..grown(512) as u32).rev()));
        let ours = region(&a, vec![1; pages.len() * KIB], Access::empty());
        let theirs = region(&b, vec![0; ours.len()], READ_WRITE);
        let batch = a.write_pages(KIB, &ours, &pages, theirs.remote(), &pages);
        let arrival = b.recv().map(|ready| ready.map(|_| ones(&theirs)));
        assert_eq!(try_join!(batch, a.send("ready"), arrival).unwrap().2, ours.len());
    });
}
