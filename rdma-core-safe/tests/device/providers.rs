//! The ways in which NICs' drivers differ from Soft-RoCE. `ci/check-imitations` runs these under each.

use nix::errno::Errno;
use nix::sys::resource::{Resource, setrlimit};
use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::transport::{Rc, Transport, Uc, Ud};
use rdma_core_safe::*;
use rdma_sys::{ibv_qp_attr, ibv_qp_attr_mask as Mask};

use crate::imitation::{self, Need, has, needs, needs_no};
use crate::support::stub::Stub;
use crate::support::*;

fn blank() -> ibv_qp_attr {
    // SAFETY: it holds only integers.
    unsafe { std::mem::zeroed() }
}

#[test]
fn default_options_make_a_queue_pair_of_each_transport_that_the_device_has() {
    fn check<T: Transport>(rig: &Rig, present: bool) {
        // A provider may refuse without setting it.
        Errno::EPERM.set();
        match rig.builder::<T>().build() {
            Ok(end) => assert!(present && end.capacities().inline_len >= 32, "{end:?}"),
            refused if present => drop(refused.unwrap()),
            refused => fails(refused, Unsupported, "transport"),
        }
    }
    let rig = Rig::new();
    check::<Rc>(&rig, true);
    check::<Uc>(&rig, has(Need::Uc));
    check::<Ud>(&rig, has(Need::Ud));
}

#[test]
fn the_capacities_that_come_back_are_the_ones_used() {
    needs!(Kernel);
    let rig = Rig::new();
    let (a, b) = rig.pair();
    let mut real = blank();
    // SAFETY: the queue pair is alive, and nothing else uses it.
    let status = unsafe { imitation::query_qp(a.as_raw(), &mut real, Mask::IBV_QP_CAP) };
    let inline_len = a.capacities().inline_len;
    assert!(status == 0 && inline_len <= real.cap.max_inline_data as usize);

    for len in [inline_len - 1, inline_len, inline_len + 1, 64, 128, 129] {
        b.post_receive(rig.zeros(len), 0).unwrap();
        succeed(&a, Request::send(rig.bytes(&pattern(len))));
        assert_eq!(payload(received(&b)), pattern(len));
    }
    let borrowed = pattern(inline_len + 1);
    fails(a.post_send(Request::send(&borrowed[..]), 0), LimitExceeded, &format!("the limit is {inline_len}"));
}

#[test]
fn a_chain_that_is_short_enough_to_go_inline_arrives_whole() {
    let rig = Rig::new();
    let ((a, b), exposed) =
        (rig.pair_with::<Rc>(|builder| builder.send_segments(3)), rig.expose(6, Access::REMOTE));
    let chain = || rig.bytes(b"a").chain(rig.bytes(b"bc")).chain(rig.bytes(b"def"));
    b.post_receive(rig.zeros(8), 0).unwrap();
    succeed(&a, Request::write(chain(), exposed.remote()));
    succeed(&a, Request::send(chain()));
    assert_eq!([payload(received(&b)), contents(&exposed)], [b"abcdef"; 2]);
}

/// A resize that fails can free the live queue.
#[test]
fn a_device_that_cannot_resize_a_completion_queue_is_never_asked_to() {
    needs!(Imitation);
    needs_no!(Resize);
    let rig = Rig::new();
    let queue = CompletionQueue::builder(&rig.context).capacity(64).build().unwrap();
    fails(queue.resize(1000), Unsupported, "resize");
    let builder = QueuePair::<Rc>::builder(&rig.domain, &queue).send_depth(500);
    fails(builder.build(), LimitExceeded, "use another completion queue");
    assert_eq!((imitation::thread_count("resize_cq"), queue.reserved()), (0, 0));
}

#[test]
fn a_fence_that_the_device_would_ignore_is_an_error() {
    needs_no!(AccessFence);
    let rig = Rig::new();
    let ((a, b), exposed) = (rig.pair(), rig.expose(4, Access::REMOTE));
    for left in [Access::empty(), Access::REMOTE_READ, Access::REMOTE_WRITE] {
        fails(b.modify(Transition::rts_to_rts().access(left)), Unsupported, "revoke the memory");
    }
    b.modify(Transition::rts_to_rts().access(Access::REMOTE)).unwrap();

    // The device itself would have said yes, and let the peer in.
    // SAFETY: the queue pair is alive, and nothing else uses it.
    let status = unsafe { imitation::modify_qp(b.as_raw(), &mut blank(), Mask::IBV_QP_ACCESS_FLAGS) };
    succeed(&a, Request::write(b"open", exposed.remote()));
    assert_eq!((status, &contents(&exposed)[..]), (0, &b"open"[..]));
}

#[test]
fn a_reset_that_the_device_takes_for_an_error_releases_memory_only_by_flushes() {
    needs!(LateReceives);
    needs_no!(Reset);
    let rig = Rig::new();
    let (stub, (a, _b)) = (Stub::new(&rig.context), rig.pair());
    a.post_receive(rig.zeros(64), 0).unwrap();
    a.post_send(Request::send(rig.zeros(64)), 1).unwrap();
    stub.on_poll(|_| 0);
    fails(a.fence(), InvalidState, "still in use");
    assert!(ready(a.send_completions()).is_empty());
    assert_eq!((rig.lent(), a.query().unwrap().state), (128, QueuePairState::Error));

    stub.clear();
    fails(a.modify(Transition::to_reset()), Unsupported, "make a new one");
    let mut done = outcomes(&take(a.send_completions(), 2));
    done.sort_by_key(|&(tag, _)| tag);
    assert_eq!((done, rig.lent()), (vec![(0, Status::Flushed), (1, Status::Flushed)], 0));
    fails(a.modify(Transition::reset_to_init(&rig.port, Access::REMOTE)), InvalidState, "from ERR");
}

#[test]
fn draining_is_unsupported_by_name_where_the_edge_is_absent_and_harms_nothing() {
    needs_no!(Drain);
    let rig = Rig::new();
    let (a, b) = rig.pair();
    fails(a.modify(Transition::rts_to_sqd()), Unsupported, "from RTS to SQD");
    b.post_receive(rig.zeros(8), 0).unwrap();
    succeed(&a, Request::send(b"goes on"));
    assert_eq!(payload(received(&b)), b"goes on");
}

#[test]
fn finished_requests_still_appear_after_their_queue_pair_is_dropped() {
    let rig = Rig::new();
    let (a, b) = rig.pair();
    let queues = [a.send_completions().clone(), b.receive_completions().clone()];
    queues.iter().for_each(|queue| queue.arm().unwrap());
    b.post_receive(rig.zeros(8), 1).unwrap();
    a.post_send(Request::send(rig.bytes(b"done")), 1).unwrap();
    for queue in &queues {
        assert_eq!(queue.channel().unwrap().wait(Some(PATIENCE)).unwrap(), Some(queue.id()));
    }
    drop((a, b));
    for queue in &queues {
        let done = ready(queue);
        assert_eq!(outcomes(&done), [(1, Status::Success)]);
        assert_eq!(done.into_iter().flat_map(payload).collect::<Vec<_>>(), b"done");
    }
}

#[test]
fn all_rights_can_be_given_on_a_device_without_atomics() {
    needs_no!(Atomics);
    let rig = Rig::new();
    let ((a, b), exposed) = (rig.pair(), rig.expose(8, Access::REMOTE));
    assert_eq!(b.query().unwrap().access, Access::REMOTE_READ | Access::REMOTE_WRITE);
    fails(a.post_send(Request::fetch_and_add(rig.zeros(8), exposed.remote(), 1), 0), Unsupported, "atomic");
    succeed(&a, Request::write(b"the rest", exposed.remote()));
    assert_eq!(payload(run(&a, Request::read(rig.zeros(8), exposed.remote()))), b"the rest");
}

#[test]
fn a_roce_datagrams_level_and_lid_reach_neither_the_reply_nor_the_senders_identity() {
    needs!(Ud, Roce);
    let rig = Rig::new();
    let [a, b] = [(); 2].map(|()| rig.datagram(rig.builder(), KEY));
    [&a, &b].iter().for_each(|end| end.post_receive(rig.zeros(64), 0).unwrap());
    succeed(&a, Request::send_to(b"ping", &rig.destination(&b.endpoint().unwrap())));
    let sender = received(&b).sender(KEY).unwrap();
    assert_eq!(sender.id(), a.endpoint().unwrap().id());
    let back = rig.destination(&sender);
    assert_eq!((back.endpoint().path.service_level.get(), back.endpoint().path.lid), (0, Lid(0)));
    succeed(&b, Request::send_to(b"pong", &back));
    assert_eq!(payload(received(&a)), b"pong");
}

#[test]
fn a_queue_that_exceeds_the_locked_memory_limit_names_it() {
    needs!(Imitation);
    if !rerun_behind(|| "setpriv --bounding-set=-ipc_lock".into()) {
        return;
    }
    let (rig, words) = (Rig::new(), "the locked-memory limit is 64 KiB; raise it with `ulimit -l`");
    let large = || CompletionQueue::builder(&rig.context).capacity(4000).build();
    let (queue, shares) = (large().unwrap(), has(Need::SharedReceives));
    setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 64 << 10).unwrap();
    fails(large(), OutOfResources, words);
    fails(QueuePair::<Rc>::builder(&rig.domain, &queue).build(), OutOfResources, words);
    if shares {
        fails(SharedReceiveQueue::<Rc>::new(&rig.domain, &queue, 64, 1), OutOfResources, words);
    }
}

#[test]
fn completion_queues_take_the_interrupt_vectors_in_turn() {
    needs!(Imitation);
    // Other tests would take turns too.
    if !rerun_behind(String::new) {
        return;
    }
    let rig = Rig::new();
    let total = rig.context.attributes().completion_vectors;
    let mut vectors = Vec::from_iter((0..total).map(|_| imitation::cq_vector(rig.queue().as_raw())));
    vectors.sort_unstable();
    assert!(total > 1 && vectors == Vec::from_iter(0..total), "{vectors:?}");
}

#[test]
fn a_first_device_whose_port_has_no_address_is_passed_over() {
    needs!(Imitation);
    let usable = Context::open().unwrap();
    imitation::add_unusable_device();
    let first = device_names().unwrap().remove(0);
    let port = Context::open_named(&first).unwrap().default_port().unwrap();
    // A port on InfiniBand has its GID whether or not IPoIB has an address.
    assert_eq!((port.state(), port.gid().is_none(), port.ip()), (PortState::Active, has(Need::Roce), None));
    assert_eq!(Context::open().unwrap().name(), usable.name());
}

/// Whether this is a process in which the imitation has a further habit. If not, it runs the test in one.
fn has_habit(setting: &str) -> bool {
    // The second process may have a device on which `skips` cannot make its trials.
    let is_second = std::env::var_os("RDMA_TEST_RERUN").is_some();
    (is_second || !imitation::skips(&[Need::Imitation], true))
        && rerun_behind(|| format!("WITH_RDMA_{setting}"))
}

/// The kernel gives a destroyed id's handle to the next id at once. Before rdma-core 56, librdmacm crashes if it then asks
/// about the old one's address, and hears of an id with no device.
#[test]
fn an_id_can_be_dropped_and_others_made_while_its_event_is_being_read() {
    use std::os::fd::AsFd;

    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    use rdma_core_safe::cm::{EventChannel, EventKind, Id, Service};
    if !has_habit("SLOW_EVENTS=1") {
        return;
    }
    let channel = EventChannel::new().unwrap();
    let new_id = || Id::new(&channel, Service::Connection).unwrap();
    let has_event = |wait| poll(&mut [PollFd::new(channel.as_fd(), PollFlags::POLLIN)], wait).unwrap() == 1;
    let id = new_id();
    id.resolve_address(None, (Rig::new().port.ip().unwrap(), 1).into()).unwrap();
    assert!(has_event(PollTimeout::NONE));
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| channel.wait(None).unwrap().unwrap().kind);
        while has_event(PollTimeout::ZERO) {
            std::thread::yield_now();
        }
        scope.spawn(|| drop(id));
        let _others = Vec::from_iter((0..5000).take_while(|_| !reader.is_finished()).map(|_| new_id()));
        assert!(matches!(reader.join().unwrap(), EventKind::AddressResolved));
    });
}

#[test]
fn of_hundreds_of_ports_only_those_with_an_address_are_queried() {
    if !has_habit("PORTS=255") {
        return;
    }
    let context = Context::open().unwrap();
    let before = imitation::thread_count("query_port");
    let numbers = Vec::from_iter(context.active_ports().unwrap().iter().map(Port::number));
    let (default, last) = (context.default_port().unwrap(), context.port(255).unwrap());
    assert_eq!((numbers, default.number(), last.gid()), (vec![1], 1, None));
    assert_eq!(imitation::thread_count("query_port") - before, 3);
}

#[test]
fn no_limit_of_zero_is_believed() {
    if !has_habit("UNSET_LIMITS=1") {
        return;
    }
    let rig = Rig::new();
    assert_eq!((rig.port.max_message_len(), rig.context.attributes().max_region_len), (1 << 31, u64::MAX));
    let ((a, _b), exposed) = (rig.pair(), rig.expose(100_000, Access::REMOTE));
    succeed(&a, Request::write(rig.bytes(&pattern(100_000)), exposed.remote()));
    assert!(payload(run(&a, Request::read(rig.zeros(100_000), exposed.remote()))) == pattern(100_000));
    if rig.context.attributes().max_shared_receive_depth != 0 {
        assert_eq!(rig.shared(4).receive_room(), 4);
    }
}

#[test]
fn a_registration_above_the_largest_names_that_limit() {
    if !has_habit("LARGEST_REGION=65536") {
        return;
    }
    let refused = Region::anonymous(&Rig::new().domain, 65537, Access::empty());
    fails(refused, LimitExceeded, "the device's largest registration is 64 KiB; register it in parts");
}

#[test]
fn efa_is_not_taken_for_infiniband_and_is_diagnosed() {
    if !has_habit("EFA=1") {
        return;
    }
    let context = Context::open_named(&device_names().unwrap()[0]).unwrap();
    let found = (context.port(1).unwrap().link_layer(), diagnose());
    assert_eq!(found, (LinkLayer::Unknown, Some(SetupProblem::UnsupportedDevice)));
    let (domain, queue) = (ProtectionDomain::new(&context).unwrap(), CompletionQueue::new(&context).unwrap());
    fails(QueuePair::<Rc>::builder(&domain, &queue).build(), Unsupported, "EFA and usNIC are unsupported");
}

#[test]
fn an_answer_leaves_from_the_lid_that_the_datagram_came_to() {
    needs!(Ud);
    if !has_habit("PATH_BITS=3") {
        return;
    }
    let rig = Rig::new();
    let end = rig.datagram(rig.builder(), KEY);
    end.post_receive(rig.zeros(64), 0).unwrap();
    end.post_send(Request::send_to(b"ping", &rig.destination(&end.endpoint().unwrap())), 0).unwrap();
    rig.destination(&take(end.receive_completions(), 2).iter().find_map(|done| done.sender(KEY)).unwrap());
    // On RoCE the field holds anything.
    assert_eq!(imitation::path_bits(), if has(Need::Roce) { 0 } else { 3 });
}

#[test]
fn a_deep_send_queue_of_mlx5_keeps_what_inlining_fits_and_a_deeper_one_is_told_the_limit() {
    needs!(DmaBufs);
    let rig = Rig::new();
    let deep = |depth| rig.builder::<Rc>().send_depth(depth).build();
    let inline_lens = [5461, 5462, 8192].map(|depth| deep(depth).unwrap().capacities().inline_len);
    assert_eq!(inline_lens, [128, 124, 60]);
    fails(deep(20_000), LimitExceeded, "such as a send depth of 8192");
}

#[test]
fn a_window_over_2_gib_is_refused_by_that_limit_and_harms_nothing() {
    needs_no!(Kernel);
    let rig = Rig::new();
    let memory = Region::anonymous(&rig.domain, (2 << 30) + 1, Access::BIND_WINDOW).unwrap();
    let ((a, _b), window) = (rig.pair(), MemoryWindow::new(&memory, WindowKind::Type1).unwrap());
    fails(a.bind_window(&window, .., Access::REMOTE_READ, 0), LimitExceeded, "the limit is 2147483648");
    a.bind_window(&window, 1.., Access::REMOTE_READ, 0).unwrap();
    take(a.send_completions(), 1)[0].result().unwrap();
}

#[test]
fn a_bind_that_the_provider_refuses_leaves_the_queue_pair_usable() {
    needs!(DmaBufs);
    let rig = Rig::new();
    let memory = imitation::dma_buf(&rig.domain, b"on a GPU", Access::BIND_WINDOW | Access::REMOTE_READ);
    let ((a, _b), window) = (rig.pair(), MemoryWindow::new(&memory, WindowKind::Type1).unwrap());
    fails(a.bind_window(&window, .., Access::REMOTE_READ, 0), Unsupported, "unsupported");
    assert_eq!(payload(run(&a, Request::read(rig.zeros(8), memory.remote()))), b"on a GPU");
}

#[test]
fn ordering_is_relaxed_where_only_a_completion_tells_and_elsewhere_if_asked() {
    needs!(Imitation);
    let rig = Rig::new();
    let relaxed = |builder: BufferPoolBuilder| {
        let before = imitation::thread_count("reg_relaxed");
        let buffer = builder.build().zeroed(8).unwrap();
        let for_pool = imitation::thread_count("reg_relaxed") - before;
        let exposed = Exposed::new(&rig.domain, buffer, Access::REMOTE_WRITE).unwrap();
        assert_eq!(
            exposed.access().contains(Access::RELAXED_ORDERING),
            imitation::thread_count("reg_relaxed") - before == 2
        );
        (for_pool == 1, exposed.access().contains(Access::RELAXED_ORDERING))
    };
    let pool = || BufferPool::builder(&rig.domain);
    let each = [pool(), pool().relaxed_ordering(true), pool().relaxed_ordering(false)].map(relaxed);
    assert_eq!(each, [(true, false), (true, true), (false, false)]);
}

#[test]
fn errors_name_their_device_once() {
    let rig = Rig::new();
    let (a, _b) = rig.pair();
    let nowhere = RemoteRegion::new(0, 4, RemoteKey(1)).unwrap();
    let errors = [
        rig.context.port(0).unwrap_err(),
        rig.port.clone().with_gid_index(200).unwrap_err(),
        rig.builder::<Rc>().send_segments(1000).build().unwrap_err(),
        a.modify(Transition::rtr_to_rts()).unwrap_err(),
        a.post_send(Request::send(&pattern(5000)[..]), 0).unwrap_err().into(),
        run(&a, Request::read(rig.zeros(4), nowhere)).result().unwrap_err(),
        a.post_send(Request::send(b"late"), 0).unwrap_err().into(),
    ];
    for error in errors {
        let name = rig.context.name();
        assert_eq!((error.device(), error.to_string().matches(name).count()), (Some(name), 1), "{error}");
    }
}
