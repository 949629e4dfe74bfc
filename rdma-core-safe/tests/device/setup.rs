//! Errors during set-up say what to do.

use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

use crate::imitation::{Need, has, needs, places_for_each_send};
use crate::support::*;

#[test]
fn a_wrong_device_port_or_gid_lists_the_right_ones() {
    let Rig { context, port, .. } = Rig::new();
    assert_eq!(Context::open_named(&context.name().to_uppercase()).unwrap().name(), context.name());
    assert_eq!(diagnose(), None);
    fails(Context::open_named("nope"), NoDevice, context.name());
    fails(context.port(context.attributes().ports.wrapping_add(1)), InvalidInput, "its ports are 1 to");
    let first = port.gids()[0].gid.to_ip();
    fails(port.with_gid_index(200), InvalidInput, &format!("GID 200 is empty; usable: 0 ({first}"));
}

#[test]
fn the_best_gid_is_ipv4_over_roce_v2_and_is_listed_after_a_wrong_one() {
    needs!(Roce);
    let port = Rig::new().port;
    let best = port.gid().unwrap();
    assert!(best.kind == GidKind::RoceV2 && best.gid.to_ip().is_ipv4());
    fails(port.with_gid(Gid([9; 16])), InvalidInput, &format!("{} ({})", best.index, best.gid.to_ip()));
}

#[test]
fn sizes_above_the_devices_limits_name_the_limit() {
    let rig = Rig::new();
    let (device, builder) = (rig.context.attributes(), || rig.builder::<Rc>());
    let limit = |limit: usize| format!("the limit is {limit}");
    for size in [1 << 30, (1 << 32) + 1, usize::MAX] {
        let deepest = device.max_queue_depth / places_for_each_send();
        fails(builder().send_depth(size).build(), LimitExceeded, &limit(deepest));
        fails(builder().receive_depth(size).build(), LimitExceeded, &limit(device.max_queue_depth));
        fails(builder().send_segments(size).build(), LimitExceeded, &limit(device.max_segments.min(32)));
        fails(builder().inline_len(size).build(), LimitExceeded, "inline");
        let queue = || CompletionQueue::builder(&rig.context);
        fails(queue().capacity(size).build(), LimitExceeded, &limit(device.max_completions));
        fails(queue().vector(size).build(), LimitExceeded, &limit(device.completion_vectors - 1));
        fails(rig.queue().resize(size), LimitExceeded, &limit(device.max_completions));
        if has(Need::SharedReceives) {
            let shared = SharedReceiveQueue::<Rc>::new(&rig.domain, &rig.queue(), size, 1);
            fails(shared, LimitExceeded, &limit(device.max_shared_receive_depth));
        }
    }
}

#[test]
fn an_inline_length_that_the_device_refuses_is_named() {
    needs!(InlineRefusal);
    let rig = Rig::new();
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
    if has(Need::SharedReceives) {
        fails(SharedReceiveQueue::<Rc>::new(&rig.domain, &other.queue(), 1, 1), InvalidInput, "context");
        fails(rig.builder().shared_receive_queue(&other.shared(1)).build(), InvalidInput, "context");
    }
    let channel = CompletionChannel::new(&other.context).unwrap();
    fails(CompletionQueue::builder(&rig.context).channel(&channel).build(), InvalidInput, "context");
}

#[test]
fn a_peer_without_a_usable_gid_is_explained() {
    needs!(Roce);
    let rig = Rig::new();
    let end = end(rig.builder::<Rc>());
    fails(end.endpoint(), InvalidState, "move it to INIT");
    end.modify(Transition::reset_to_init(&rig.port, Access::empty())).unwrap();
    for (gid, words) in [("::", "`-g`"), ("2001:db8::1", "usable: 0")] {
        let peer = Endpoint::new(Path::new(Lid(0), gid.parse().unwrap()), end.number());
        fails(end.modify(Transition::init_to_rtr(&peer)), InvalidInput, words);
    }
}

#[test]
fn one_libibverbs_is_in_use_and_is_of_the_version_that_was_asked_for() {
    needs!(Kernel);
    Context::open().unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let mut versions: Vec<_> =
        maps.lines().filter_map(|line| Some(line.split_once("/libibverbs.so.1.")?.1)).collect();
    versions.dedup();
    assert_eq!(versions.len(), 1, "{versions:?}");
    if let Some(asked) = std::env::var("WITH_RDMA_RDMA_CORE").ok().filter(|version| !version.is_empty()) {
        assert_eq!(versions[0].split('.').nth(1), Some(&asked[..]));
    }
}
