//! Every edge and attribute, checked by asking the device.

use std::time::Duration;

use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::QueuePairState as Real;
use rdma_core_safe::transport::{Rc, Transport, Uc, Ud};
use rdma_core_safe::*;

use crate::imitation::{self, Need, has, needs};
use crate::support::*;

/// The first of the port's partitions. On InfiniBand it may be only a limited member of that.
fn first_partition(port: &Port) -> PartitionKey {
    let path = format!("/sys/class/infiniband/{}/ports/{}/pkeys/0", port.device(), port.number());
    let Ok(text) = std::fs::read_to_string(path) else { return PartitionKey(0xffff) };
    PartitionKey(u16::from_str_radix(text.trim().trim_start_matches("0x"), 16).unwrap())
}

/// Checks an ack timeout, which a NIC's firmware may have raised.
#[track_caller]
fn assert_waits<S>(end: &QueuePair<Rc, S>, asked: AckTimeout) {
    let real = end.query().unwrap().ack_timeout;
    assert!(real == asked || !has(Need::Software) && real.duration() > asked.duration(), "{real:?}");
}

/// Takes a typed edge, and checks the state and the named attributes.
macro_rules! step {
    ($end:ident, $edge:expr, $state:ident $(, $field:ident: $value:expr)*) => {
        let $end = $end.modify($edge).unwrap();
        until(|| !$end.query().unwrap().draining);
        let real = $end.query().unwrap();
        assert_eq!(real.state, Real::$state);
        $(assert_eq!(real.$field, $value);)*
    };
}

fn count(value: u8) -> RetryCount {
    RetryCount::new(value).unwrap()
}

fn ack(millis: u64) -> AckTimeout {
    AckTimeout::new(Duration::from_millis(millis)).unwrap()
}

fn rnr(micros: u64) -> RnrTimer {
    RnrTimer::new(Duration::from_micros(micros)).unwrap()
}

/// What travels of a path. Within an InfiniBand subnet there is no global header, unless the port demands one.
fn sent(path: Path) -> Path {
    let rig = Rig::new();
    if !has(Need::Roce) && rig.pair().0.query().unwrap().path.gid.is_unspecified() {
        return Path::new(path.lid, Gid::default());
    }
    path.with_qos(rig.context.complete_qos(&rig.port, Qos::default()).unwrap())
}

fn path(path: Path, mark: u8) -> Path {
    let qos = match has(Need::Roce) {
        true => Qos {
            class: Some(mark),
            service_level: ServiceLevel::new(0).ok(),
            flow_label: FlowLabel::new(0xabcde).ok(),
        },
        false => Qos { service_level: ServiceLevel::new(mark / 8).ok(), ..Qos::default() },
    };
    sent(path).with_qos(qos)
}

/// These rights, or all of them on a device that cannot withhold any.
fn rights(wanted: Access) -> Access {
    if has(Need::AccessFence) { wanted } else { imitation::remote_rights() }
}

#[test]
fn rc_takes_every_edge_with_its_attributes() {
    needs!(Endpoints);
    let (rig, first) = (Rig::new(), SequenceNumber::new(0xff_ffff).unwrap());
    let (read, write, mtu) =
        (rights(Access::REMOTE_READ), rights(Access::REMOTE_WRITE), Mtu::new(512).unwrap());
    let end = rig.builder::<Rc>().build().unwrap();
    step!(end, Transition::to_reset(), Reset);
    step!(end, Transition::reset_to_init(&rig.port, read).partition_key(first_partition(&rig.port)), Init, port: rig.port.number());
    // mlx5 shows the right to READ only once there is a responder depth.
    let is_mlx5 = rig.context.attributes().vendor_id == 0x02c9;
    assert_eq!(end.query().unwrap().access, if is_mlx5 { read & Access::REMOTE_WRITE } else { read });
    step!(end, Transition::init_to_init().port(&rig.port).access(write), Init, access: write, partition_index: 0);
    let peer = end.endpoint().unwrap();
    let edge = Transition::init_to_rtr(&peer).path(path(peer.path, 8)).mtu(mtu).rnr_timer(rnr(20));
    step!(end, edge.responder_depth(4).access(read), Rtr, path: path(peer.path, 8), mtu: Some(mtu),
        rnr_timer: rnr(20), responder_depth: 4, access: read, peer: peer.queue_pair, receive_sequence: peer.sequence);
    assert_eq!(end.endpoint().unwrap().responder_depth, Some(4));
    let edge = Transition::rtr_to_rts().sequence(first).ack_timeout(ack(8)).retries(count(2));
    step!(end, edge.rnr_retries(count(3)).initiator_depth(2).access(write).rnr_timer(rnr(40)), Rts,
        send_sequence: first, retries: count(2), rnr_retries: count(3), initiator_depth: 2,
        access: write, rnr_timer: rnr(40));
    assert_waits(&end, ack(8));
    // A NIC's firmware may refuse to arm an alternate path that was never loaded.
    let migration = if has(Need::Software) { Migration::Rearm } else { Migration::Migrated };
    let all_but_flushes = Access::all() - Access::FLUSH_GLOBAL - Access::FLUSH_PERSISTENT;
    let edge = Transition::rts_to_rts().access(all_but_flushes).rnr_timer(rnr(80)).migration(migration);
    step!(end, edge, Rts, access: imitation::remote_rights(), rnr_timer: rnr(80), migration: migration, retries: count(2));
    let end = if has(Need::Drain) {
        step!(end, Transition::rts_to_sqd().notify_when_drained(), Sqd);
        assert_eq!(rig.event(DeviceEventKind::SendQueueDrained), EventSubject::QueuePair(end.number()));
        let edge =
            Transition::sqd_to_sqd().ack_timeout(AckTimeout::NEVER).retries(count(0)).rnr_retries(count(1));
        let edge = edge
            .initiator_depth(8)
            .responder_depth(8)
            .path(path(peer.path, 16))
            .partition_key(first_partition(&rig.port));
        step!(end, edge.port(&rig.port), Sqd, ack_timeout: AckTimeout::NEVER, retries: count(0), rnr_retries: count(1),
        initiator_depth: 8, responder_depth: 8, path: path(peer.path, 16));
        step!(end, Transition::sqd_to_rts().access(read).rnr_timer(rnr(10)), Rts, access: read, rnr_timer: rnr(10));
        end
    } else {
        end
    };
    step!(end, Transition::to_error(), Error);
    step!(end, Transition::to_error(), Error);
    let end = if has(Need::Reset) {
        step!(end, Transition::to_reset(), Reset);
        end
    } else {
        rig.builder().build().unwrap()
    };
    let none = rights(Access::empty());
    step!(end, Transition::reset_to_init(&rig.port, none), Init, access: none);
    let peer = end.endpoint().unwrap();
    assert_eq!(peer.responder_depth, Some(16));
    step!(end, Transition::init_to_rtr(&peer), Rtr, mtu: Some(rig.port.mtu()), rnr_timer: rnr(640),
        responder_depth: 16, path: sent(peer.path));
    step!(end, Transition::rtr_to_rts(), Rts, retries: count(6), rnr_retries: count(7),
        initiator_depth: 16, send_sequence: peer.sequence);
    assert_waits(&end, ack(67));
}

#[test]
fn a_new_source_gid_in_sqd_applies_to_the_old_path() {
    needs!(Drain, Roce);
    let rig = Rig::new();
    let (a, b) = rig.pair();
    a.modify(Transition::rts_to_sqd()).unwrap();
    until(|| !a.query().unwrap().draining);
    let mut ports = rig.port.gids().iter().map(|entry| rig.port.clone().with_gid(entry.gid).unwrap());
    let other_family = ports.find(|port| port.ip().unwrap().is_ipv4() != rig.port.ip().unwrap().is_ipv4());
    a.modify(Transition::sqd_to_sqd().port(&other_family.unwrap())).unwrap_err();
    a.modify(Transition::sqd_to_sqd().port(&rig.port)).unwrap();
    until(|| !a.query().unwrap().draining);
    a.modify(Transition::sqd_to_rts()).unwrap();
    b.post_receive(rig.zeros(8), 0).unwrap();
    succeed(&a, Request::send(b"arrives"));
}

#[test]
fn uc_takes_every_edge_with_its_attributes() {
    needs!(Uc, AccessFence);
    let (rig, none, write) = (Rig::new(), Access::empty(), Access::REMOTE_WRITE);
    let end = rig.builder::<Uc>().build().unwrap();
    step!(end, Transition::reset_to_init(&rig.port, write), Init, access: write);
    step!(end, Transition::init_to_init().access(none).port(&rig.port).partition_key(first_partition(&rig.port)), Init, access: none);
    let mut peer = end.endpoint().unwrap();
    peer.mtu = Mtu::new(256).ok();
    step!(end, Transition::init_to_rtr(&peer).access(write), Rtr, mtu: peer.mtu, access: write, peer: end.number());
    step!(end, Transition::rtr_to_rts().access(none), Rts, access: none, send_sequence: peer.sequence);
    step!(end, Transition::rts_to_rts().access(write), Rts, access: write);
    let end = if has(Need::Drain) {
        step!(end, Transition::rts_to_sqd(), Sqd);
        let (error, end) = end.modify(Transition::sqd_to_sqd().path(peer.path)).unwrap_err().into_parts();
        fails(Err::<(), _>(error), Unsupported, "path of a UC queue pair");
        step!(end, Transition::sqd_to_sqd().access(none), Sqd, access: none);
        step!(end, Transition::sqd_to_rts().access(write), Rts, access: write);
        end
    } else {
        end
    };
    step!(end, Transition::to_error(), Error);
    step!(end, Transition::to_reset(), Reset);
}

#[test]
fn ud_takes_every_edge_with_its_attributes() {
    needs!(Ud);
    let (rig, key) = (Rig::new(), QueueKey);
    let end = rig.builder::<Ud>().build().unwrap();
    step!(end, Transition::reset_to_init(&rig.port, key(1)), Init, queue_key: key(1));
    step!(end, Transition::init_to_init().queue_key(key(2)).port(&rig.port), Init, queue_key: key(2));
    step!(end, Transition::init_to_rtr_unconnected().queue_key(key(3)).partition_key(first_partition(&rig.port)), Rtr, queue_key: key(3));
    step!(end, Transition::rtr_to_rts().queue_key(key(4)), Rts, queue_key: key(4));
    step!(end, Transition::rts_to_rts().queue_key(key(5)), Rts, queue_key: key(5));
    let end = if has(Need::Drain) {
        step!(end, Transition::rts_to_sqd(), Sqd);
        step!(end, Transition::sqd_to_sqd().queue_key(key(6)).partition_key(first_partition(&rig.port)), Sqd, queue_key: key(6));
        step!(end, Transition::sqd_to_rts().queue_key(key(7)), Rts, queue_key: key(7));
        assert_eq!(end.endpoint().unwrap().queue_key, key(7));
        end
    } else {
        end
    };
    step!(end, Transition::to_error(), Error);
    if has(Need::Reset) {
        step!(end, Transition::to_reset(), Reset);
    }
}

#[test]
fn a_refused_attribute_is_named_and_the_queue_pair_comes_back() {
    needs!(Endpoints);
    let rig = Rig::new();
    let end = rig.builder::<Rc>().build().unwrap();
    let edge = || Transition::reset_to_init(&rig.port, Access::empty());
    let (error, end) = end.modify(edge().partition_key(PartitionKey(5))).unwrap_err().into_parts();
    fails(Err::<(), _>(error), InvalidInput, "from RESET to INIT: P_Key 0x0005");
    let end = end.modify(edge()).unwrap().erase();
    let peer = end.endpoint().unwrap();
    let edge = || Transition::init_to_rtr(&peer);
    fails(end.modify(edge().responder_depth(255)), LimitExceeded, "responder depth of 255");
    if has(Need::Roce) {
        fails(end.modify(edge().alternate_path(&rig.port, peer.path, ack(1))), Unsupported, "unsupported");
    }
    let mut marked = peer.path;
    marked.service_level = ServiceLevel::new(3).unwrap();
    end.modify(edge().path(marked)).unwrap();
}

#[test]
fn the_erased_form_names_both_states_and_converts_back() {
    needs!(Endpoints);
    let rig = Rig::new();
    let end = end(rig.builder::<Rc>());
    fails(end.modify(Transition::rtr_to_rts()), InvalidState, "from RESET to RTS: this edge starts in RTR");
    fails(end.modify(Transition::to_error()), InvalidState, "from RESET to ERR");
    fails(end.post_receive(rig.zeros(1), 0), InvalidState, "INIT");
    end.modify(Transition::reset_to_init(&rig.port, Access::empty())).unwrap();
    fails(end.post_send(Request::send(b""), 0), InvalidState, "RTS");
    fails(end.post_send_batch(&mut [(Request::send(b""), 0)].into_iter()), InvalidState, "RTS");
    if has(Need::Uc) {
        let end = crate::support::end(rig.builder::<Uc>());
        end.modify(Transition::reset_to_init(&rig.port, Access::empty())).unwrap();
        fails(
            end.modify(Transition::sqe_to_rts()),
            InvalidState,
            "from INIT to RTS: this edge starts in SQE",
        );
    }
    fails(end.clone().try_into_state::<state::Rts>(), InvalidState, "is in INIT, not RTS");
    end.try_into_state::<state::Init>().unwrap();
}

fn held_in_sqd<T: Transport>(a: &End<T>, b: &End<T>, rig: &Rig, request: Request<'_, T>) {
    b.post_receive(rig.zeros(64), 0).unwrap();
    a.modify(Transition::rts_to_sqd()).unwrap();
    until(|| !a.query().unwrap().draining);
    a.post_send(request, 0).unwrap();
    assert_eq!(b.receive_completions().wait(&mut Vec::new(), Some(Duration::from_millis(20))).unwrap(), 0);
    a.modify(Transition::sqd_to_rts()).unwrap();
    assert_eq!(payload(received(b)), b"held");
}

#[test]
fn a_send_posted_in_sqd_runs_on_the_return_to_rts() {
    needs!(Drain);
    let rig = Rig::new();
    let (a, b) = rig.pair();
    held_in_sqd(&a, &b, &rig, Request::send(b"held"));
    if has(Need::Uc) {
        let (a, b) = rig.pair_with::<Uc>(|builder| builder);
        held_in_sqd(&a, &b, &rig, Request::send(b"held"));
    }
}

#[test]
fn revoked_access_fails_both_ends_with_the_first_cause_and_they_reconnect() {
    needs!(AccessFence, Reset);
    let rig = Rig::new();
    let ((a, b), exposed) = (rig.pair(), rig.expose(4, Access::REMOTE));
    let write = |bytes| Request::write(rig.bytes(bytes), exposed.remote());
    b.modify(Transition::rts_to_rts().access(Access::REMOTE_READ)).unwrap();
    a.post_send_batch(
        &mut [(write(b"nope"), 0), (write(b"nope").unsignalled(), 1), (write(b"nope"), 2)].into_iter(),
    )
    .unwrap();
    let done = take(a.send_completions(), 3);
    // The specification allows either status for a right that the queue pair lacks.
    let (status, name) = match done[0].status() {
        Status::RemoteAccess if !has(Need::Software) => (Status::RemoteAccess, "REM_ACCESS_ERR"),
        _ => (Status::RemoteInvalidRequest, "REM_INV_REQ_ERR"),
    };
    assert_eq!(outcomes(&done), [(0, status), (1, Status::Flushed), (2, Status::Flushed)]);
    done.iter().for_each(|done| fails(done.result(), PermissionDenied, "WRITE on QP"));
    fails(a.post_send(write(b"nope"), 0), PermissionDenied, name);
    until(|| [&a, &b].iter().all(|end| end.query().unwrap().state == Real::Error));
    fails(a.modify(Transition::rts_to_rts()), InvalidState, name);
    assert_eq!(contents(&exposed), [0; 4]);
    rig.connect(&a, &b);
    succeed(&a, write(b"fine"));
    assert_eq!(contents(&exposed), b"fine");
}

#[test]
fn flushed_and_cancelled_receives_report_their_operation_and_no_length() {
    needs!(Reset);
    let rig = Rig::new();
    let (a, b) = rig.pair();
    for end in [&a, &b] {
        end.post_receive_batch(&mut (0..3).map(|tag| (rig.zeros(8), tag))).unwrap();
    }
    a.modify(Transition::to_error()).unwrap();
    b.modify(Transition::to_reset()).unwrap();
    for (end, status) in [(a, Status::Flushed), (b, Status::Cancelled)] {
        for (done, tag) in take(end.receive_completions(), 3).into_iter().zip(0..) {
            assert_eq!((done.tag(), done.status(), done.operation()), (tag, status, Operation::Receive));
            fails(done.result(), Cancelled, "receive on QP");
            assert_eq!((done.received_len(), payload(done)), (None, vec![]));
        }
    }
}

#[test]
fn receives_that_race_the_move_to_error_are_all_flushed() {
    needs!(Reset);
    let rig = Rig::new();
    let channel = CompletionChannel::new(&rig.context).unwrap();
    let queue = CompletionQueue::builder(&rig.context).capacity(8000).channel(&channel).build().unwrap();
    let end = end(QueuePair::<Rc>::builder(&rig.domain, &queue).receive_depth(4096));
    seeded(20, |_| {
        end.modify(Transition::reset_to_init(&rig.port, Access::empty())).unwrap();
        let posted = std::thread::scope(|scope| {
            let poster =
                scope.spawn(|| (0..).take_while(|&tag| end.post_receive(rig.zeros(1), tag).is_ok()).count());
            until(|| end.receive_room() < 4096);
            end.modify(Transition::to_error()).unwrap();
            poster.join().unwrap()
        });
        take(end.receive_completions(), posted);
        end.modify(Transition::to_reset()).unwrap();
    });
}

#[test]
fn a_late_receive_is_served_with_the_default_settings() {
    needs!(LateReceives);
    let rig = Rig::new();
    let (a, b) = rig.pair();
    a.post_send(Request::send(b"early"), 0).unwrap();
    assert_eq!(a.send_completions().wait(&mut Vec::new(), Some(Duration::from_millis(50))).unwrap(), 0);
    b.post_receive(rig.zeros(8), 0).unwrap();
    assert_eq!(payload(received(&b)), b"early");
    assert!(b.query().unwrap().rnr_timer.duration() < Duration::from_millis(1));
}

#[test]
fn finite_retries_name_the_cause_and_give_the_buffer_back() {
    needs!(Reset);
    let rig = Rig::new();
    let (a, b) = rig.pair();
    let attempt = |edge, kind, words| {
        a.modify(edge).unwrap();
        let done = run(&a, Request::send(rig.bytes(b"mine")));
        fails(done.result(), kind, words);
        assert_eq!(payload(done), b"mine");
    };
    rig.introduce(&a, &b);
    b.modify(Transition::rtr_to_rts()).unwrap();
    attempt(Transition::rtr_to_rts().rnr_retries(count(2)), ReceiverNotReady, "RNR_RETRY_EXC_ERR");
    rig.introduce(&a, &b);
    drop(b);
    attempt(Transition::rtr_to_rts().ack_timeout(ack(4)).retries(count(1)), Unreachable, "RETRY_EXC_ERR");
}

#[test]
fn sends_that_a_reset_cancelled_do_not_run_after_reconnecting() {
    needs!(Drain, Reset);
    let rig = Rig::new();
    let (a, b) = rig.pair();
    a.modify(Transition::rts_to_sqd()).unwrap();
    a.post_send_batch(&mut (0..3).map(|tag| (Request::send(b"held"), tag))).unwrap();
    rig.connect(&a, &b);
    assert_eq!(outcomes(&take(a.send_completions(), 3)), [0, 1, 2].map(|tag| (tag, Status::Cancelled)));
    // A wiped slot would run as an empty WRITE, which this refuses.
    b.modify(Transition::rts_to_rts().access(rights(Access::empty()))).unwrap();
    b.post_receive(rig.zeros(8), 0).unwrap();
    succeed(&a, Request::send(b"new"));
    assert_eq!(payload(received(&b)), b"new");
}

/// Linux 6.1 crashes at the second depth if Soft-RoCE is told of it.
#[test]
fn the_responder_depth_can_be_raised_after_a_reset() {
    needs!(SoftRoce);
    let rig = Rig::new();
    let ((a, b), exposed) = (rig.pair(), rig.expose(8, Access::REMOTE_READ));
    for (asked, given) in [(0, 0), (3, 4), (128, 128)] {
        b.modify(Transition::to_reset()).unwrap();
        b.modify(Transition::reset_to_init(&rig.port, Access::REMOTE)).unwrap();
        b.modify(Transition::init_to_rtr(&a.endpoint().unwrap()).responder_depth(asked)).unwrap();
        assert_eq!(b.query().unwrap().responder_depth, given);
    }
    for end in [&a, &b] {
        end.modify(Transition::to_reset()).unwrap();
    }
    rig.connect(&a, &b);
    assert_eq!(succeed(&a, Request::read(rig.zeros(8), exposed.remote())).unwrap()[..], contents(&exposed));
}
