//! Pools, a caller's own memory, exposed memory and windows.

use std::alloc::Layout;
use std::io::Write;
use std::os::fd::AsFd;

use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::*;

use crate::imitation::{Need, has, needs};
use crate::support::*;

#[test]
fn reused_memory_is_zeroed_aligned_and_never_shared() {
    let (rig, mut held) = (Rig::new(), Vec::<(Buffer, u8)>::new());
    seeded(400, |random| {
        let layout =
            Layout::from_size_align(random.usize(..5000) >> random.u8(..12), 1 << random.u8(..14)).unwrap();
        let mut buffer = rig.pool.zeroed_layout(layout).unwrap();
        assert_eq!(buffer[..], vec![0; layout.size()]);
        assert!(buffer.as_ptr().addr().is_multiple_of(layout.align().max(64)));
        let mark = random.u8(1..);
        buffer.fill(mark);
        held.push((buffer, mark));
        if held.len() > 20 {
            let (buffer, mark) = held.swap_remove(random.usize(..20));
            assert_eq!(buffer[..], vec![mark; buffer.len()]);
        }
    });
}

#[test]
fn a_pool_keeps_to_its_limit_and_trims_only_idle_slabs() {
    let pool = BufferPool::builder(&Rig::new().domain).limit(64 << 10).build();
    let all: Vec<_> = std::iter::from_fn(|| pool.zeroed(1024).ok()).collect();
    assert_eq!((all.len(), pool.idle_bytes()), (64, 0));
    fails(pool.zeroed(1), OutOfResources, "its limit is 64 KiB");
    fails(pool.zeroed(usize::MAX), LimitExceeded, "size");
    fails(pool.zeroed_layout(Layout::from_size_align(0, 1 << 60).unwrap()), OutOfResources, "limit");
    drop(all);
    assert_eq!(pool.zeroed(64 << 10).unwrap().len(), 64 << 10);
    let kept = pool.copy_from(b"kept").unwrap();
    pool.trim();
    assert!((1..64 << 10).contains(&pool.registered_bytes()));
    assert_eq!(&kept[..], b"kept");
    drop(kept);
    pool.trim();
    assert_eq!((pool.registered_bytes(), pool.idle_bytes()), (0, 0));
}

#[test]
fn one_buffer_beyond_a_reservation_does_not_double_it() {
    let pool = BufferPool::new(&Rig::new().domain);
    pool.reserve(4096, 64).unwrap();
    let mut held = Vec::from_iter((0..65).map(|_| pool.zeroed(4096).unwrap()));
    assert_eq!(pool.registered_bytes(), (256 + 16) << 10);
    // From there it grows by 16, 32, 64 and 128 KiB.
    held.extend((65..128).map(|_| pool.zeroed(4096).unwrap()));
    assert_eq!((pool.registered_bytes(), pool.stats().registrations), (512 << 10, 6));
}

#[test]
fn a_buffer_outlives_its_pool_and_is_written_up_to_its_capacity() {
    let mut buffer = Rig::new().pool.with_capacity(5).unwrap();
    assert_eq!(buffer.write_all(b"too long").unwrap_err().kind(), std::io::ErrorKind::WriteZero);
    assert_eq!(&buffer[..], b"too l");
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| buffer.select(0..6))).is_err());
}

#[test]
fn a_callers_vector_is_used_in_place_and_comes_back() {
    let rig = Rig::new();
    let ((a, b), bytes) = (rig.pair(), vec![0; 6]);
    let start = bytes.as_ptr();
    b.post_receive(Buffer::from_vec(&rig.domain, bytes).unwrap(), 0).unwrap();
    succeed(&a, Request::send(b"mine"));
    let bytes = received(&b).into_buffer().unwrap().into_vec().unwrap();
    assert_eq!((bytes.as_ptr(), &bytes[..]), (start, &b"mine\0\0"[..]));
    fails(Buffer::from_vec(&rig.domain, Vec::new()), InvalidInput, "0 bytes");
    [8, 1 << 20].into_iter().for_each(|len| fails(rig.zeros(len).into_vec(), InvalidInput, "from a pool"));
}

#[test]
fn on_demand_paging_works_or_is_unsupported_by_name() {
    let rig = Rig::new();
    let pool = BufferPool::builder(&rig.domain).on_demand(true).build();
    // An imitation only advertises it.
    if rig.context.extended_attributes().on_demand_paging && !has(Need::Imitation) {
        return assert_eq!(pool.zeroed(1).unwrap()[..], [0]);
    }
    let words = format!(
        "paging on {}: unsupported by this device or kernel; leave out ON_DEMAND",
        rig.context.name()
    );
    fails(pool.zeroed(1), Unsupported, &words);
    assert_eq!(pool.registered_bytes(), 0);
}

#[test]
fn a_file_that_is_no_dma_buf_is_refused_with_the_cause_and_the_remedy() {
    let rig = Rig::new();
    let file = std::fs::File::open("/dev/zero").unwrap();
    // SAFETY: nothing else uses the file, and no peer gets any access.
    let region =
        unsafe { MemoryRegion::register_dma_buf(&rig.domain, file.as_fd(), 0, 4096, 0, Access::empty()) };
    let is_unsupported = region.as_ref().is_err_and(|error| error.kind() == Unsupported);
    if has(Need::DmaBufs) || !has(Need::Software) && !is_unsupported {
        return fails(region, InvalidInput, "the descriptor is no dma-buf");
    }
    fails(
        region.as_ref().map_err(Error::clone),
        Unsupported,
        &format!("dma-buf on {}: unsupported", rig.context.name()),
    );
    fails(region, Unsupported, "`Region::from_raw`");
}

#[test]
fn a_child_process_does_not_divert_a_posted_receive() {
    protect_from_fork().unwrap();
    assert!(is_fork_protected());
    let rig = Rig::new();
    let (a, b) = rig.pair();
    b.post_receive(rig.zeros(64), 0).unwrap();
    let mut neighbour = rig.zeros(64);
    let mut command = std::process::Command::new("true");
    // SAFETY: the closure does nothing. Having one makes this a real `fork`.
    unsafe { std::os::unix::process::CommandExt::pre_exec(&mut command, || Ok(())) };
    assert!(command.status().unwrap().success());
    neighbour.fill(1);
    succeed(&a, Request::send(b"parent"));
    assert_eq!(payload(received(&b)), b"parent");
}

#[test]
fn exposed_memory_is_copied_at_every_alignment() {
    let rig = Rig::new();
    for (start, total) in (0..8).flat_map(|start| [3, 27].map(|total| (start, total))) {
        let (mut buffer, mut model) = (rig.zeros(40), [0; 40]);
        buffer.select(start..start + total);
        let exposed = Exposed::new(&rig.domain, buffer, Access::REMOTE).unwrap();
        for (at, end) in (0..=total).flat_map(|at| (at..=total).map(move |end| (at, end))) {
            let (bytes, mut out) = (&pattern(end + end)[end + at..], vec![0; end - at]);
            exposed.write_at(bytes, at).unwrap();
            model[start + at..start + end].copy_from_slice(bytes);
            exposed.read_at(&mut out, at).unwrap();
            assert_eq!((&out[..], &contents(&exposed)[..]), (bytes, &model[start..][..total]));
        }
        fails(exposed.write_at(b"x", total), LimitExceeded, "range");
        fails(exposed.read_at(&mut [0; 2], usize::MAX), LimitExceeded, "range");
        let mut buffer = exposed.revoke().unwrap();
        buffer.select(0..40);
        assert_eq!(buffer[..], model);
    }
}

/// Checks that a WRITE of one byte is denied, and reconnects. Where that cannot be done, a new
/// pair takes the blow.
#[track_caller]
fn denied(rig: &Rig, (a, b): &(End, End), remote: RemoteRegion) {
    if !has(Need::Acknowledgements) {
        let (a, _b) = rig.pair();
        a.post_send(Request::write(b"!", remote), 0).unwrap();
        return until(|| a.query().unwrap().state == QueuePairState::Error);
    }
    if !has(Need::Reset) {
        let (a, _b) = rig.pair();
        return assert_eq!(run(&a, Request::write(b"!", remote)).status(), Status::RemoteAccess);
    }
    assert_eq!(run(a, Request::write(b"!", remote)).status(), Status::RemoteAccess);
    until(|| b.query().unwrap().state == QueuePairState::Error);
    rig.connect(a, b);
}

#[test]
fn a_peer_reaches_only_exposed_bytes_with_their_rights() {
    let rig = Rig::new();
    let (pair, mut buffer) = (rig.pair(), rig.zeros(64));
    let (address, local) = (buffer.as_ptr().addr() as u64, RemoteKey(buffer.local_key().get()));
    denied(&rig, &pair, RemoteRegion::new(address, 1, local).unwrap());
    buffer.select(8..16);
    let exposed = Exposed::new(&rig.domain, buffer, Access::REMOTE_WRITE).unwrap();
    // SAFETY: the region is alive.
    assert_eq!(exposed.remote().key().0, unsafe { (*exposed.as_raw().cast::<rdma_sys::ibv_mr>()).rkey });
    for outside in [exposed.remote().address() - 1, exposed.remote().address() + 8] {
        denied(&rig, &pair, RemoteRegion::new(outside, 1, exposed.remote().key()).unwrap());
    }
    let read_only = rig.expose(8, Access::REMOTE_READ);
    denied(&rig, &pair, read_only.remote());
}

#[test]
fn revoking_or_dropping_removes_the_key_before_the_memory_is_reused() {
    let rig = Rig::new();
    let pair = rig.pair();
    for revoke in [true, false] {
        let buffer = rig.zeros(64);
        let place = buffer.as_ptr();
        let exposed = Exposed::new(&rig.domain, buffer, Access::REMOTE).unwrap();
        let remote = exposed.remote();
        succeed(&pair.0, Request::write(&[0], remote));
        if !has(Need::Acknowledgements) {
            succeed(&pair.0, Request::read(Buffer::from_vec(&rig.domain, vec![0]).unwrap(), remote));
        }
        let reused = if revoke { exposed.revoke().unwrap() } else { (drop(exposed), rig.zeros(64)).1 };
        assert_eq!(reused.as_ptr(), place);
        denied(&rig, &pair, remote);
        assert_eq!(reused[..], [0; 64]);
    }
}

/// Binds bytes 8 to 16 through the second end, and checks that the first can write there. Soft-RoCE binds only all of them.
fn bind((a, b): &(End, End), window: &MemoryWindow, exposed: &Exposed) -> RemoteRegion {
    let range = if has(Need::SoftRoce) { 0..exposed.len() } else { 8..16 };
    let remote =
        b.bind_window(window, range.start as u64..range.end as u64, Access::REMOTE_WRITE, 3).unwrap();
    let done = take(b.send_completions(), 1).remove(0);
    assert_eq!((done.tag(), done.status(), done.operation()), (3, Status::Success, Operation::BindWindow));
    let key = remote.key().0.to_be_bytes();
    succeed(a, Request::write(&key, remote));
    assert_eq!(contents(exposed)[range][..4], key);
    remote
}

#[test]
fn a_type_1_windows_key_ends_at_the_next_bind_or_its_drop() {
    needs!(Type1Windows);
    let rig = Rig::new();
    let (pair, exposed) = (rig.pair(), rig.expose(64, Access::BIND_WINDOW));
    fails(MemoryWindow::new(&rig.expose(8, Access::REMOTE), WindowKind::Type1), InvalidInput, "BIND_WINDOW");
    let window = MemoryWindow::new(&exposed, WindowKind::Type1).unwrap();
    fails(pair.1.bind_window(&window, ..65, Access::REMOTE, 0), LimitExceeded, "range");
    fails(Rig::new().pair().0.bind_window(&window, .., Access::REMOTE, 0), InvalidInput, "domain");
    let (first, second) = (bind(&pair, &window, &exposed), bind(&pair, &window, &exposed));
    denied(&rig, &pair, first);
    let (error, exposed) = exposed.revoke().unwrap_err().into_parts();
    fails(Err::<(), _>(error), InvalidState, "windows");
    drop(window);
    denied(&rig, &pair, second);
    exposed.revoke().unwrap();
}

#[test]
fn a_type_2_window_is_invalidated_by_either_end() {
    needs!(Type2Windows);
    let rig = Rig::new();
    let (pair, exposed) = (rig.pair(), rig.expose(64, Access::BIND_WINDOW));
    let ((a, b), window) = (&pair, MemoryWindow::new(&exposed, WindowKind::Type2).unwrap());
    let remote = bind(&pair, &window, &exposed);
    succeed(b, Request::invalidate(remote.key()));
    denied(&rig, &pair, remote);

    let remote = bind(&pair, &window, &exposed);
    b.post_receive(rig.zeros(8), 0).unwrap();
    succeed(a, Request::send(b"done").invalidating(remote.key()));
    let message = received(b);
    assert_eq!((message.invalidated_key(), message.immediate()), (Some(remote.key()), None));
    denied(&rig, &pair, remote);

    bind(&pair, &window, &exposed);
    fails(a.bind_window(&window, .., Access::REMOTE, 0), InvalidInput, "another queue pair");
    drop((exposed, pair, message));
    assert!(window.as_raw().is_null(), "a bound window must end before its queue pair");
    assert_eq!(rig.lent(), 64);
    drop(window);
    assert_eq!(rig.lent(), 0);
}

#[test]
fn a_window_whose_bind_never_ran_is_refused_and_harms_no_queue_pair() {
    needs!(Type1Windows, Type2Windows, Drain, Reset);
    let rig = Rig::new();
    let exposed = rig.expose(64, Access::BIND_WINDOW);
    for (kind, drops) in [(WindowKind::Type1, false), (WindowKind::Type2, false), (WindowKind::Type1, true)] {
        let (mut pair, window) = (rig.pair(), MemoryWindow::new(&exposed, kind).unwrap());
        pair.1.modify(Transition::rts_to_sqd()).unwrap();
        pair.1.bind_window(&window, .., Access::REMOTE, 0).unwrap();
        if drops {
            pair = rig.pair();
        } else {
            rig.connect(&pair.0, &pair.1);
            assert!(!take(pair.1.send_completions(), 1)[0].is_success());
        }
        fails(pair.1.bind_window(&window, .., Access::REMOTE, 0), InvalidState, "make a new one");
        bind(&pair, &MemoryWindow::new(&exposed, kind).unwrap(), &exposed);
    }
}

#[test]
fn a_refused_bind_leaves_the_window_free() {
    needs!(Type2Windows);
    let rig = Rig::new();
    let (exposed, unready) = (rig.expose(64, Access::BIND_WINDOW), end(rig.builder::<transport::Rc>()));
    let window = MemoryWindow::new(&exposed, WindowKind::Type2).unwrap();
    fails(unready.bind_window(&window, .., Access::REMOTE, 0), InvalidState, "RTS");
    bind(&rig.pair(), &window, &exposed);
}
