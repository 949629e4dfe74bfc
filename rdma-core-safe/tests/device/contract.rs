//! A peer reaches only what it was given, for only as long as it was given, and no call moves less than it was asked to.

use std::io::Write;

use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rdma_core_safe::ErrorKind::{InvalidInput, Unsupported};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

use crate::imitation::{self, Need, has, needs, needs_no};
use crate::support::*;

/// Whether a new peer of the rig's domain can WRITE or READ there.
fn opens(rig: &Rig, remote: RemoteRegion) -> bool {
    let requests = [Request::write(b"late", remote), Request::read(rig.zeros(4), remote)];
    requests.into_iter().any(|request| {
        let (peer, _ours) = rig.pair();
        run(&peer, request).is_success()
    })
}

#[test]
fn a_revoked_descriptor_stays_dead_though_its_key_and_its_memory_are_reused() {
    needs!(KeyReuse);
    let rig = Rig::new();
    // `renew` ends a descriptor, and gives it with what keeps the next one open.
    fn check<T>(rig: &Rig, renew: impl Fn() -> (RemoteRegion, T), remote: fn(&T) -> RemoteRegion) {
        // mlx5 has one cache of keys for all programs, so another may take the key in between.
        let is_reused = (0..20).any(|_| {
            let (ended, next) = renew();
            assert!(!opens(rig, ended) && opens(rig, remote(&next)));
            remote(&next).key() == ended.key()
        });
        assert!(is_reused);
    }

    let expose_again = || {
        let first = rig.expose(4, Access::REMOTE);
        (first.remote(), Exposed::new(&rig.domain, first.revoke().unwrap(), Access::REMOTE).unwrap())
    };
    check(&rig, expose_again, Exposed::remote);

    let register_again = || {
        let first = Region::from_vec(&rig.domain, vec![0; 4], Access::REMOTE).unwrap();
        (first.remote(), Region::from_vec(&rig.domain, first.into_owner().unwrap(), Access::REMOTE).unwrap())
    };
    check(&rig, register_again, Region::remote);

    let memory = Region::anonymous(&rig.domain, 4, Access::empty()).unwrap();
    let again = || memory.register_with(&rig.domain, Access::REMOTE).unwrap();
    let another = || {
        let ended = again().remote();
        (ended, again())
    };
    check(&rig, another, Region::remote);

    let mut bytes = [0; 4];
    let start = bytes.as_mut_ptr();
    // SAFETY: the bytes outlive each registration, and no reference to them is made.
    let unchecked = || unsafe { MemoryRegion::register(&rig.domain, start, 4, Access::REMOTE) }.unwrap();
    let another = || {
        let ended = unchecked().remote();
        (ended, unchecked())
    };
    check(&rig, another, MemoryRegion::remote);
}

#[test]
fn the_unchecked_path_posts_real_pointers_into_memory_that_peers_reach() {
    let (rig, mut bytes) = (Rig::new(), *b"ping....");
    let ((a, _b), start) = (rig.pair(), bytes.as_mut_ptr());
    // SAFETY: the bytes outlive the registration, and are not used until both requests have finished and it is gone.
    unsafe {
        let memory = MemoryRegion::register(&rig.domain, start, 8, Access::REMOTE).unwrap();
        let segments = [raw::Segment::new(start, 4, memory.local_key())];
        let write = raw::SendRequest::write(1, &segments, memory.remote().slice(4..).unwrap());
        a.post_send_raw(&mut [write]).unwrap();
        take(a.send_completions(), 1)[0].result().unwrap();
        succeed(&a, Request::read(rig.zeros(1), memory.remote()));
    }
    assert_eq!(&bytes, b"pingping");
}

#[test]
fn a_region_that_peers_reach_can_be_received_into() {
    let rig = Rig::new();
    let ((a, b), region) = (rig.pair(), Region::from_vec(&rig.domain, vec![0; 4], Access::REMOTE).unwrap());
    b.post_receive_into(&region, 0).unwrap();
    succeed(&a, Request::send(b"tiny"));
    received(&b);
    assert_eq!(region.into_owner::<Vec<u8>>().unwrap(), b"tiny");
}

#[test]
fn no_two_binds_of_windows_give_the_same_descriptor() {
    needs!(Type2Windows);
    let rig = Rig::new();
    let ((a, b), memory) = (rig.pair(), rig.expose(8, Access::BIND_WINDOW));
    let mut seen = std::collections::HashSet::new();
    for kind in imitation::window_kinds() {
        // A key has 8 bits that change with each bind, and the next window may get the other 24.
        for binds in [300, 1, 1] {
            let window = MemoryWindow::new(&memory, kind).unwrap();
            for _ in 0..binds {
                let remote = b.bind_window(&window, .., Access::REMOTE_WRITE, 0).unwrap();
                take(b.send_completions(), 1)[0].result().unwrap();
                succeed(&a, Request::write(b"current", remote));
                assert!(seen.insert(remote), "{remote:?} opens the memory again");
                if kind == WindowKind::Type2 {
                    succeed(&b, Request::invalidate(remote.key()));
                }
            }
        }
    }
    assert_eq!(&memory.revoke().unwrap()[..], b"current\0");
}

#[test]
fn a_window_on_a_part_of_its_memory_holds_its_bounds_or_is_refused() {
    needs!(Type2Windows);
    // An imitation hides from the library that Soft-RoCE is beneath it.
    needs_no!(Imitation);
    let rig = Rig::new();
    let ((a, b), memory) = (rig.pair(), rig.expose(16, Access::BIND_WINDOW));
    let window = MemoryWindow::new(&memory, WindowKind::Type2).unwrap();
    let bound = b.bind_window(&window, ..8, Access::REMOTE_READ, 0);
    if has(Need::SoftRoce) {
        return fails(bound, Unsupported, "register_at_fresh_address");
    }
    take(b.send_completions(), 1)[0].result().unwrap();
    let wider = bound.and_then(|bound| RemoteRegion::new(bound.address(), 16, bound.key())).unwrap();
    assert_eq!(run(&a, Request::read(rig.zeros(16), wider)).status(), Status::RemoteAccess);
}

#[test]
fn a_right_that_a_queue_pair_withholds_is_never_granted_behind_its_back() {
    needs_no!(AccessFence);
    let rig = Rig::new();
    let read_only = || {
        let end = end(rig.builder::<Rc>());
        end.modify(Transition::reset_to_init(&rig.port, Access::REMOTE_READ)).map(|()| end)
    };
    let writable = || Exposed::new(&rig.domain, rig.zeros(8), Access::REMOTE_WRITE);

    let first = read_only().unwrap();
    rig.expose(8, Access::REMOTE_READ);
    fails(writable(), Unsupported, "REMOTE_WRITE");
    drop(first);
    let first = writable().unwrap();
    fails(read_only(), Unsupported, "REMOTE_WRITE");
    drop(first);
    read_only().unwrap();
}

#[test]
fn a_buffer_never_shows_what_its_memory_held_before() {
    let rig = Rig::new();
    let (a, b) = rig.pair();
    let used = || {
        let earlier = Vec::from_iter((0..8).map(|_| rig.bytes(&[0xee; 4096])));
        drop(earlier);
        rig.pool.with_capacity(4096).unwrap()
    };
    let assert_holds = |mut buffer: Buffer, start: &[u8]| {
        buffer.select(..);
        assert!(buffer.starts_with(start) && buffer[start.len()..].iter().all(|&byte| byte == 0));
    };

    let mut buffer = used();
    buffer.select(..32);
    buffer[..4].copy_from_slice(b"mine");
    assert_eq!(buffer[4..], [0; 28]);
    assert_holds(buffer, b"mine");

    let mut buffer = used();
    buffer.write_all(b"written").unwrap();
    buffer.clear();
    assert_holds(buffer, b"written");

    b.post_receive(used(), 0).unwrap();
    succeed(&a, Request::send(b"received"));
    assert_holds(received(&b).into_buffer().unwrap(), b"received");

    let mut buffer = used();
    assert_holds(buffer.split_off(100), b"");
    assert_holds(buffer, b"");

    let mut buffer = used();
    let mut rest = buffer.split_off(2);
    rest.write_all(b"joined").unwrap();
    buffer.unsplit(rest).unwrap();
    assert_holds(buffer, b"\0\0joined");
}

#[test]
fn a_source_of_bytes_is_not_shown_what_its_buffer_held_before() {
    struct Prying(&'static [u8]);
    impl bytes::Buf for Prying {
        fn remaining(&self) -> usize {
            self.0.len()
        }

        fn chunk(&self) -> &[u8] {
            self.0
        }

        fn advance(&mut self, count: usize) {
            self.0 = &self.0[count..];
        }

        fn copy_to_slice(&mut self, out: &mut [u8]) {
            assert_ne!(out, b"secret");
        }
    }
    let rig = Rig::new();
    drop(rig.bytes(b"secret"));
    assert_eq!(&rig.pool.copy_from_buf(Prying(b"public")).unwrap()[..], b"public");
}

#[test]
fn a_chain_is_taken_whole_or_refused() {
    let rig = Rig::new();
    let chain = || rig.bytes(b"abcd").chain(rig.bytes(b"efgh"));
    assert_eq!(bytes::Bytes::from(chain()), &b"abcdefgh"[..]);
    assert_eq!(bytes::Bytes::from(chain().freeze()), &b"abcdefgh"[..]);
    let (error, back) = Exposed::new(&rig.domain, chain(), Access::REMOTE_READ).unwrap_err().into_parts();
    assert_eq!((error.kind(), back.segments().count()), (InvalidInput, 2));
    let vector = Buffer::from_vec(&rig.domain, b"abcd".to_vec()).unwrap();
    fails(vector.chain(rig.bytes(b"efgh")).into_vec(), InvalidInput, "chain");
}

#[test]
fn a_read_into_a_buffer_with_nothing_selected_is_refused() {
    let rig = Rig::new();
    let ((a, _b), source) = (rig.pair(), rig.expose(8, Access::REMOTE_READ));
    let read = Request::read(rig.pool.with_capacity(8).unwrap(), source.remote());
    fails(a.post_send(read, 0), InvalidInput, "nothing selected");
}

#[test]
fn queues_that_threads_could_share_are_refused_where_mlx5_has_dropped_its_locks() {
    // Finding out what a device has takes a queue that threads could share.
    if std::env::var_os("MLX5_SINGLE_THREADED").is_none() {
        needs!(Imitation);
    }
    if !rerun_behind(|| "MLX5_SINGLE_THREADED=1".into()) {
        return;
    }
    let context = Context::open().unwrap();
    if context.attributes().vendor_id != 0x02c9 {
        return drop(CompletionQueue::new(&context).unwrap());
    }
    fails(CompletionQueue::new(&context), Unsupported, "MLX5_SINGLE_THREADED");
    // Two queues of one context can share a doorbell, unless they have thread domains.
    let first = OwnedCompletionQueue::new(&context).unwrap();
    fails(OwnedCompletionQueue::new(&context), Unsupported, "MLX5_SINGLE_THREADED");
    let domain = ProtectionDomain::new(&context).unwrap();
    CompletionQueue::builder(&context).thread_domain(&domain).build_owned().unwrap();
    drop(first);
    OwnedCompletionQueue::new(&context).unwrap();
}

/// The reference of `Region::from_memfd` says so.
#[test]
fn a_hole_in_a_sealed_memfd_parts_the_cpus_pages_from_the_devices() {
    needs!(Kernel);
    let rig = Rig::new();
    let (a, _b) = rig.pair();
    let memfd = memfd_create("holes", MFdFlags::MFD_ALLOW_SEALING).unwrap();
    nix::unistd::ftruncate(&memfd, 4096).unwrap();
    fcntl(&memfd, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK)).unwrap();
    let region = Region::from_memfd(&rig.domain, &memfd, Access::REMOTE_READ).unwrap();
    region.write_at(b"kept", 0).unwrap();
    let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    fallocate(&memfd, hole, 0, 4096).unwrap();

    let mut by_cpu = [1; 4];
    region.read_at(&mut by_cpu, 0).unwrap();
    let by_device = succeed(&a, Request::read(rig.zeros(4), region.remote())).unwrap();
    assert_eq!((&by_cpu, &by_device[..]), (&[0; 4], &b"kept"[..]));
}
