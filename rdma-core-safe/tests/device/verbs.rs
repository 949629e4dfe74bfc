//! The verbs of a connection.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rdma_core_safe::transport::{Connected, Rc, Uc};
use rdma_core_safe::*;
use rdma_sys::ibv_send_flags as flag;

use crate::imitation::{Need, has, needs, needs_no};
use crate::support::stub::Stub;
use crate::support::*;

/// Records the flags of every posted chain.
fn record_flags(stub: &Stub) -> Arc<Mutex<Vec<Vec<u32>>>> {
    let chains = Arc::<Mutex<Vec<_>>>::default();
    let record = chains.clone();
    stub.on_post_send(move |post| {
        record.lock().unwrap().push(post.requests().map(|request| request.send_flags).collect());
        post.forward()
    });
    chains
}

fn sends_and_writes<T: Connected>() {
    let rig = Rig::new();
    let (a, b) = rig.pair_with::<T>(|builder| builder);
    for len in [0, 1, 128, 129, 4096, 4097, 40_000] {
        let (bytes, exposed) = (pattern(len), rig.expose(len + 2, Access::REMOTE_WRITE));
        for immediate in [None, Some(0), Some(0x0102_0304)] {
            let request = Request::send(rig.bytes(&bytes));
            b.post_receive(rig.zeros(len + 1), u64::MAX).unwrap();
            let sent = run(&a, immediate.into_iter().fold(request, Request::immediate));
            assert_eq!((sent.operation(), sent.received_len()), (Operation::Send, None));
            assert_eq!(payload(sent), bytes);
            let message = received(&b);
            assert_eq!((message.tag(), message.queue_pair()), (u64::MAX, b.number()));
            assert_eq!((message.immediate(), message.received_len()), (immediate, Some(len)));
            assert_eq!((message.operation(), message.invalidated_key()), (Operation::Receive, None));
            assert_eq!(payload(message), bytes);
        }
        b.post_receive(rig.zeros(8), 0).unwrap();
        succeed(&a, Request::write(b"<", exposed.remote()));
        succeed(&a, Request::write(rig.bytes(&bytes), exposed.remote().slice(1..).unwrap()).immediate(7));
        let notice = received(&b);
        assert_eq!((notice.operation(), notice.immediate()), (Operation::ReceiveWrite, Some(7)));
        assert_eq!(notice.received_len(), Some(len));
        assert_eq!(payload(notice), []);
        assert_eq!(contents(&exposed), [b"<", &bytes[..], &[0]].concat());
    }
}

#[test]
fn rc_sends_and_writes_arrive_exactly() {
    needs!(Immediates);
    sends_and_writes::<Rc>();
}

#[test]
fn uc_sends_and_writes_arrive_exactly() {
    needs!(Uc);
    sends_and_writes::<Uc>();
}

#[test]
fn a_read_fills_only_the_selection() {
    let rig = Rig::new();
    let (a, _b) = rig.pair();
    for len in [1, 1 << 20] {
        let exposed = Exposed::new(&rig.domain, rig.bytes(&pattern(len + 1)), Access::REMOTE_READ).unwrap();
        let mut buffer = rig.zeros(len + 2);
        buffer.select(1..len + 1);
        let mut buffer = succeed(&a, Request::read(buffer, exposed.remote())).unwrap();
        buffer.select(0..len + 2);
        assert!(buffer[..] == [&[0], &pattern(len)[..], &[0]].concat());
    }
}

#[test]
fn atomics_return_the_old_value_also_when_the_comparison_fails() {
    needs!(Atomics);
    let rig = Rig::new();
    let ((a, _b), exposed) = (rig.pair(), rig.expose(8, Access::REMOTE_ATOMIC));
    let (word, remote) = (|| rig.zeros(8), exposed.remote());
    let old = |request| u64::from_ne_bytes(succeed(&a, request).unwrap()[..].try_into().unwrap());
    assert_eq!(old(Request::compare_and_swap(word(), remote, 0, 0x0102)), 0);
    assert_eq!(old(Request::compare_and_swap(word(), remote, 0, 9)), 0x0102);
    assert_eq!(old(Request::fetch_and_add(word(), remote, u64::MAX)), 0x0102);
    assert_eq!(contents(&exposed), 0x0101_u64.to_ne_bytes());
}

#[test]
fn invalid_requests_are_refused_with_their_buffers_and_harm_nothing() {
    use ErrorKind::{InvalidInput, LimitExceeded};
    let (rig, other) = (Rig::new(), Rig::new());
    let ((a, _b), exposed) = (rig.pair(), rig.expose(16, Access::REMOTE));
    let (word, remote) = (|| rig.zeros(8), exposed.remote());
    let atomics = [
        (Request::fetch_and_add(word(), remote.slice(..7).unwrap(), 1), LimitExceeded, "limit is 7"),
        (Request::fetch_and_add(word(), remote.slice(1..).unwrap(), 1), InvalidInput, "aligned"),
        (Request::fetch_and_add(rig.zeros(4), remote, 1), InvalidInput, "8 selected bytes"),
    ];
    let others = [
        (Request::write(rig.zeros(17), remote), LimitExceeded, "is 17, but the limit is 16"),
        (Request::read(rig.zeros(17), remote), LimitExceeded, "is 17, but the limit is 16"),
        (Request::read(word(), remote).immediate(1), InvalidInput, "immediate"),
        (Request::send(word()).immediate(1).invalidating(remote.key()), InvalidInput, "plain SEND"),
        (Request::send(word().chain(word())), LimitExceeded, "segments is 2"),
        (Request::send(other.zeros(8)), InvalidInput, "another protection domain"),
    ];
    for (request, kind, words) in atomics.into_iter().filter(|_| has(Need::Atomics)).chain(others) {
        let (error, buffer) = a.post_send(request, 0).unwrap_err().into_parts();
        fails(Err::<(), _>(error), kind, words);
        assert!(buffer.is_some());
    }
    fails(a.post_send(Request::send(&[0; 129]), 0), LimitExceeded, "inline payload's length is 129");
    fails(a.post_receive(other.zeros(8), 0), InvalidInput, "another protection domain");
    succeed(&a, Request::write(b"fine", remote));
}

#[test]
fn a_request_of_5_gib_is_refused_not_truncated() {
    let rig = Rig::new();
    let (a, _b) = rig.pair();
    let huge = RemoteRegion::new(0, 5 << 30, RemoteKey(1)).unwrap();
    assert_eq!(RemoteRegion::from_bytes(&huge.to_bytes()).unwrap().len(), 5 << 30);
    let (protection, flags) = (nix::sys::mman::ProtFlags::PROT_READ, nix::sys::mman::MapFlags::MAP_PRIVATE);
    let len = (4 << 30) + 1;
    // SAFETY: the mapping is new, reads as zeros and is never unmapped.
    let bytes = unsafe {
        let start = nix::sys::mman::mmap_anonymous(None, len.try_into().unwrap(), protection, flags).unwrap();
        std::slice::from_raw_parts(start.as_ptr().cast::<u8>(), len)
    };
    fails(a.post_send(Request::write(bytes, huge), 0), ErrorKind::LimitExceeded, "4294967297");
}

#[test]
fn borrowed_bytes_are_copied_during_the_post() {
    needs!(LateReceives);
    let rig = Rig::new();
    let longest = [512, 96].into_iter().find(|&len| rig.builder::<Rc>().inline_len(len).build().is_ok());
    let (a, b) = rig.pair_with::<Rc>(|builder| builder.inline_len(longest.unwrap()));
    let len = a.capacities().inline_len;
    assert!(len == 512 || !has(Need::SoftRoce));
    let mut bytes = pattern(len);
    // With no receive posted yet, the device has to send it again later.
    a.post_send(Request::send(&bytes[..]), 0).unwrap();
    bytes.fill(0);
    b.post_receive(rig.zeros(len), 0).unwrap();
    assert_eq!(payload(received(&b)), pattern(len));
    assert!(take(a.send_completions(), 1).remove(0).into_buffer().is_none());

    b.post_receive(rig.zeros(600), 0).unwrap();
    succeed(&a, Request::send(rig.pool.copy_from(&pattern(600)).unwrap()));
    assert_eq!(payload(received(&b)), pattern(600));
}

#[test]
fn chains_are_gathered_and_scattered() {
    let rig = Rig::new();
    let most = rig.context.attributes().max_segments.min(32);
    let (a, b) = rig.pair_with::<Rc>(|builder| builder.send_segments(most).receive_segments(3));
    let chain = |parts: &mut dyn Iterator<Item = Buffer>| parts.reduce(Buffer::chain).unwrap();
    for part in [1, 100] {
        let bytes = pattern(most * part);
        b.post_receive(chain(&mut [3, 0, 4000, 9].into_iter().map(|len| rig.zeros(len))), 0).unwrap();
        let parts = chain(&mut bytes.chunks(part).map(|part| rig.bytes(part)));
        assert_eq!(payload(run(&a, Request::send(rig.zeros(0).chain(parts)))), bytes);
        let message = received(&b).into_buffer().unwrap();
        let parts: Vec<_> = message.segments().map(|part| &part[..]).collect();
        assert_eq!(parts, [&bytes[..3], &[], &bytes[3..], &[]]);
    }
    if has(Need::Iwarp) {
        // There a READ has one segment.
        return;
    }
    let exposed = Exposed::new(&rig.domain, rig.bytes(&pattern(300)), Access::REMOTE_READ).unwrap();
    let read = run(&a, Request::read(rig.zeros(100).chain(rig.zeros(200)), exposed.remote()));
    assert_eq!(payload(read), pattern(300));
}

#[test]
fn a_batch_rings_once_for_every_32_and_stops_when_full() {
    let rig = Rig::new();
    let stub = Stub::new(&rig.context);
    let chains = record_flags(&stub);
    let (a, b) = rig.pair_with::<Rc>(|builder| builder.send_depth(70).receive_depth(70));
    assert_eq!(b.post_receive_batch(&mut (0..).map(|tag| (rig.zeros(8), tag))).unwrap(), 70);
    let mut requests = (0..75_u64).map(|tag| (Request::send(rig.bytes(&tag.to_le_bytes())), tag));
    assert_eq!(a.post_send_batch(&mut requests).unwrap(), 70);
    assert_eq!((a.post_send_batch(&mut requests).unwrap(), requests.count()), (0, 5));
    assert_eq!(chains.lock().unwrap().iter().map(Vec::len).collect::<Vec<_>>(), [32, 32, 6]);
    for queue in [a.send_completions(), b.receive_completions()] {
        for (completion, tag) in take(queue, 70).into_iter().zip(0_u64..) {
            assert_eq!((completion.tag(), payload(completion)), (tag, tag.to_le_bytes().into()));
        }
    }
}

#[test]
fn a_batch_of_long_chains_keeps_each_requests_segments() {
    let rig = Rig::new();
    let most = rig.context.attributes().max_segments.min(32);
    let (a, b) = rig.pair_with::<Rc>(|builder| builder.send_segments(most).inline_len(0));
    let messages = [most, most, 1, most - 1, 2, most].map(|len| pattern(len + len)[len..].to_vec());
    b.post_receive_batch(&mut (0..6).map(|tag| (rig.zeros(32), tag))).unwrap();
    let chain = |bytes: &Vec<u8>| bytes.chunks(1).map(|byte| rig.bytes(byte)).reduce(Buffer::chain).unwrap();
    a.post_send_batch(&mut messages.iter().map(|bytes| (Request::send(chain(bytes)), 0))).unwrap();
    assert_eq!(take(b.receive_completions(), 6).into_iter().map(payload).collect::<Vec<_>>(), messages);
}

#[test]
fn a_long_unsignalled_run_never_fills_the_queue() {
    needs!(Unsignalled);
    for depth in [1, 2, 3, 16] {
        let rig = Rig::new();
        let stub = Stub::new(&rig.context);
        let chains = record_flags(&stub);
        let (a, _b) = rig.pair_with::<Rc>(|builder| builder.send_depth(depth));
        let (exposed, mut done) = (rig.expose(8, Access::REMOTE), Vec::new());
        let write = || Request::write(rig.zeros(8), exposed.remote()).unsignalled();
        for tag in 0..100 {
            if a.send_room() == 0 {
                assert_ne!(a.send_completions().wait(&mut done, Some(PATIENCE)).unwrap(), 0);
            }
            match tag {
                99 => drop(a.post_send_batch(&mut [(write(), tag)].into_iter()).unwrap()),
                _ => a.post_send(write(), tag).unwrap(),
            }
        }
        done.extend(take(a.send_completions(), 100 - done.len()));
        assert_eq!(outcomes(&done), (0..100).map(|tag| (tag, Status::Success)).collect::<Vec<_>>());
        let flags = chains.lock().unwrap().concat();
        let runs = flags.split(|flags| flags & flag::IBV_SEND_SIGNALED.0 != 0);
        assert_eq!(runs.map(<[u32]>::len).max(), Some((depth - 1) / 2));
    }
}

#[test]
fn a_fenced_write_follows_a_read_and_options_reach_the_device() {
    needs!(Unsignalled);
    let rig = Rig::new();
    let stub = Stub::new(&rig.context);
    let chains = record_flags(&stub);
    let (a, _b) = rig.pair();
    let exposed = Exposed::new(&rig.domain, rig.bytes(&pattern(65_536)), Access::REMOTE).unwrap();
    let requests = [
        Request::read(rig.zeros(65_536), exposed.remote()).unsignalled(),
        Request::write(b"late", exposed.remote().slice(65_532..).unwrap()).fenced().unsignalled(),
    ];
    a.post_send_batch(&mut requests.into_iter().zip(0..)).unwrap();
    assert!(payload(take(a.send_completions(), 2).remove(0)) == pattern(65_536));
    let last = flag::IBV_SEND_FENCE | flag::IBV_SEND_SIGNALED | flag::IBV_SEND_INLINE;
    assert_eq!(*chains.lock().unwrap(), [[0, last.0]]);
}

#[test]
fn only_a_solicited_message_wakes_a_queue_armed_for_those() {
    needs_no!(Iwarp);
    let rig = Rig::new();
    let (a, b) = rig.pair();
    let (queue, channel) = (b.receive_completions(), b.receive_completions().channel().unwrap());
    b.post_receive_batch(&mut (0..2).map(|tag| (rig.zeros(8), tag))).unwrap();
    queue.arm_solicited().unwrap();
    succeed(&a, Request::send(b"quiet"));
    until(|| !ready(queue).is_empty());
    assert_eq!(channel.wait(Some(Duration::from_millis(20))).unwrap(), None);
    succeed(&a, Request::send(b"loud").solicited());
    assert_eq!(channel.wait(Some(PATIENCE)).unwrap(), Some(queue.id()));
}

#[test]
fn a_shared_buffer_goes_to_many_peers_and_thaws_only_afterwards() {
    needs!(LateReceives);
    let rig = Rig::new();
    let (pairs, shared) = ([rig.pair(), rig.pair()], rig.bytes(&pattern(1000)).freeze());
    pairs.iter().for_each(|(a, _)| a.post_send(Request::send(&shared), 0).unwrap());
    let (_, shared) = shared.thaw().unwrap_err().into_parts();
    for (a, b) in &pairs {
        b.post_receive(rig.zeros(1000), 0).unwrap();
        assert_eq!(payload(received(b)), pattern(1000));
        take(a.send_completions(), 1)[0].result().unwrap();
    }
    assert_eq!(shared.thaw().unwrap()[..], pattern(1000));
}

#[test]
fn the_raw_path_does_every_verb() {
    needs!(Atomics);
    use raw::{ReceiveRequest, Segment, SendRequest};
    let rig = Rig::new();
    let ((a, b), exposed) = (rig.pair(), rig.expose(8, Access::REMOTE));
    let (mut words, remote) = ([5_u64, 0, 0, 0, 0], exposed.remote());
    let start = words.as_mut_ptr().cast::<u8>();
    let mut done: [raw::Completion; 5] = Default::default();
    // SAFETY: `words` outlives the region, and is not used until every request has completed. The
    // queues serve no safe request.
    unsafe {
        let region = MemoryRegion::register(&rig.domain, start, 40, Access::LOCAL_WRITE).unwrap();
        let word = [0, 8, 16, 24, 32].map(|at| [Segment::new(start.add(at), 8, region.local_key())]);
        b.post_receive_raw(&mut [ReceiveRequest::new(9, &word[4])]).unwrap();
        let mut requests = [
            SendRequest::write(0, &word[0], remote).unsignalled(),
            SendRequest::fetch_and_add(1, &word[1][0], remote, 1),
            SendRequest::compare_and_swap(2, &word[2][0], remote, 6, 7),
            SendRequest::read(3, &word[3], remote),
            SendRequest::send(raw::MAX_TAG, &word[0]).inline().fenced().solicited().immediate(3),
        ];
        a.post_send_raw(&mut requests).unwrap();
        let mut count = 0;
        until(|| {
            count += a.send_completions().poll_raw(&mut done[count..4]).unwrap();
            count == 4
        });
        until(|| b.receive_completions().poll_raw(&mut done[4..]).unwrap() == 1);
        region.deregister().unwrap();
    }
    assert_eq!(done.each_ref().map(raw::Completion::tag), [1, 2, 3, raw::MAX_TAG, 9]);
    assert_eq!((done[2].operation(), done[4].immediate(), done[4].byte_len()), (Operation::Read, Some(3), 8));
    assert_eq!(words, [5, 5, 6, 7, 5]);
}

#[test]
fn raw_completions_come_once_and_in_order_while_other_queue_pairs_come_and_go() {
    let rig = Rig::new();
    let ((a, _b), exposed) = (rig.pair(), rig.expose(8, Access::REMOTE));
    let (queue, mut done) = (a.send_completions(), [raw::Completion::default()]);
    for tag in 0..4 {
        queue.arm().unwrap();
        // SAFETY: the request names no memory of ours.
        unsafe { a.post_send_raw(&mut [raw::SendRequest::write(tag, &[], exposed.remote())]) }.unwrap();
        queue.channel().unwrap().wait(Some(PATIENCE)).unwrap().unwrap();
        drop(QueuePair::<transport::Rc>::builder(&rig.domain, queue).build().unwrap());
    }
    // SAFETY: the queue serves no safe request.
    let mut poll_raw = || (unsafe { queue.poll_raw(&mut done) }.unwrap() == 1).then(|| done[0].tag());
    assert_eq!([poll_raw(), poll_raw()], [Some(0), Some(1)]);
    assert_eq!(outcomes(&ready(queue)), [(2, Status::Success), (3, Status::Success)]);
    assert_eq!(poll_raw(), None);
}

#[test]
fn a_raw_completion_never_releases_a_safe_buffer() {
    let rig = Rig::new();
    let ((a, b), exposed) = (rig.pair(), rig.expose(8, Access::REMOTE));
    a.post_receive(rig.zeros(64), 0).unwrap();
    // The ids of the pending receive under the first epochs and ring indexes, but for the top bit.
    let ids = [0, 1 << 32, 1 << 52, 1 << 52 | 1 << 32];
    // SAFETY: the requests name no local memory.
    unsafe { a.post_send_raw(&mut ids.map(|id| raw::SendRequest::write(id, &[], exposed.remote()))) }
        .unwrap();
    a.post_send(Request::write(rig.zeros(8), exposed.remote()), 5).unwrap();
    let done =
        take(a.send_completions(), 5).into_iter().map(|done| (done.tag(), done.into_buffer().is_some()));
    assert!(done.eq(ids.into_iter().map(|id| (id, false)).chain([(5, true)])));
    succeed(&b, Request::send(b"still posted"));
    assert_eq!(payload(received(&a)), b"still posted");
    assert!(std::panic::catch_unwind(|| raw::SendRequest::send(1 << 63, &[])).is_err());
}
