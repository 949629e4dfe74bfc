//! Rails that stall, die, crawl and return, while the peer lives.

use std::time::Duration;

use futures::{FutureExt, try_join};
use rdma_async::rails::RailState;
use rdma_async::{Access, ErrorKind};
use test_support::connections::rails::*;
use test_support::connections::{Log, ack_timeout, contents, is_own_process, pattern, pending, run, until};

use crate::{Two, impatient};

const LEN: usize = 1 << 20;

#[test]
fn the_late_packets_of_any_rail_never_reach_pages_that_were_reused() {
    run(async {
        // The sender gives a rail up by its device's retries or by the stall timeout, as a client or a server.
        let by_retries = patient().raw(|raw| raw.ack_timeout(ack_timeout(2)));
        for (stalled, settings, is_client) in [
            (0, &by_retries, true),
            (1, &by_retries, false),
            (2, &impatient(), true),
            (0, &impatient(), false),
        ] {
            let two = Two::new(3, 3);
            let (a, b) = two.join(settings, 3).await;
            let (a, b) = if is_client { (a, b) } else { (b, a) };
            let data = pattern(LEN, 1);
            let ((_, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; LEN]));
            let link = two.link(stalled, stalled);
            link.hold();

            let expected = b.peer.expect().unwrap();
            let transfer = a.peer.write(&local, &remote.descriptor()).ticket(expected.ticket()).notice("all");
            assert_eq!(try_join!(transfer, expected).unwrap().1, b"all");
            assert!(contents(&theirs) == data);
            theirs.write_at(&vec![0xee; LEN], 0).unwrap();
            assert_ne!(link.pass(usize::MAX), 0);
            assert!(contents(&theirs) == vec![0xee; LEN]);

            let stats = a.peer.stats();
            assert_eq!((stats[stalled].bytes_written, stats[stalled].failures), (0, 1));
            assert_eq!(written(&a.peer).iter().sum::<u64>(), LEN as u64);
        }
    });
}

#[test]
fn a_rail_is_used_again_when_its_link_or_its_port_returns_though_the_listener_has_gone() {
    run(async {
        let two = Two::new(2, 2);
        let (a, b) = two.join(&impatient(), 2).await;
        let ((ours, local), (theirs, remote)) = (a.memory(&vec![0; LEN]), b.memory(&vec![0; LEN]));
        let faults: [&dyn Fn(bool); 2] =
            [&|is_up| if is_up { two.link(0, 0).repair() } else { two.link(0, 0).cut() }, &|is_up| {
                two.client.nics[0].set_port_up(is_up)
            }];
        for (round, set_up) in faults.into_iter().enumerate() {
            let data = pattern(LEN, round as u64);
            theirs.write_at(&data, 0).unwrap();
            set_up(false);
            a.peer.read(&local, &remote.descriptor()).await.unwrap();
            assert!(contents(&ours) == data);
            assert_eq!(a.peer.stats()[0].state, RailState::Down);

            set_up(true);
            all_up(&a.peer, 2).await;
            let before = written(&a.peer)[0];
            a.peer.write(&local, &remote.descriptor()).await.unwrap();
            assert!(written(&a.peer)[0] > before);
        }
    });
}

#[test]
fn a_removed_device_costs_only_its_rail() {
    run(async {
        let two = Two::new(2, 2);
        let (a, b) = two.join(&impatient(), 2).await;
        let data = pattern(LEN, 1);
        let ((_, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; LEN]));
        two.link(1, 1).hold();
        let transfer = pending(a.peer.write(&local, &remote.descriptor()));
        two.server.nics[1].remove();
        transfer.await.unwrap();
        assert!(contents(&theirs) == data);

        let (theirs, remote) = b.memory(&vec![0; LEN]);
        let listener = two.server.host.scope(b.rails.listen("10.0.0.2:7001")).await.unwrap();
        let connecting = two.client.host.scope(a.rails.connect("10.0.0.2:7001"));
        let (again, _accepted) = try_join!(connecting, listener.accept()).unwrap();
        again.write(&local, &remote.descriptor()).await.unwrap();
        assert!(contents(&theirs) == data);

        two.server.nics[0].remove();
        assert_eq!(b.rails.register(&theirs).unwrap_err().kind(), ErrorKind::DeviceRemoved);
    });
}

/// On a NIC, an acknowledgement does not say that the bytes are in memory. What follows them on their own rail does.
#[test]
fn a_notice_waits_until_the_receiver_has_heard_from_each_rail_behind_its_data() {
    run(async {
        const SLICE: usize = 32 << 10;
        let two = Two::new(2, 2);
        // The rail that is up first carries the notices.
        let link = two.client.nics[1].link_to(&two.server.nics[1]);
        link.hold();
        let (a, b) = two.join(&patient(), 1).await;
        link.release();
        futures::join!(all_up(&a.peer, 2), all_up(&b.peer, 2));
        let data = pattern(2 * SLICE, 1);
        let ((_, local), (theirs, remote)) = (a.memory(&data), b.memory(&[0; 2 * SLICE]));
        a.peer.write_batch(&local, &remote.descriptor(), []).await.unwrap();
        link.hold();
        let transfer = pending(a.peer.write(&local, &remote.descriptor()).notice("all"));
        until(|| {
            link.pass(1);
            contents(&theirs)[SLICE..] == data[SLICE..]
        })
        .await;

        b.peer.expect().unwrap().cancel().await.unwrap();
        until(|| written(&a.peer)[0] > 0).await;
        assert_eq!(written(&a.peer), [SLICE as u64, 0]);
        assert!(b.peer.recv().now_or_never().is_none());
        link.release();
        assert_eq!(try_join!(transfer, b.peer.recv()).unwrap().1, b"all");
    });
}

#[test]
fn a_transfer_that_fails_every_rail_that_it_meets_ends_with_the_cause() {
    run(async {
        let two = Two::new(2, 2);
        let settings = impatient().timeout(Duration::from_secs(3)).raw(|raw| raw.access(Access::empty()));
        let (a, b) = two.join(&settings, 2).await;
        let ((_, local), (_, remote)) = (a.memory(b"new"), b.memory(b"old"));
        let error = a.peer.write(&local, &remote.descriptor()).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Unreachable && error.to_string().contains("for 3s; on sim"),
            "{error}"
        );
    });
}

#[test]
fn work_waits_while_no_rail_is_left_and_messages_still_arrive_once() {
    run(async {
        let two = Two::new(1, 1);
        let (a, b) = two.join(&impatient(), 1).await;
        let data = pattern(LEN, 1);
        let ((_, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; LEN]));
        // The message arrives, but its acknowledgement does not, so it is sent again.
        let back = two.server.nics[0].link_to(&two.client.nics[0]);
        back.hold();
        let first = pending(a.peer.send("first"));
        assert_eq!(b.peer.recv().await.unwrap(), b"first");
        let transfer = pending(a.peer.write(&local, &remote.descriptor()).notice("second"));
        all_up(&a.peer, 0).await;

        back.release();
        try_join!(first, transfer).unwrap();
        assert_eq!(b.peer.recv().await.unwrap(), b"second");
        assert!(contents(&theirs) == data);
    });
}

#[test]
fn a_cancel_waits_for_the_fence_of_a_stalled_rail_and_other_transfers_go_on() {
    run(async {
        let two = Two::new(2, 2);
        let (a, b) = two.join(&impatient(), 2).await;
        let data = pattern(LEN, 1);
        let ((_, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; 2 * LEN]));
        let link = two.link(1, 1);
        link.hold();
        let expected = b.peer.expect().unwrap();
        let cancelled = pending(a.peer.write(&local, &remote.descriptor()).ticket(expected.ticket()));
        let other = pending(a.peer.write(&local, &remote.descriptor().slice(LEN as u64..).unwrap()));
        until(|| written(&a.peer)[0] > 0).await;

        expected.cancel().await.unwrap();
        theirs.write_at(&vec![0xee; LEN], 0).unwrap();
        link.release();
        let _ = cancelled.await;
        other.await.unwrap();
        assert!(contents(&theirs) == [vec![0xee; LEN], data].concat());
    });
}

#[test]
fn a_slow_rail_gets_less_and_a_crawling_link_is_no_stall() {
    run(async {
        let two = Two::new(2, 2);
        two.link(0, 0).set_rate(Some(4_000_000));
        two.link(1, 1).set_rate(Some(40_000_000));
        let settings = patient().stall_timeout(Duration::from_secs(1));
        let (a, b) = two.join(&settings, 2).await;
        let ((_, local), (_, remote)) = (a.memory(&vec![1; 8 * LEN]), b.memory(&vec![0; 8 * LEN]));
        a.peer.write(&local, &remote.descriptor()).await.unwrap();
        let stats = a.peer.stats();
        assert!(stats[1].bytes_written > 2 * stats[0].bytes_written, "{stats:?}");
        assert!(stats.iter().all(|rail| rail.failures == 0), "{stats:?}");
    });
}

#[test]
fn an_idle_rail_is_found_dead_and_each_change_leaves_a_trace() {
    // The events come from the reactor's thread, so the subscriber is the whole process's.
    if !is_own_process() {
        return;
    }
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt()
        .with_env_filter("rdma_async::rails=debug")
        .with_ansi(false)
        .with_writer(move || writer.clone())
        .init();
    run(async {
        let two = Two::new(2, 2);
        let (a, _b) = two.join(&impatient(), 2).await;
        let device = format!("device=\"{}\" peer=10.0.1.2", two.client.nics[1].name());
        let count = |event: &str| {
            log.text().lines().filter(|line| line.contains(&device) && line.contains(event)).count()
        };
        two.link(1, 1).hold();
        until(|| count("rail down: ") >= 1 && count("rail fenced") >= 1).await;
        assert_eq!(a.peer.stats()[1].state, RailState::Down);
        two.link(1, 1).release();
        until(|| count("rail up") >= 2).await;
    });
}
