//! The program's own memory, and buffers in parts.

use rdma_core_safe::internal::*;
use std::fs::File;
use std::io::Write;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::*;

use crate::imitation::needs;
use crate::support::stub::Stub;
use crate::support::*;

fn vector(rig: &Rig, bytes: &[u8], access: Access) -> Region {
    Region::from_vec(&rig.domain, bytes.to_vec(), access).unwrap()
}

fn bytes_of(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(&mut bytes, 0).unwrap();
    bytes
}

#[track_caller]
fn busy(region: Region) -> Region {
    let (error, region) = region.into_owner::<Vec<u8>>().unwrap_err().into_parts();
    assert_eq!(error.kind(), InvalidState);
    region
}

fn memfd(bytes: &[u8], seals: SealFlag) -> File {
    let mut file = File::from(memfd_create("region", MFdFlags::MFD_ALLOW_SEALING).unwrap());
    file.write_all(bytes).unwrap();
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals)).unwrap();
    file
}

#[test]
fn every_kind_of_region_is_a_source_a_destination_and_a_target() {
    let (rig, bytes) = (Rig::new(), pattern(5000));
    let (a, b) = rig.pair();
    let (access, file) =
        (Access::REMOTE | Access::RELAXED_ORDERING, memfd(&[0; 5000], SealFlag::F_SEAL_SHRINK));
    for region in [
        vector(&rig, &[0; 5000], access),
        Region::from_boxed_slice(&rig.domain, [0; 5000].into(), access).unwrap(),
        Region::anonymous(&rig.domain, 5000, access).unwrap(),
        Region::from_memfd(&rig.domain, &file, access).unwrap(),
    ] {
        region.write_at(&bytes[..1000], 0).unwrap();
        succeed(&a, Request::write(rig.bytes(&bytes[1000..2000]), region.remote().slice(1000..).unwrap()));
        let other = vector(&rig, &bytes, access);
        succeed(
            &a,
            Request::read_into(region.span(2000..4000).unwrap(), other.remote().slice(2000..).unwrap()),
        );
        b.post_receive_into(region.span(4000..).unwrap(), 0).unwrap();
        succeed(&a, Request::send(other.span(4000..).unwrap()));
        assert_eq!(received(&b).received_len(), Some(1000));
        assert!(bytes_of(&region) == bytes);

        b.post_receive(rig.zeros(8192), 0).unwrap();
        succeed(&a, Request::send(&region));
        assert!(payload(received(&b)) == bytes);
        fails(region.span(..5001), LimitExceeded, "5001, but the limit is 5000");
        fails(region.read_at(&mut [0; 2], 4999), LimitExceeded, "limit is 5000");
        fails(region.write_at(b"", usize::MAX), LimitExceeded, "limit is 5000");
    }
    let mut shared = vec![0; 5000];
    file.read_exact_at(&mut shared, 0).unwrap();
    assert!(shared == bytes);
}

#[test]
fn a_peer_gets_no_right_that_was_not_asked_for() {
    needs!(Acknowledgements);
    let rig = Rig::new();
    let ((a, _b), region) = (rig.pair(), vector(&rig, b"mine", Access::empty()));
    assert_eq!(region.access(), Access::LOCAL_WRITE);
    fails(run(&a, Request::write(b"lost", region.remote())).result(), PermissionDenied, "");
    assert_eq!(region.into_owner::<Vec<u8>>().unwrap(), b"mine");
}

#[test]
fn memory_that_cannot_be_pinned_is_refused_with_the_cause_and_the_remedy() {
    needs!(Kernel);
    let rig = Rig::new();
    let len = NonZeroUsize::new(1 << 16).unwrap();
    // SAFETY: each is a new mapping that is never unmapped or touched, or the lowest page, which nothing maps.
    unsafe {
        let register =
            |start: *mut u8| Region::from_raw(&rig.domain, start, len.get(), (), Access::LOCAL_WRITE);
        // A CUDA pointer looks like this.
        let reserved = mmap_anonymous(None, len, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE).unwrap();
        for words in ["nvidia-peermem", "`Region::from_dma_buf`", "PROT_READ"] {
            fails(register(reserved.as_ptr().cast()), InvalidInput, words);
        }
        let read_only = mmap_anonymous(None, len, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE).unwrap();
        fails(register(read_only.as_ptr().cast()), InvalidInput, "map it with PROT_WRITE");
        let (short, both) =
            (memfd(b"short", SealFlag::empty()), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
        let beyond = mmap(None, len.saturating_add(1 << 16), both, MapFlags::MAP_SHARED, &short, 0).unwrap();
        fails(register(beyond.as_ptr().byte_add(1 << 16).cast()), InvalidInput, "beyond its end");
        fails(
            register(std::ptr::without_provenance_mut(4096)),
            InvalidInput,
            "nothing is mapped at 0x1000; check",
        );
    }
}

#[test]
fn files_must_be_sealed_or_vouched_for_and_stay_read_only() {
    let rig = Rig::new();
    let unsealed = memfd(b"file", SealFlag::empty());
    fails(Region::from_memfd(&rig.domain, &unsealed, Access::empty()), InvalidInput, "F_SEAL_SHRINK");
    let sealed = memfd(b"file", SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_FUTURE_WRITE);
    fails(Region::from_memfd(&rig.domain, &sealed, Access::REMOTE_WRITE), InvalidInput, "read-only");
    // SAFETY: the file is ours, and is left alone.
    let vouched = unsafe { Region::from_file(&rig.domain, &unsealed, Access::REMOTE_READ) };
    // A distribution's older kernel may have the newer rule.
    if test_support::linux_series() < (6, 2) && vouched.is_err() {
        fails(Region::from_memfd(&rig.domain, &sealed, Access::REMOTE_READ), InvalidInput, "before 6.2");
        return fails(vouched, InvalidInput, "before 6.2");
    }
    let (a, _b) = rig.pair();
    for region in [Region::from_memfd(&rig.domain, &sealed, Access::REMOTE_READ).unwrap(), vouched.unwrap()] {
        assert_eq!(&succeed(&a, Request::read(rig.zeros(4), region.remote())).unwrap()[..], b"file");
        assert!(region.write_at(b"x", 0).is_err());
        fails(region.register_with(&rig.domain, Access::REMOTE_WRITE), InvalidInput, "read-only");
        fails(a.post_send(Request::read_into(&region, region.remote()), 0), InvalidInput, "LOCAL_WRITE");
    }
}

#[test]
fn a_failed_registration_gives_the_owner_back() {
    let rig = Rig::new();
    fails(Region::anonymous(&rig.domain, 0, Access::empty()), InvalidInput, "0 bytes");
    // SAFETY: nothing is mapped there, so it cannot succeed.
    let unmapped = unsafe { Region::from_raw(&rig.domain, 4096 as *mut u8, 4096, "owner", Access::empty()) };
    let (error, owner) = unmapped.unwrap_err().into_parts();
    assert!(owner == "owner" && error.to_string().contains("nothing is mapped at 0x1000"), "{error}");
    let no_dma_buf = std::fs::File::open("/dev/null").unwrap().into();
    // SAFETY: it is no dma-buf, so it cannot succeed.
    let refused = unsafe { Region::from_dma_buf(&rig.domain, no_dma_buf, 0, 4096, 7, Access::empty()) };
    assert_eq!(refused.unwrap_err().into_parts().1, 7);
}

#[test]
fn the_owner_comes_back_only_when_nothing_else_has_the_memory() {
    needs!(LateReceives);
    let (rig, elsewhere) = (Rig::new(), Rig::new());
    let ((a, b), region) = (rig.pair(), vector(&rig, b"owned", Access::REMOTE_READ));
    let (remote, clone) = (region.remote(), region.clone());
    let region = busy(region);
    drop(clone);
    let again = region.register_with(&elsewhere.domain, Access::empty()).unwrap();
    let region = busy(region);
    fails(a.post_send(Request::send(&again), 0), InvalidInput, "another protection domain");
    assert_eq!(bytes_of(&again), b"owned");
    drop(again);

    // The peer has no receive, so the send stays outstanding.
    a.post_send(Request::send(&region), 0).unwrap();
    let region = busy(region);
    b.post_receive(rig.zeros(64), 0).unwrap();
    take(a.send_completions(), 1);
    let (error, region) = region.into_owner::<String>().unwrap_err().into_parts();
    assert_eq!(error.kind(), InvalidInput);
    assert_eq!(region.into_owner::<Vec<u8>>().unwrap(), b"owned");
    fails(run(&a, Request::read(rig.zeros(5), remote)).result(), PermissionDenied, "");
}

#[test]
fn each_region_of_a_chain_is_held_until_its_last_request_even_if_the_rest_are_refused() {
    needs!(LateReceives);
    let rig = Rig::new();
    let (stub, (a, b)) = (Stub::new(&rig.context), rig.pair());
    let [first, second, third] = [b"1", b"2", b"3"].map(|byte| vector(&rig, byte, Access::empty()));
    stub.on_post_send(|post| post.refuse_from(3, nix::libc::ENOMEM));
    let requests = [&first, &first, &second, &second, &third].map(|region| (Request::send(region), 0));
    a.post_send_batch(&mut requests.into_iter()).unwrap_err();
    assert_eq!(ready(a.send_completions()).len(), 2);
    third.into_owner::<Vec<u8>>().unwrap();
    let complete = || {
        b.post_receive(rig.zeros(64), 0).unwrap();
        take(a.send_completions(), 1);
    };
    complete();
    let (first, second) = (busy(first), busy(second));
    complete();
    first.into_owner::<Vec<u8>>().unwrap();
    let second = busy(second);
    complete();
    second.into_owner::<Vec<u8>>().unwrap();
}

#[test]
fn a_chain_takes_its_places_and_ends_in_one_completion_however_it_ends() {
    needs!(Reset);
    let rig = Rig::new();
    let (a, b): (End, End) = rig.pair_with(|builder| builder.send_depth(8));
    let (mutex, key) = (QueueMutex::new(a.send_completions(), ()), a.key());
    let target = vector(&rig, b"....", Access::REMOTE_WRITE);
    let [good, bad] = [target.remote(), RemoteRegion::new(4096, 4, RemoteKey(0xdead)).unwrap()];
    for (second, holds, expected) in
        [(good, false, None), (bad, false, Some(PermissionDenied)), (good, true, Some(Cancelled))]
    {
        rig.connect(&a, &b);
        if holds {
            a.post_send(Request::send("the peer has no receive"), 0).unwrap();
        }
        let [ours, others] = [b"abc", b"xyz"].map(|bytes| vector(&rig, bytes, Access::empty()));
        let pieces = [(&ours, 0, good), (&others, 1, second), (&others, 2, good), (&ours, 3, good)].map(
            |(region, at, remote)| {
                (region.span(at % 3..=at % 3).unwrap(), remote.slice(at as u64..).unwrap())
            },
        );
        let post = |pieces: &[_]| {
            mutex.lock().split().0.post_chain(key, Operation::Write, pieces.iter().copied(), 7)
        };
        fails(post(&[pieces[0], ((&ours).into(), good.slice(..1).unwrap())]), LimitExceeded, "remote region");
        fails(post(&[pieces[0]; 9]), QueueFull, "full");
        fails(post(&[]), InvalidInput, "1 to 32");
        post(&pieces).unwrap();
        assert_eq!(a.send_room(), 4 - usize::from(holds));

        let regions = [ours, others].map(busy);
        if holds {
            a.modify(Transition::to_reset()).unwrap();
        }
        let done = take(a.send_completions(), 1 + usize::from(holds)).pop().unwrap();
        assert_eq!((done.tag(), done.result().err().map(|error| error.kind())), (7, expected));
        assert_eq!(mutex.lock().split().0.outstanding_sends(key), 0);
        assert_eq!(regions.map(|region| region.into_owner::<Vec<u8>>().unwrap()), [b"abc", b"xyz"]);
        assert_eq!(bytes_of(&target), b"ayza");
    }
}

#[test]
fn a_reset_and_a_shared_queue_give_regions_back() {
    needs!(Reset, SharedReceives);
    let rig = Rig::new();
    let (shared, region) = (rig.shared(4), vector(&rig, b"........", Access::empty()));
    let (a, b) = (end(rig.builder()), end(rig.builder().shared_receive_queue(&shared)));
    rig.connect(&a, &b);
    shared.post_receive_into(region.span(2..).unwrap(), 5).unwrap();
    succeed(&a, Request::send("here"));
    assert_eq!(received(&b).tag(), 5);
    a.post_receive_into(&region, 0).unwrap();
    a.post_send(Request::send(&region), 0).unwrap();
    let region = busy(region);
    a.modify(Transition::to_reset()).unwrap();
    assert_eq!(region.into_owner::<Vec<u8>>().unwrap(), b"..here..");
}

#[test]
fn parts_of_a_buffer_are_independent_and_join_again() {
    let rig = Rig::new();
    seeded(50, |rng| {
        let mut model = pattern(rng.usize(..=128));
        let mut parts = vec![rig.bytes(&model)];
        let start = parts[0].as_ptr();
        for _ in 0..rng.usize(..8) {
            let index = rng.usize(..parts.len());
            let at = rng.usize(..=parts[index].len());
            let (place, part) = if rng.bool() {
                (index + 1, parts[index].split_off(at))
            } else {
                (index, parts[index].split_to(at))
            };
            parts.insert(place, part);
        }
        model.iter_mut().for_each(|byte| *byte = !*byte);
        parts.iter_mut().flat_map(|part| part.iter_mut()).for_each(|byte| *byte = !*byte);
        assert_eq!(parts.iter().map(Buffer::capacity).sum::<usize>(), model.len());
        while parts.len() > 1 {
            let index = rng.usize(1..parts.len());
            let rest = parts.remove(index);
            parts[index - 1].unsplit(rest).unwrap();
        }
        assert_eq!((&parts[0][..], parts[0].as_ptr()), (&model[..], start));
    });
    assert_eq!(rig.lent(), 0);

    let mut head = Buffer::from_vec(&rig.domain, b"headbody".to_vec()).unwrap();
    let mut body = head.split_off(4);
    fails(head.unsplit(rig.bytes(b"body")), InvalidInput, "do not follow");
    body.select(1..);
    let mut body = head.unsplit(body).unwrap_err().into_parts().1;
    let mut head = head.into_vec().unwrap_err().into_parts().1;
    let (a, b) = rig.pair();
    body.clear();
    b.post_receive(body, 0).unwrap();
    succeed(&a, Request::send("BODY"));
    head.unsplit(received(&b).into_buffer().unwrap()).unwrap();
    assert_eq!(head.into_vec().unwrap(), b"headBODY");
}

#[test]
fn a_slice_is_sent_in_place_and_keeps_its_buffer_frozen() {
    let rig = Rig::new();
    let ((a, b), mut buffer) = (rig.pair(), rig.bytes(&pattern(1024)));
    buffer.select(24..);
    let whole = buffer.freeze();
    let slice = whole.slice(100..).slice(..500);
    assert_eq!(slice.as_ptr(), whole[100..].as_ptr());
    b.post_receive(rig.zeros(1024), 0).unwrap();
    succeed(&a, Request::send(&slice));
    assert_eq!(payload(received(&b)), pattern(624)[124..]);

    let whole = whole.thaw().unwrap_err().into_parts().1;
    let slice = slice.thaw().unwrap_err().into_parts().1;
    drop(whole);
    let buffer = slice.thaw().unwrap();
    assert_eq!((buffer.selection(), buffer.capacity()), (124..624, 1024));
    drop(buffer);
    assert_eq!(rig.lent(), 0);
}

#[test]
fn a_software_device_is_nowhere_and_near_everything() {
    needs!(SoftRoce);
    let rig = Rig::new();
    assert_eq!((rig.context.pci_address(), rig.context.numa_node(), rig.port.speed()), (None, None, None));
    assert!(devices_near_node(0).unwrap().iter().any(|name| name == rig.context.name()));
}

#[test]
fn a_refused_request_leaves_the_regions_of_the_chain_before_it_alone() {
    needs!(LateReceives);
    let rig = Rig::new();
    let (stub, (a, _b)) = (Stub::new(&rig.context), rig.pair());
    let [single, chained, target] = [(); 3].map(|()| vector(&rig, b"1", Access::REMOTE_WRITE));
    // The peer has no receive, so all of these stay outstanding.
    a.post_send(Request::send(&single), 0).unwrap();
    let chain = std::iter::once((Span::from(&chained), target.remote()));
    QueueMutex::new(a.send_completions(), ())
        .lock()
        .split()
        .0
        .post_chain(a.key(), Operation::Write, chain, 1)
        .unwrap();
    stub.on_post_send(|post| post.refuse_from(0, nix::libc::ENOMEM));
    a.post_send(Request::send(&single), 2).unwrap_err();
    drop([single, chained].map(busy));
}

#[test]
fn a_range_can_be_registered_again_and_sees_the_same_bytes() {
    let rig = Rig::new();
    let ((a, b), whole) = (rig.pair(), vector(&rig, b"0123456789abcdef", Access::empty()));
    let part =
        whole.span(3..13).unwrap().register_at_fresh_address(&rig.domain, Access::REMOTE_READ).unwrap();
    part.write_at(b"x", 9).unwrap();
    fails(part.write_at(b"x", 10), LimitExceeded, "");
    assert_eq!((bytes_of(&part), bytes_of(&whole)), (b"3456789abx".to_vec(), b"0123456789abxdef".to_vec()));
    a.post_send(Request::read(rig.zeros(10), part.remote()), 0).unwrap();
    assert_eq!(&take(a.send_completions(), 1).remove(0).into_result().unwrap().unwrap()[..], b"3456789abx");

    b.post_receive_into(&part, 0).unwrap();
    b.post_receive_into(&whole, 0).unwrap();
    assert_eq!(whole.deregister().unwrap_err().kind(), InvalidState);
}

#[test]
fn shared_bytes_are_a_read_only_region_that_keeps_them_alive() {
    let rig = Rig::new();
    let ((a, _b), bytes) = (rig.pair(), std::sync::Arc::<[u8]>::from(&b"shared"[..]));
    let register = |range, access| Region::from_shared(&rig.domain, bytes.clone(), range, access);
    fails(register(0..6, Access::REMOTE_WRITE), InvalidInput, "read-only");
    fails(register(0..7, Access::REMOTE_READ), LimitExceeded, "");
    let region = register(1..5, Access::REMOTE_READ).unwrap();
    a.post_send(Request::read(rig.zeros(4), region.remote()), 0).unwrap();
    assert_eq!(&take(a.send_completions(), 1).remove(0).into_result().unwrap().unwrap()[..], b"hare");
    assert_eq!(std::sync::Arc::strong_count(&bytes), 2);
    drop(region);
    assert_eq!(std::sync::Arc::strong_count(&bytes), 1);
}
