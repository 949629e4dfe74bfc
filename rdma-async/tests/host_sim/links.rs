//! Delay, rate, holding and cutting.

use std::time::{Duration, Instant};

use rdma_async::verbs::transport::Uc;
use rdma_async::verbs::{Access, AckTimeout, QueuePairState, Request, Status, Transition};
use test_support::verbs::*;

use crate::{Two, connect, introduce, millisecond, patient};

const PACKET: usize = 4096;

/// With seven retries, this lets a test be kept from running for four seconds while it holds a link.
fn forgiving() -> AckTimeout {
    AckTimeout::new(Duration::from_millis(500)).unwrap()
}

#[test]
fn a_held_write_lands_packet_by_packet_and_completes_with_its_last_reply() {
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, _b], target, bytes) =
        (patient(&rigs), rigs[1].expose(3 * PACKET, Access::REMOTE), pattern(3 * PACKET));
    two.link().hold();
    a.post_send(Request::write(rigs[0].bytes(&bytes), target.remote()), 0).unwrap();
    for landed in [0, 1, 2, 3] {
        assert_eq!(contents(&target), [&bytes[..landed * PACKET], &vec![0; (3 - landed) * PACKET]].concat());
        assert_eq!(two.forth().pass(1), usize::from(landed < 3));
    }
    assert_eq!(two.back().pass(2), 2);
    assert!(ready(a.send_completions()).is_empty());
    assert_eq!(two.back().pass(9), 1);
    assert_eq!(outcomes(&ready(a.send_completions())), [(0, Status::Success)]);
}

#[test]
fn a_late_packet_lands_after_its_sender_has_failed_and_reused_its_buffer() {
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, _b], target) = (connect(&rigs, millisecond(), 2), rigs[1].expose(1000, Access::REMOTE));
    two.link().hold();
    let failed = run(&a, Request::write(rigs[0].bytes(&pattern(1000)), target.remote()));
    assert_eq!(failed.status(), Status::RetriesExceeded);
    failed.into_buffer().unwrap().fill(0xee);
    drop(a);
    assert_eq!(contents(&target), [0; 1000]);
    two.link().release();
    assert_eq!(contents(&target), pattern(1000));
}

#[test]
fn a_request_whose_reply_is_lost_is_repeated_and_runs_once() {
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, b], word) = (connect(&rigs, forgiving(), 7), rigs[1].expose(8, Access::REMOTE));
    b.post_receive_batch(&mut (0..2).map(|tag| (rigs[1].zeros(8), tag))).unwrap();
    two.back().hold();
    a.post_send(Request::fetch_and_add(rigs[0].zeros(8), word.remote(), 5), 0).unwrap();
    a.post_send(Request::send(b"once"), 1).unwrap();
    assert_eq!(payload(received(&b)), b"once");
    two.back().cut();
    two.back().repair();
    two.back().release();
    let done = take(a.send_completions(), 2);
    assert_eq!(outcomes(&done), [(0, Status::Success), (1, Status::Success)]);
    assert_eq!(payload(done.into_iter().next().unwrap()), [0; 8]);
    assert_eq!(contents(&word), 5u64.to_ne_bytes());
    assert!(ready(b.receive_completions()).is_empty());
}

#[test]
fn a_cut_link_fails_its_queue_pairs_and_delivers_nothing_later() {
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, _b], target) = (connect(&rigs, millisecond(), 1), rigs[1].expose(4, Access::REMOTE));
    two.link().cut();
    assert_eq!(run(&a, Request::write(b"lost", target.remote())).status(), Status::RetriesExceeded);
    two.link().repair();
    let [c, _d] = patient(&rigs);
    assert_eq!(payload(run(&c, Request::read(rigs[0].zeros(4), target.remote()))), [0; 4]);
}

#[test]
fn uc_drops_a_message_that_has_lost_a_packet_and_takes_the_next() {
    let two = Two::new();
    let rigs = two.rigs();
    let [a, b] = introduce::<Uc>(&rigs);
    a.modify(Transition::rtr_to_rts()).unwrap();
    b.post_receive(rigs[1].zeros(2 * PACKET), 0).unwrap();
    two.link().hold();
    a.post_send(Request::send(rigs[0].zeros(2 * PACKET)), 0).unwrap();
    two.link().pass(1);
    two.link().cut();
    assert!(take(a.send_completions(), 1)[0].is_success());
    two.link().repair();
    two.link().release();
    succeed(&a, Request::send(b"whole"));
    assert_eq!(payload(received(&b)), b"whole");
}

// These two check only lower bounds, which no load on the machine can break.

#[test]
fn a_request_takes_the_delay_of_both_directions() {
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, _b], target) = (patient(&rigs), rigs[1].expose(4, Access::REMOTE));
    two.forth().set_delay(Duration::from_millis(30));
    two.back().set_delay(Duration::from_millis(10));
    let start = Instant::now();
    succeed(&a, Request::write(b"slow", target.remote()));
    assert!(start.elapsed() >= Duration::from_millis(40));
}

#[test]
fn a_rate_slows_each_direction_and_never_makes_a_queue_pair_time_out() {
    const LEN: usize = 100_000;
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, _b], target) = (connect(&rigs, millisecond(), 0), rigs[1].expose(LEN, Access::REMOTE));
    two.link().set_rate(Some(16_000_000));
    for request in [
        Request::write(rigs[0].bytes(&pattern(LEN)), target.remote()),
        Request::read(rigs[0].zeros(LEN), target.remote()),
    ] {
        let start = Instant::now();
        assert_eq!(succeed(&a, request).unwrap()[..], pattern(LEN));
        assert!(start.elapsed() >= Duration::from_millis(50));
    }
}

#[test]
fn a_long_transfer_on_a_slow_link_holds_up_no_other_queue_pair() {
    const LEN: usize = 4 << 20;
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, _b], [c, _d], target) = (patient(&rigs), patient(&rigs), rigs[1].expose(LEN, Access::REMOTE));
    // The long one would take over half a minute.
    two.link().set_rate(Some(1_000_000));
    a.post_send(Request::write(rigs[0].zeros(LEN), target.remote()), 0).unwrap();
    succeed(&c, Request::write(b"quick", target.remote()));
    assert!(ready(a.send_completions()).is_empty());
}

#[test]
fn a_delay_beyond_the_ack_timeout_fails_a_queue_pair() {
    let two = Two::new();
    let rigs = two.rigs();
    let [a, _b] = connect(&rigs, millisecond(), 3);
    two.link().set_delay(Duration::MAX);
    assert_eq!(run(&a, Request::send(b"")).status(), Status::RetriesExceeded);
}

#[test]
fn random_traffic_arrives_whole_and_in_order_over_a_link_that_comes_and_goes() {
    seeded(4, |random| {
        let two = Two::from_seed(random.u64(..));
        let rigs = two.rigs();
        let [a, b] = connect(&rigs, forgiving(), 7);
        let messages = Vec::from_iter((0..20).map(|_| pattern(random.usize(..5 * PACKET))));
        b.post_receive_batch(&mut (0..20).map(|tag| (rigs[1].zeros(5 * PACKET), tag))).unwrap();
        two.link().hold();
        a.post_send_batch(&mut messages.iter().map(|bytes| (Request::send(rigs[0].bytes(bytes)), 0)))
            .unwrap();
        two.forth().pass(random.usize(..60));
        two.back().pass(random.usize(..60));
        let lossy = [two.forth(), two.back(), two.link()];
        let lossy = random.choice(&lossy).unwrap();
        lossy.cut();
        lossy.repair();
        two.link().release();
        assert!(take(a.send_completions(), 20).iter().all(|done| done.is_success()));
        assert_eq!(Vec::from_iter(take(b.receive_completions(), 20).into_iter().map(payload)), messages);
    });
}

#[test]
fn a_link_that_is_made_quick_again_is_not_held_up_by_its_slow_packets() {
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, _b], target, link) = (patient(&rigs), rigs[1].expose(PACKET, Access::REMOTE), two.link());
    let write = || a.post_send(Request::write(rigs[0].zeros(PACKET), target.remote()), 0).unwrap();
    link.set_delay(Duration::from_secs(3600));
    write();
    link.set_delay(Duration::ZERO);
    assert!(take(a.send_completions(), 1)[0].is_success());
    link.set_rate(Some(1));
    write();
    link.set_rate(None);
    assert!(take(a.send_completions(), 1)[0].is_success());
}

#[test]
fn the_late_answer_to_a_repeated_read_does_not_fail_the_owner_who_has_revoked_its_key() {
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, b], target) = (connect(&rigs, forgiving(), 7), rigs[1].expose(8, Access::REMOTE));
    two.link().hold();
    a.post_send(Request::read(rigs[0].zeros(8), target.remote()), 0).unwrap();
    assert_eq!(two.forth().pass(1), 1);
    until(|| two.forth().pass(1) == 1);
    assert_eq!(two.back().pass(1), 1);
    assert!(take(a.send_completions(), 1)[0].is_success());
    target.revoke().unwrap();
    two.back().release();
    assert_eq!(b.query().unwrap().state, QueuePairState::Rts);
}

#[test]
fn a_port_that_goes_down_loses_the_packets_on_its_links() {
    for down in [0, 1] {
        let two = Two::new();
        let rigs = two.rigs();
        let ([a, _b], target) = (patient(&rigs), rigs[1].expose(4, Access::REMOTE));
        two.link().hold();
        a.post_send(Request::write(b"lost", target.remote()), 0).unwrap();
        two.nics[down].set_port_up(false);
        two.nics[down].set_port_up(true);
        two.link().release();
        assert_eq!(contents(&target), [0; 4]);
    }
}

#[test]
fn a_killed_host_sends_none_of_the_answers_that_had_not_left_it() {
    let two = Two::new();
    let rigs = two.rigs();
    let ([a, _b], source) = (patient(&rigs), rigs[1].expose(3 * PACKET, Access::REMOTE));
    two.link().hold();
    two.back().set_rate(Some(1));
    a.post_send(Request::read(rigs[0].zeros(3 * PACKET), source.remote()), 0).unwrap();
    assert_eq!(two.forth().pass(3), 3);
    two.hosts[1].kill();
    two.back().set_rate(None);
    assert_eq!(two.back().pass(3), 1);
}
