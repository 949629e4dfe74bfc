//! Errors during set-up say what to do.

use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

use crate::support::*;

#[test]
fn a_wrong_device_port_or_gid_lists_the_right_ones() {
    let Rig { context, port, .. } = Rig::new();
    assert_eq!(Context::open_named(&context.name().to_uppercase()).unwrap().name(), context.name());
    assert_eq!(diagnose(), None);
    fails(Context::open_named("nope"), NoDevice, context.name());
    fails(context.port(9), InvalidInput, "its ports are 1 to");
    let best = port.gid().unwrap();
    assert!(best.kind == GidKind::RoceV2 && best.gid.to_ip().is_ipv4());
    fails(port.clone().with_gid_index(200), InvalidInput, "GID 200 is empty; usable: 0 (fe80::");
    fails(port.with_gid(Gid([9; 16])), InvalidInput, &format!("{} ({})", best.index, best.gid.to_ip()));
}

#[test]
fn sizes_above_the_devices_limits_name_the_limit() {
    let rig = Rig::new();
    let (device, builder) = (rig.context.attributes(), || rig.builder::<Rc>());
    let limit = |limit: usize| format!("the limit is {limit}");
    for size in [1 << 30, (1 << 32) + 1, usize::MAX] {
        fails(builder().send_depth(size).build(), LimitExceeded, &limit(device.max_queue_depth));
        fails(builder().receive_depth(size).build(), LimitExceeded, &limit(device.max_queue_depth));
        fails(builder().send_segments(size).build(), LimitExceeded, &limit(32));
        fails(builder().inline_len(size).build(), LimitExceeded, "inline");
        let queue = || CompletionQueue::builder(&rig.context);
        fails(queue().capacity(size).build(), LimitExceeded, &limit(device.max_completions));
        fails(queue().vector(size).build(), LimitExceeded, &limit(device.completion_vectors - 1));
        fails(rig.queue().resize(size), LimitExceeded, &limit(device.max_completions));
        let shared = SharedReceiveQueue::<Rc>::new(&rig.domain, &rig.queue(), size, 1);
        fails(shared, LimitExceeded, &limit(device.max_shared_receive_depth));
    }
    let queue = rig.queue();
    fails(
        QueuePair::<Rc>::builder(&rig.domain, &queue).inline_len(9999).build(),
        LimitExceeded,
        "9999 inline",
    );
    assert_eq!(queue.reserved(), 0);
}

#[test]
fn objects_of_different_contexts_do_not_mix() {
    let (rig, other) = (Rig::new(), Rig::new());
    fails(QueuePair::<Rc>::builder(&rig.domain, &other.queue()).build(), InvalidInput, "context");
    fails(SharedReceiveQueue::<Rc>::new(&rig.domain, &other.queue(), 1, 1), InvalidInput, "context");
    let shared = SharedReceiveQueue::<Rc>::new(&other.domain, &other.queue(), 1, 1).unwrap();
    fails(rig.builder().shared_receive_queue(&shared).build(), InvalidInput, "context");
    let channel = CompletionChannel::new(&other.context).unwrap();
    fails(CompletionQueue::builder(&rig.context).channel(&channel).build(), InvalidInput, "context");
}

#[test]
fn a_peer_without_a_usable_gid_is_explained() {
    let rig = Rig::new();
    let end = end(rig.builder::<Rc>());
    fails(end.endpoint(), InvalidState, "move it to INIT");
    end.modify(Transition::reset_to_init(&rig.port, Access::empty())).unwrap();
    for (gid, words) in [("::", "`-g`"), ("2001:db8::1", "usable: 0")] {
        let peer = Endpoint::new(Path::new(Lid(0), gid.parse().unwrap()), end.number());
        fails(end.modify(Transition::init_to_rtr(&peer)), InvalidInput, words);
    }
}
