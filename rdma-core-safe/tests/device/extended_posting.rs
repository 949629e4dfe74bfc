//! Atomic writes and flushes.

use nix::libc::ENOMEM;
use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::transport::{Rc, Ud};
use rdma_core_safe::*;

use crate::imitation;
use crate::support::stub::Stub;
use crate::support::*;

/// Whether the device has these verbs. Soft-RoCE must from Linux 6.2, so that a fault cannot pass for a lack.
fn has_verbs(rig: &Rig) -> bool {
    let device = rig.context.extended_attributes();
    if rig.context.attributes().is_soft_roce() {
        let expected = test_support::linux_series() >= (6, 2);
        assert_eq!([device.atomic_writes, device.global_flushes, device.persistent_flushes], [expected; 3]);
    }
    assert!(imitation::name().is_none() || !device.atomic_writes);
    device.atomic_writes && device.global_flushes
}

fn rdma_core_version() -> u32 {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.split_once("/libibverbs.so.1.").unwrap().1.split('.').nth(1).unwrap().parse().unwrap()
}

/// A pair with atomic writes, unless the device lacks them, which must then be said.
fn writers(rig: &Rig) -> Option<(End, End)> {
    if !has_verbs(rig) {
        fails(rig.builder::<Rc>().atomic_writes(true).build(), Unsupported, "with atomic writes on");
        return None;
    }
    Some(rig.pair_with(|builder| builder.atomic_writes(true).send_segments(2)))
}

#[test]
fn an_atomic_write_stores_a_word_and_needs_the_right_to_write() {
    let rig = Rig::new();
    let Some((a, _b)) = writers(&rig) else { return };
    let (open, closed) = (rig.expose(24, Access::REMOTE_WRITE), rig.expose(8, Access::REMOTE_READ));
    let done = run(&a, Request::atomic_write(open.remote().slice(8..).unwrap(), 0x0102_0304_0506_0708));
    assert_eq!((done.status(), done.operation()), (Status::Success, Operation::AtomicWrite));
    assert_eq!(contents(&open), [[0; 8], 0x0102_0304_0506_0708_u64.to_ne_bytes(), [0; 8]].concat());

    fails(
        run(&a, Request::atomic_write(closed.remote(), 1)).result(),
        PermissionDenied,
        "atomic write on QP",
    );
    assert_eq!(contents(&closed), [0; 8]);
}

#[test]
fn a_request_that_the_queue_pair_cannot_take_is_refused_and_harms_nothing() {
    let rig = Rig::new();
    let (memory, (plain, _peer)) = (rig.expose(16, Access::REMOTE_WRITE), rig.pair());
    let remote = memory.remote();
    fails(plain.post_send(Request::atomic_write(remote, 1), 0), Unsupported, "`atomic_writes`");
    fails(plain.post_send(Request::flush(remote, FlushPlacement::Global), 0), Unsupported, "`flushes`");
    succeed(&plain, Request::write(b"fine", remote));
    if imitation::has(imitation::Need::Ud) {
        fails(rig.builder::<Ud>().atomic_writes(true).build(), InvalidInput, "only an RC");
    }

    let Some((a, _b)) = writers(&rig) else { return };
    for range in [4..12, 8..15] {
        fails(
            a.post_send(Request::atomic_write(remote.slice(range).unwrap(), 1), 0),
            InvalidInput,
            "aligned to 8",
        );
    }
    fails(
        a.post_send(Request::atomic_write(remote, 1).immediate(1), 0),
        InvalidInput,
        "only a SEND or WRITE",
    );
    fails(a.post_send(Request::flush_all(remote.key(), FlushPlacement::Global), 0), Unsupported, "`flushes`");
    succeed(&a, Request::atomic_write(remote, 0));
    assert_eq!(contents(&memory), [0; 16]);
}

/// The chained and the inline payloads are those that the extended calls would get wrong.
#[test]
fn a_batch_mixes_atomic_writes_with_classic_requests_in_order() {
    let rig = Rig::new();
    let Some((a, b)) = writers(&rig) else { return };
    let memory = rig.expose(64, Access::REMOTE);
    let remote = memory.remote();
    seeded(20, |random| {
        let (mut model, mut reads, mut requests) = (contents(&memory), Vec::new(), Vec::new());
        for tag in 0..random.u64(1..=60) {
            let (value, at) = (random.u64(..), 8 * random.usize(..3));
            let (target, fill) = (remote.slice(at as u64..).unwrap(), [value as u8; 40]);
            let request = match random.u8(..4) {
                0 => {
                    model[at..][..40].copy_from_slice(&fill);
                    Request::write(rig.bytes(&fill[..10]).chain(rig.bytes(&fill[10..])), target)
                }
                1 => {
                    model[at..][..6].copy_from_slice(b"inline");
                    Request::write(b"inline", target)
                }
                2 => {
                    reads.push((tag, model[at..][..8].to_vec()));
                    Request::read(rig.zeros(8), target)
                }
                _ => {
                    model[at..][..8].copy_from_slice(&value.to_ne_bytes());
                    Request::atomic_write(target, value)
                }
            };
            // A later WRITE may pass a READ unless it is fenced.
            requests
                .push((if random.bool() { request.fenced().unsignalled() } else { request.fenced() }, tag));
        }
        let count = requests.len();
        assert_eq!(a.post_send_batch(&mut requests.into_iter()).unwrap(), count);
        let done = take(a.send_completions(), count);
        assert_eq!(outcomes(&done), Vec::from_iter((0..count as u64).map(|tag| (tag, Status::Success))));
        let seen = done.into_iter().filter(|done| done.operation() == Operation::Read);
        assert_eq!(
            (Vec::from_iter(seen.map(|done| (done.tag(), payload(done)))), contents(&memory)),
            (reads, model)
        );
    });
    rig.connect(&a, &b);
    succeed(&a, Request::atomic_write(remote, u64::MAX));
    assert_eq!(contents(&memory)[..8], [0xff; 8]);
}

#[test]
fn a_refusal_in_a_mixed_batch_cancels_only_what_follows() {
    let rig = Rig::new();
    let stub = Stub::new(&rig.context);
    let Some((a, _b)) = writers(&rig) else { return };
    let memory = rig.expose(32, Access::REMOTE_WRITE);
    let word = |index: u64| memory.remote().slice(8 * index..).unwrap();
    stub.on_post_send(|post| post.refuse_from(1, ENOMEM));
    let batch =
        [Request::atomic_write(word(0), !0), Request::write(b"x", word(1)), Request::write(b"y", word(2))];
    let refused =
        a.post_send_batch(&mut batch.into_iter().chain([Request::atomic_write(word(3), !0)]).zip(0..));
    assert_eq!(refused.unwrap_err().error().posted(), Some(2));
    let mut done = outcomes(&take(a.send_completions(), 4));
    done.sort_by_key(|&(tag, _)| tag);
    assert_eq!(
        done,
        [(0, Status::Success), (1, Status::Success), (2, Status::Cancelled), (3, Status::Cancelled)]
    );
    assert_eq!(contents(&memory), [&[0xff; 8][..], b"x", &[0; 23]].concat());
}

#[test]
fn a_flush_needs_its_right_on_the_memory_and_on_the_queue_pair() {
    let rig = Rig::new();
    let (builder, rights) =
        (|| rig.builder::<Rc>().flushes(true), Access::REMOTE_WRITE | Access::FLUSH_GLOBAL);
    if !has_verbs(&rig) {
        fails(builder().build(), Unsupported, "with flushes on");
        fails(Exposed::new(&rig.domain, rig.zeros(8), rights), Unsupported, "allow flushes on");
        return fails(
            end(rig.builder::<Rc>()).modify(Transition::reset_to_init(&rig.port, rights)),
            Unsupported,
            "flushes",
        );
    }
    let (memory, unflushable) = (rig.expose(4096, rights), rig.expose(8, Access::REMOTE_WRITE));
    let persistent = Exposed::new(&rig.domain, rig.zeros(8), Access::FLUSH_PERSISTENT);
    fails(persistent, InvalidInput, "persistent memory");
    if rdma_core_version() < 45 {
        return fails(builder().build(), Unsupported, "rdma-core 45 or newer");
    }
    let (a, b, remote) = (end(builder().atomic_writes(true)), end(rig.builder()), memory.remote());
    let connect = |access| {
        rig.connect(&a, &b);
        b.modify(Transition::rts_to_rts().access(access)).unwrap();
        assert_eq!(b.query().unwrap().access, access);
    };
    connect(rights);
    let commit = [
        Request::write(b"a record", remote.slice(8..).unwrap()).unsignalled(),
        Request::flush(remote.slice(8..16).unwrap(), FlushPlacement::Global).unsignalled(),
        Request::atomic_write(remote, u64::MAX),
        Request::flush_all(remote.key(), FlushPlacement::Global),
    ];
    a.post_send_batch(&mut commit.into_iter().zip(0..)).unwrap();
    let done = take(a.send_completions(), 4);
    assert!(done.iter().all(Completion::is_success) && done[3].operation() == Operation::Flush, "{done:?}");
    assert_eq!(contents(&memory)[..16], *b"\xff\xff\xff\xff\xff\xff\xff\xffa record");
    let huge = RemoteRegion::new(0, 1 << 32, remote.key()).unwrap();
    fails(a.post_send(Request::flush(huge, FlushPlacement::Global), 0), LimitExceeded, "length to flush");

    let beyond = RemoteRegion::new(remote.address(), 4097, remote.key()).unwrap();
    for (access, remote, placement, status) in [
        (rights, unflushable.remote(), FlushPlacement::Global, Status::RemoteAccess),
        (rights, beyond, FlushPlacement::Global, Status::RemoteAccess),
        (rights, remote, FlushPlacement::Persistent, Status::RemoteInvalidRequest),
        (Access::REMOTE_WRITE, remote, FlushPlacement::Global, Status::RemoteInvalidRequest),
    ] {
        connect(access);
        assert_eq!(run(&a, Request::flush(remote, placement)).status(), status);
    }
}

#[test]
fn the_rights_to_flush_are_given_only_by_name() {
    assert!(
        !(Access::REMOTE | Access::default()).intersects(Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT)
    );
}

#[test]
fn the_rights_to_flush_are_flags_like_the_others() {
    let flushes = Access::FLUSH_GLOBAL | Access::FLUSH_PERSISTENT;
    assert!(Access::all().contains(flushes));
    assert_eq!(Access::from_bits(0x300), Some(flushes));
    assert_eq!(format!("{flushes:?}"), "Access(FLUSH_GLOBAL | FLUSH_PERSISTENT)");
}
