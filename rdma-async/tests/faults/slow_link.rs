//! A long WRITE on a slow link holds up nothing that is unrelated to it. `host_sim` runs these too.

use futures::future::{Either, select};
use futures::try_join;
use rdma_async::managed::Connection;
use rdma_async::{Access, Region};
use test_support::connections::managed::options;
use test_support::connections::*;

use crate::setting::on_a_slow_link;

/// Runs `step` during a WRITE of 32 MiB from `a`, which takes 13 seconds and must be far from over afterwards.
async fn during_a_long_write<T>(a: &Connection, b: &Connection, step: impl Future<Output = T>) -> T {
    let source = Region::anonymous(a.resources().domain(), grown(32 << 20), Access::empty()).unwrap();
    let target = Region::anonymous(b.resources().domain(), source.len(), Access::REMOTE_WRITE).unwrap();
    let marks = [256 << 10, source.len() / 2];
    for mark in marks {
        source.write_at(&[1], mark).unwrap();
    }
    let has_reached = |mark| {
        let mut byte = [0];
        target.read_at(&mut byte, mark).unwrap();
        byte == [1]
    };
    let step = async {
        until(|| has_reached(marks[0])).await;
        step.await
    };
    let output = match select(a.write(&source, target.remote()), Box::pin(step)).await {
        Either::Left((written, _)) => panic!("the WRITE ended first, with {written:?}"),
        Either::Right((output, _)) => output,
    };
    assert!(!has_reached(marks[1]), "it has waited for half of the WRITE");
    a.drain().await.unwrap();
    output
}

#[test]
fn handing_back_releasing_and_requesting_wait_for_no_unrelated_write() {
    let bytes = pattern(grown(4096), 1);
    // A further request fits only once a lease has gone.
    on_a_slow_link(options().max_requested_bytes(2 * bytes.len()), async |a, b| {
        let request = || a.request_memory(bytes.len(), Access::REMOTE_WRITE);
        let (filled, unwanted) = try_join!(request(), request()).unwrap();
        filled.write(&bytes, 0).await.unwrap();
        during_a_long_write(a, b, async {
            drop(unwanted);
            request().await.unwrap();
            filled.hand_back().unwrap();
            assert!(b.recv_handed_back().await.unwrap()[..] == bytes);
        })
        .await;
    });
}

#[test]
fn our_write_does_not_hold_up_the_peers_long_message() {
    let bytes = pattern(grown(300 << 10), 1);
    on_a_slow_link(options(), async |a, b| {
        let arrival = during_a_long_write(a, b, async { try_join!(a.recv(), b.send(&bytes)) }).await;
        assert!(arrival.unwrap().0[..] == bytes);
    });
}
