//! The raw layer's calls, with the same names and rules.

use std::mem;

use futures::future::try_join_all;
use futures::{join, try_join};
use nix::libc::ENOTCONN;
use rdma_async::{Access, ErrorKind, PageLayout, Region, RemoteKey, RemoteRegion};

use crate::imitation::{Need, has, remote_rights};
use crate::support::managed::{options, pair, works};
use crate::support::*;
use crate::{KIB, READ_WRITE, ones, region, stubbed_pair};

#[test]
fn a_drain_waits_for_what_was_started_whatever_became_of_its_future() {
    run(async {
        let ((a, b, stub), pages) = (stubbed_pair().await, Vec::from_iter((0..grown(512) as u32).rev()));
        let ours = region(&a, vec![1; pages.len() * KIB], Access::empty());
        let theirs = region(&b, vec![0; ours.len()], READ_WRITE);
        stub.stalled(|| {
            mem::forget(pending(a.write_pages(KIB, &ours, &pages, theirs.remote(), &pages)));
            mem::forget(pending(a.send(&ours)));
        });
        a.drain().await.unwrap();
        assert_eq!(ones(&theirs), ours.len());
        assert!(b.recv().await.unwrap()[..] == ours.into_owner::<Vec<u8>>().unwrap());
    });
}

#[test]
fn unsignalled_writes_have_landed_after_a_drain() {
    run(async {
        let ((a, b), bytes) = (pair(&options()).await, pattern(grown(200) * 100, 1));
        let (ours, theirs) =
            (region(&a, bytes.clone(), Access::empty()), region(&b, vec![0; bytes.len()], READ_WRITE));
        for start in (0..bytes.len()).step_by(100) {
            let (range, to) = (start..start + 100, theirs.remote().slice(start as u64..).unwrap());
            match start / 100 % 3 {
                0 => a.write(&bytes[range], to).unsignalled().await,
                1 => a.write(a.pool().copy_from(&bytes[range]).unwrap(), to).unsignalled().await,
                _ => a.write(ours.span(range).unwrap(), to).fenced().unsignalled().await,
            }
            .unwrap();
        }
        a.drain().await.unwrap();
        assert!(contents(&theirs) == bytes);
        ours.into_owner::<Vec<u8>>().unwrap();

        let refused = a.read(a.pool().zeroed(8).unwrap(), theirs.remote()).unsignalled().await.unwrap_err();
        assert!(refused.kind() == ErrorKind::InvalidInput && !refused.ended_connection(), "{refused:?}");
        works(&a, &b).await;
    });
}

#[test]
fn a_drain_fails_if_an_unsignalled_write_was_refused() {
    run(async {
        let (a, _b) = pair(&options()).await;
        a.write(b"lost", RemoteRegion::new(8, 4, RemoteKey(0)).unwrap()).unsignalled().await.ok();
        let error = a.drain().await.unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Disconnected), "{error:?}");
        assert!(error.ended_connection() && a.close().await.is_err());
    });
}

#[test]
fn nothing_lands_after_a_fence_whatever_clones_exist() {
    run(async {
        let ((a, b), pages) = (pair(&options()).await, Vec::from_iter((0..grown(128) as u32).rev()));
        let ours = region(&a, vec![1; pages.len() * KIB], Access::empty());
        let theirs = Region::anonymous(b.resources().domain(), ours.len(), Access::REMOTE_WRITE).unwrap();
        let (clone, waiting) = (b.clone(), pending(b.recv_immediate()));
        a.send("before").await.unwrap();
        until(|| b.stats().unread == 1).await;

        let write = async {
            loop {
                if let Err(error) = a.write_pages(KIB, &ours, &pages, theirs.remote(), &pages).await {
                    return error;
                }
            }
        };
        let fence = async {
            until(|| ones(&theirs) != 0).await;
            b.fence().await.unwrap();
            theirs.write_at(&vec![0; theirs.len()], 0).unwrap();
        };
        assert!(join!(write, fence).0.ended_connection());
        assert_eq!(ones(&theirs), 0);
        assert_eq!(&clone.recv().await.unwrap()[..], b"before");
        let errors =
            [waiting.await.unwrap_err(), clone.send("after").await.unwrap_err(), clone.closed().await];
        assert_eq!(errors.map(|error| error.kind()), [ErrorKind::Closed; 3]);
        clone.fence().await.unwrap();
    });
}

#[test]
fn a_counter_takes_only_its_immediate_and_never_holds_the_peer_back() {
    run(async {
        let ((a, b), count) = (pair(&options().window(8)).await, grown(20));
        let notify = |immediate| a.write("", RemoteRegion::default()).immediate(immediate);
        try_join!(notify(7), notify(8), a.send("data").immediate(7)).unwrap();
        assert_eq!(b.recv().await.unwrap().immediate(), Some(7));
        let mut sevens = b.count_immediates(7).unwrap();
        assert_eq!((sevens.immediate(), sevens.count()), (7, 1));
        assert_eq!(b.count_immediates(7).unwrap_err().kind(), ErrorKind::InvalidState);
        soon(try_join_all((0..count).map(|_| notify(7)))).await.unwrap();
        drop(pending(sevens.wait(count as u64 + 2)));
        sevens.wait(count as u64).await.and(sevens.wait(1).await).unwrap();
        assert_eq!(b.recv_immediate().await.unwrap(), 8);

        // The counter keeps its connection open.
        drop(b);
        try_join!(notify(7), sevens.wait(1)).unwrap();
        let waiting = pending(sevens.wait(1));
        a.close().await.unwrap();
        assert_eq!(waiting.await.unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn the_immediates_of_a_dropped_counter_hold_nobody_back() {
    run(async {
        let ((a, b), count) = (pair(&options().window(8)).await, grown(10));
        let notify = |value| a.write("", RemoteRegion::default()).immediate(value);
        for request in 0..10 {
            drop(b.count_immediates(request).unwrap());
            soon(try_join_all((0..count).map(|_| notify(request)))).await.unwrap();
        }
        let mut later = b.count_immediates(10).unwrap();
        soon(async { try_join!(notify(10), later.wait(1)) }).await.unwrap();
        // They are still there for a program that wants them.
        assert_eq!(b.recv_immediate().await.unwrap(), 0);
        assert_eq!(b.count_immediates(1).unwrap().count(), count as u64);
    });
}

#[test]
fn each_end_has_its_own_stride() {
    run(async {
        let (a, b) = pair(&options()).await;
        let (ours, theirs) =
            (region(&a, b"aa.bb.cc".to_vec(), Access::empty()), region(&b, vec![b'_'; 12], READ_WRITE));
        let layout = PageLayout::new(2).local_stride(3).remote_stride(5);
        let mut arrivals = b.count_immediates(1).unwrap();
        let write = a.write_pages(layout, &ours, &[0, 1, 2], theirs.remote(), &[1, 2, 0]).immediate(1);
        let arrived = async { arrivals.wait(1).await.map(|()| contents(&theirs)) };
        assert_eq!(try_join!(arrived, write).unwrap().0, b"cc___aa___bb");
        a.read_pages(layout, &ours, &[0, 1, 2], theirs.remote(), &[0, 1, 2]).await.unwrap();
        for (layout, page) in [(layout, 3), (layout.remote_stride(1), 0)] {
            let error = a.write_pages(layout, &ours, &[0], theirs.remote(), &[page]).await.unwrap_err();
            assert!(!error.ended_connection(), "{error}");
        }
        assert_eq!(ours.into_owner::<Vec<u8>>().unwrap(), b"cc.aa.bb");
    });
}

#[test]
fn atomics_work_on_a_remote_region_in_their_order() {
    run(async {
        let ((a, b), count) = (pair(&options()).await, grown(40) as u64);
        let words = Region::anonymous(b.resources().domain(), 16, remote_rights()).unwrap();
        let word = words.remote().slice(8..).unwrap();
        if !has(Need::Atomics) {
            assert_eq!(a.fetch_and_add(word, 1).await.unwrap_err().kind(), ErrorKind::Unsupported);
            return works(&a, &b).await;
        }
        let earlier = try_join_all((0..count).map(|_| a.fetch_and_add(word, 1))).await.unwrap();
        assert_eq!(earlier, Vec::from_iter(0..count));
        let swaps = try_join!(a.compare_and_swap(word, 0, 5), a.compare_and_swap(word, count, 7));
        assert_eq!(swaps.unwrap(), (count, count));
        for range in [4..12, 8..12] {
            let error = a.fetch_and_add(words.remote().slice(range).unwrap(), 1).await.unwrap_err();
            assert!(!error.ended_connection(), "{error}");
        }
        assert_eq!(contents(&words), [0, 7].map(u64::to_ne_bytes).concat());
        works(&a, &b).await;
    });
}

#[test]
fn a_post_that_the_device_refuses_fails_with_the_connection_and_counts_as_lost() {
    // On iWARP, a failure with no known cause is the first sign of the connection's end.
    let kind = if has(Need::Iwarp) { ErrorKind::Disconnected } else { ErrorKind::Other };
    run(async {
        for way in ["send", "write", "batch", "read"] {
            let (a, b, stub) = stubbed_pair().await;
            let (ours, theirs) = (region(&a, vec![0; 8], READ_WRITE), region(&b, vec![0; 8], READ_WRITE));
            stub.on_post_send(|post| post.refuse_from(0, ENOTCONN));
            let refused = match way {
                "send" => a.send(&ours).await,
                "write" => a.write(&ours, theirs.remote()).await,
                "batch" => a.write_pages(8, &ours, &[0], theirs.remote(), &[0]).await,
                _ => a.read_into(&ours, theirs.remote()).await,
            };
            let results = [refused, a.drain().await, a.close().await];
            assert_eq!(results.map(|result| result.map_err(|error| error.kind())), [Err(kind); 3], "{way}");
        }
    });
}
