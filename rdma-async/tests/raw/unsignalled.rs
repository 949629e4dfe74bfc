//! Transfers that finish once they are posted.

use futures::{FutureExt, join};
use rdma_async::{Access, Connection, ErrorKind, RemoteKey, RemoteRegion, Resources};

use crate::imitation::needs;
use crate::stub::Stub;
use crate::support::*;

on_every_executor!(a_long_run_arrives_in_order_and_closing_delivers_its_end);

async fn a_long_run_arrives_in_order_and_closing_delivers_its_end(executor: Executor) {
    needs!(LateReceives);
    for depth in [1, 3, 16] {
        let (a, b) = pair(&executor.options().send_depth(depth).receive_depth(4)).await;
        // Lengths on both sides of the inline limit take different paths.
        let message = |number: usize| pattern(number * 10, number as u64);
        let reader = executor.spawn(async move {
            for number in 0..51 {
                assert!(b.recv().await.unwrap()[..] == message(number));
            }
            b.recv().await.unwrap_err().kind()
        });
        for number in 0..51 {
            a.send(&message(number)).unsignalled().await.unwrap();
        }
        a.close().await.unwrap();
        assert_eq!(reader.await, ErrorKind::Disconnected);
    }
}

#[test]
fn it_finishes_before_delivery_but_waits_for_room() {
    needs!(LateReceives);
    run(async {
        let (a, b) = rc_pair(&options().send_depth(3), &options().receive_depth(1));
        a.send(b"fills it").await.unwrap();
        for _ in 0..3 {
            a.send(b"posted").unsignalled().now_or_never().unwrap().unwrap();
        }
        let waits = pending(a.send(b"waits").unsignalled());
        let read = async {
            for expected in ["fills it", "posted", "posted", "posted", "waits"] {
                assert_eq!(&b.recv().await.unwrap()[..], expected.as_bytes());
            }
        };
        join!(waits, read).0.unwrap();
    });
}

#[test]
fn a_long_read_after_it_sees_what_it_wrote() {
    run(async {
        let (a, b) = pair(&options()).await;
        let memory = b.resources().expose(b.pool().zeroed(3000).unwrap(), Access::REMOTE).unwrap();
        let bytes = pattern(3000, 1);
        a.write(&bytes, memory.remote()).unsignalled().await.unwrap();
        assert!(a.read(a.pool().zeroed(3000).unwrap(), memory.remote()).await.unwrap()[..] == bytes);
    });
}

#[test]
fn a_read_or_atomic_is_refused_and_has_no_effect() {
    needs!(Atomics);
    run(async {
        let (a, b) = rc_pair(&options(), &options());
        let word = b.resources().expose(b.pool().zeroed(8).unwrap(), Access::REMOTE).unwrap();
        for result in [
            a.read(a.pool().zeroed(8).unwrap(), word.remote()).unsignalled().await,
            a.fetch_and_add(word.remote(), 1).unsignalled().await,
        ] {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        assert_eq!(a.fetch_and_add(word.remote(), 0).await.unwrap(), 0);
    });
}

#[test]
fn its_failure_shows_in_later_calls() {
    needs!(Acknowledgements);
    run(async {
        let nowhere = RemoteRegion::new(8, 8, RemoteKey(0)).unwrap();
        for closes in [false, true] {
            let (a, _b) = rc_pair(&options(), &options());
            a.write(b"denied", nowhere).unsignalled().await.unwrap();
            let first = if closes { a.close().await.unwrap_err() } else { a.recv().await.unwrap_err() };
            let later = a.send(b"").unsignalled().await.unwrap_err();
            assert_eq!([first.kind(), later.kind()], [ErrorKind::PermissionDenied; 2]);
        }
    });
}

#[test]
fn it_works_on_uc_and_ud_and_an_invalid_one_harms_nothing() {
    needs!(Uc, Ud);
    run(async {
        let options = options().send_depth(8);
        let ((a, b), (from, to, destination)) = (uc_pair(&options, &options), ud_pair(&options));
        let error = from.send_to(&[0; 5000], &destination).unsignalled().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
        for number in 0..41 {
            let bytes = pattern(number * 20, 2);
            a.send(&bytes).unsignalled().await.unwrap();
            from.send_to(&bytes, &destination).unsignalled().await.unwrap();
            assert!(b.recv().await.unwrap()[..] == bytes && to.recv_from().await.unwrap().0[..] == bytes);
        }
        a.close().await.unwrap();
    });
}

#[test]
fn a_failure_that_another_queue_pairs_edge_has_set_aside_still_fails_the_close() {
    needs!(Acknowledgements);
    run(async {
        let shared = options();
        let ((a, b), nowhere) =
            (rc_pair(&shared, &options()), RemoteRegion::new(8, 8, RemoteKey(1)).unwrap());
        let other: Connection = Connection::unconnected(&shared).unwrap();
        a.write("refused", nowhere).unsignalled().await.unwrap();
        until(|| a.query().unwrap().state == rdma_async::QueuePairState::Error).await;
        other.connect_to(&b.endpoint().unwrap()).unwrap();
        assert_eq!(a.close().await.unwrap_err().kind(), ErrorKind::PermissionDenied);
    });
}

#[test]
fn a_read_behind_unsignalled_writes_goes_although_the_request_between_is_withdrawn() {
    run(async {
        let resources = Resources::open().unwrap();
        let stub = Stub::new(resources.context());
        let (a, b) = rc_pair(&options_on(&resources).send_depth(4), &options());
        let memory = b.resources().expose(b.pool().zeroed(4096).unwrap(), Access::REMOTE).unwrap();
        stub.on_poll(|_| 0);
        let first = pending(a.write("signalled", memory.remote()));
        for _ in 0..3 {
            a.write("unsignalled", memory.remote()).unsignalled().await.unwrap();
        }
        let between = pending(a.write("withdrawn", memory.remote()));
        let read = pending(a.read(a.pool().zeroed(4096).unwrap(), memory.remote()));
        drop(between);
        stub.clear();
        assert_eq!(&futures::join!(first, read).1.unwrap()[..11], b"unsignalled");
    });
}
