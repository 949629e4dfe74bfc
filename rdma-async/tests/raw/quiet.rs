//! The calls after which nothing more moves: drain, cancel and fence.

use std::time::Duration;

use futures::{FutureExt, try_join};
use rdma_async::{Access, Cancelled, ErrorKind, Moved, Region, RemoteKey, RemoteRegion};

use crate::imitation::{Need, has, needs};
use crate::order::{PAGE, landed, pages};
use crate::support::*;

#[test]
fn a_drain_waits_for_what_was_started_whatever_became_of_its_future() {
    run(async {
        let (a, b) = pair(&options()).await;
        a.drain().await.unwrap();
        let (ours, theirs, list) = pages(&a, &b, 256);
        let (first, rest) = list.split_at(16);
        for page in first.iter().map(|&page| page as usize * PAGE) {
            let (from, to) = (ours.span(page..page + PAGE).unwrap(), theirs.remote().slice(page as u64..));
            a.write(from, to.unwrap()).unsignalled().await.unwrap();
        }
        a.drain().await.unwrap();
        assert_eq!(landed(&theirs), 16);

        let mut batch = a.write_pages(PAGE, &ours, rest, theirs.remote(), rest);
        let finished = poll_once(&mut batch).is_ready();
        a.drain().await.unwrap();
        assert_eq!(landed(&theirs), 256);
        assert!(finished || batch.now_or_never().unwrap().is_ok());
    });
}

#[test]
fn a_drain_fails_if_an_unsignalled_write_was_refused() {
    run(async {
        let (a, _b) = pair(&options()).await;
        a.write(b"lost", RemoteRegion::new(8, 4, RemoteKey(0)).unwrap()).unsignalled().await.ok();
        assert!(a.drain().await.unwrap_err().ended_connection());
        assert!(a.close().await.is_err());
    });
}

#[test]
fn a_cancelled_batch_tells_exactly_which_pages_have_moved() {
    run(async {
        let (a, b) = pair(&options().send_depth(8)).await;
        let (ours, theirs, list) = pages(&a, &b, 4096);
        let start = |count| a.write_pages(PAGE, &ours, &list[..count], theirs.remote(), &list[..count]);
        assert_eq!(start(4096).cancel().await.unwrap(), Moved::default());

        let mut batch = start(4096);
        assert!(poll_once(&mut batch).is_pending());
        let Moved { count, bytes, is_complete, .. } = batch.cancel().await.unwrap();
        assert!(count > 0 && bytes == count * PAGE && (count == 4096 || !is_complete), "{count}, {bytes}");
        assert_eq!(landed(&theirs), count);
        a.send("over").await.unwrap();
        b.recv().await.unwrap();
        assert_eq!(landed(&theirs), count);
    });
}

#[test]
fn a_cancelled_transfer_is_withdrawn_with_its_buffer_or_finishes() {
    needs!(LateReceives);
    run(async {
        let (a, b) = pair_at(host(), &options().send_depth(1), &options().receive_depth(1)).await;
        // The peer takes no more, and so the send queue fills.
        let mut sends = Vec::new();
        for number in 0..40 {
            let mut send = a.send(a.pool().copy_from(&[number]).unwrap());
            if poll_once(&mut send).is_pending() {
                sends.push((number, send));
            }
        }
        let cancelled = Vec::from_iter(sends.into_iter().rev().map(|(number, send)| (number, send.cancel())));
        let cancel = async {
            let mut withdrawn = Vec::new();
            for (number, cancellation) in cancelled {
                match cancellation.await? {
                    Cancelled::Finished(buffer) => assert_eq!(buffer[..], [number]),
                    Cancelled::Withdrawn(buffer) => withdrawn.push(buffer.unwrap()[0]),
                }
            }
            a.send("").await.map(|()| withdrawn)
        };
        let receive = async {
            let mut arrived = Vec::new();
            while let [number] = b.recv().await?[..] {
                arrived.push(number);
            }
            Ok(arrived)
        };
        let (withdrawn, arrived) = try_join!(cancel, receive).unwrap();
        assert!(!withdrawn.is_empty() && !arrived.is_empty());
        assert_eq!(
            Vec::from_iter(arrived.into_iter().chain(withdrawn.into_iter().rev())),
            Vec::from_iter(0..40)
        );
    });
}

#[test]
fn memory_can_be_revoked_once_a_read_of_it_is_cancelled() {
    needs!(LateReceives);
    run(async {
        let (a, b) = pair_at(host(), &options(), &options().receive_depth(1)).await;
        let memory = b.resources().expose(b.pool().zeroed(4096).unwrap(), Access::REMOTE_READ).unwrap();
        for _ in 0..2 {
            a.send("").unsignalled().await.unwrap();
        }
        // It is behind a send for which the peer has no receive yet.
        let mut read = a.read(a.pool().zeroed(4096).unwrap(), memory.remote());
        assert!(poll_once(&mut read).is_pending());
        let revoke = read.cancel().map(|cancelled| Ok(cancelled.map(|_| drop(memory))?));
        try_join!(revoke, b.recv(), b.recv()).unwrap();
        try_join!(a.send("alive"), b.recv()).unwrap();
    });
}

#[test]
fn nothing_lands_after_a_fence_whatever_clones_exist() {
    run(async {
        let (a, b) = pair(&options().ack_timeout(ack_timeout(4))).await;
        let len = 2 * 1024 * PAGE;
        let ours = Region::from_vec(a.resources().domain(), vec![1; len], Access::empty()).unwrap();
        let theirs = Region::anonymous(b.resources().domain(), len, Access::REMOTE_WRITE).unwrap();
        let (list, clone) = (Vec::from_iter((0..2048).step_by(2)), b.clone());
        a.send("before").await.unwrap();
        a.drain().await.unwrap();

        let write = async {
            loop {
                if let Err(error) = a.write_pages(PAGE, &ours, &list, theirs.remote(), &list).await {
                    return error;
                }
            }
        };
        let fence = async {
            until(|| landed(&theirs) != 0).await;
            b.fence().await.unwrap();
            theirs.write_at(&vec![0; len], 0).unwrap();
        };
        assert!(futures::join!(write, fence).0.ended_connection());
        assert_eq!(landed(&theirs), 0);
        assert_eq!(&clone.recv().await.unwrap()[..], b"before");
        assert_eq!(clone.send("after").await.unwrap_err().kind(), ErrorKind::Closed);
        clone.fence().await.unwrap();
    });
}

#[test]
fn a_fence_is_unsupported_only_where_a_read_could_outlast_it() {
    run(async {
        let (a, b) = pair(&options()).await;
        let (_ours, _readable, _) = pages(&a, &b, 1);
        let refusal = b.fence().await.err().map(|error| error.kind());
        assert_eq!(refusal, has(Need::Iwarp).then_some(ErrorKind::Unsupported));
        assert_eq!(b.close_reason().unwrap().kind(), ErrorKind::Closed);
    });
}

#[test]
fn a_connection_tells_whether_it_has_ended_and_an_error_whether_it_was_the_end() {
    run(async {
        let (a, b) = pair(&options()).await;
        let too_long =
            a.write(b"too long", RemoteRegion::new(8, 4, RemoteKey(0)).unwrap()).await.unwrap_err();
        assert!(!too_long.ended_connection() && a.close_reason().is_none() && b.close_reason().is_none());
        a.close().await.unwrap();
        assert!(b.recv().await.unwrap_err().ended_connection());
        let kinds = [&a, &b].map(|end| end.close_reason().unwrap().kind());
        assert_eq!(kinds, [ErrorKind::Closed, ErrorKind::Disconnected]);
    });
}

#[test]
fn a_keep_alive_is_not_seen_by_a_live_peer_and_notices_one_that_has_gone() {
    let probing = options().ack_timeout(ack_timeout(4)).keep_alive(Some(Duration::from_millis(2)));
    if has(Need::Iwarp) {
        let refused = rdma_async::Connection::<rdma_async::verbs::transport::Rc>::unconnected(&probing);
        return assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    run(async {
        let (a, b) = rc_pair_by_hand(&probing.clone().ack_timeout(ack_timeout(1000)), &options());
        assert!(timeout(Duration::from_millis(50), b.recv()).await.is_none());
        assert!(a.close_reason().is_none() && b.stats().received.operations == 0);

        let (a, b) = rc_pair_by_hand(&probing, &options());
        drop(b);
        assert_eq!(soon(a.recv()).await.unwrap_err().kind(), ErrorKind::Unreachable);
    });
}
