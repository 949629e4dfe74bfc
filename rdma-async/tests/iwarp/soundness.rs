//! No memory is released while the device or the peer can still reach it.

use std::sync::{Arc, Mutex};

use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

use crate::rig::stub::Stub;
use crate::rig::*;

const LEN: usize = 32 << 10;
const CANARY: u8 = 0xca;

/// Waits until the peer has all that was posted before.
fn confirm(end: &End) {
    succeed(end, Request::empty_read());
}

fn source(rig: &Rig, len: usize) -> Exposed {
    Exposed::new(&rig.domain, rig.bytes(&pattern(len)), Access::REMOTE_READ).unwrap()
}

#[test]
fn an_unsignalled_sends_buffer_is_free_once_it_comes_back() {
    needs_delayed_iwarp!();
    let rig = Rig::new();
    let ((a, _b), target) = (rig.pair(), rig.expose(24 * LEN, Access::REMOTE_WRITE));
    let bytes = pattern(24 * LEN);
    for (index, part) in bytes.chunks(LEN).enumerate() {
        let remote = target.remote().slice((index * LEN) as u64..).unwrap();
        a.post_send(Request::write(rig.bytes(part), remote).unsignalled(), 0).unwrap();
        a.post_send(Request::write(b"", remote), 1).unwrap();
        take(a.send_completions(), 2).remove(0).into_result().unwrap().unwrap().fill(CANARY);
    }
    confirm(&a);
    assert!(contents(&target) == bytes, "the device read released memory");
}

#[test]
fn a_chains_region_is_free_once_the_chain_has_completed() {
    needs_delayed_iwarp!();
    let rig = Rig::new();
    let ((a, _b), target) = (rig.pair(), rig.expose(4 * LEN, Access::REMOTE_WRITE));
    let region = Region::from_vec(&rig.domain, pattern(4 * LEN), Access::empty()).unwrap();
    let queues = rdma_async::verbs::internal::QueueMutex::new(a.send_completions(), ());
    let pieces = (0..4).map(|index| index * LEN..(index + 1) * LEN).map(|range| {
        (region.span(range.clone()).unwrap(), target.remote().slice(range.start as u64..).unwrap())
    });
    queues.lock().split().0.post_chain(a.key(), Operation::Write, pieces, 7).unwrap();
    assert_eq!(outcomes(&take(a.send_completions(), 1)), [(7, Status::Success)]);
    region.write_at(&vec![CANARY; 4 * LEN], 0).unwrap();
    confirm(&a);
    assert!(contents(&target) == pattern(4 * LEN), "the device read released memory");
}

#[test]
fn a_write_that_overtakes_a_read_does_not_release_its_buffer() {
    needs_delayed_iwarp!();
    let rig = Rig::new();
    let ((a, _b), source, target) = (rig.pair(), source(&rig, LEN), rig.expose(8, Access::REMOTE_WRITE));
    // The rounds take the ring past its end. The device completes both WRITEs at once.
    for _ in 0..17 {
        let requests = [
            Request::read(rig.zeros(LEN), source.remote()).unsignalled(),
            Request::write(rig.zeros(8), target.remote()),
            Request::read(rig.zeros(LEN), source.remote()).fenced(),
            Request::write(b"inline", target.remote()),
        ];
        a.post_send_batch(&mut requests.into_iter().zip(0..)).unwrap();
        let (mut done, mut next) = (Vec::new(), 0);
        while next < 4 {
            assert_ne!(a.send_completions().wait(&mut done, Some(PATIENCE)).unwrap(), 0);
            for completion in done.drain(..) {
                assert_eq!((completion.tag(), completion.status()), (next, Status::Success));
                assert!(next % 2 == 1 || payload(completion) == pattern(LEN), "the READ had not finished");
                next += 1;
            }
        }
    }
}

#[test]
fn an_empty_read_does_not_repeat_the_one_before_it() {
    needs_delayed_iwarp!();
    let rig = Rig::new();
    let ((a, _b), source) = (rig.pair_with::<Rc>(|builder| builder.send_depth(1)), source(&rig, 64));
    // Its key stays valid, so a READ that reused the earlier one's segment would land.
    let region = Region::anonymous(&rig.domain, 64, Access::REMOTE_WRITE).unwrap();
    succeed(&a, Request::read_into(&region, source.remote()));
    region.write_at(&[CANARY; 64], 0).unwrap();
    succeed(&a, Request::read(rig.zeros(0), source.remote()));
    let mut found = [0; 64];
    region.read_at(&mut found, 0).unwrap();
    assert_eq!(found, [CANARY; 64]);
}

#[test]
fn a_reset_ends_the_connection_before_it_gives_memory_back() {
    needs_delayed_iwarp!();
    let rig = Rig::new();
    let ((a, b), source, target) = (rig.pair(), source(&rig, LEN), rig.expose(8, Access::REMOTE_WRITE));
    b.post_receive(rig.zeros(8), 0).unwrap();
    a.post_receive(rig.zeros(LEN), 0).unwrap();
    a.post_send(Request::read(rig.zeros(LEN), source.remote()), 1).unwrap();
    b.post_send(Request::send(rig.bytes(&pattern(LEN))), 0).unwrap();
    fails(a.modify(Transition::to_reset()), ErrorKind::Unsupported, "make a new one");
    assert_eq!(a.query().unwrap().state, QueuePairState::Error);
    // The peer has yet to hear of it, unless this thread was held up.
    let _ = b.post_send(Request::write(b"too late", target.remote()), 0);

    let mut buffers =
        Vec::from_iter(ready(a.send_completions()).into_iter().filter_map(Completion::into_buffer));
    assert_eq!(buffers.len(), 2);
    for buffer in &mut buffers {
        buffer.select(..);
        buffer.fill(CANARY);
    }
    // The end reaches the peer no sooner than its data would have reached us.
    until(|| b.query().unwrap().state == QueuePairState::Error);
    assert!(buffers.iter().all(|buffer| buffer[..] == [CANARY; LEN]), "the device wrote to released memory");
    assert_eq!(contents(&target), [0; 8]);
    fails(
        a.modify(Transition::reset_to_init(&rig.port, Access::empty())),
        ErrorKind::InvalidState,
        "from ERR",
    );
}

#[test]
fn requests_posted_after_the_peer_has_left_come_back_at_the_move_to_error() {
    needs_delayed_iwarp!();
    let rig = Rig::new();
    let (a, b) = rig.pair();
    drop(b);
    until(|| a.query().unwrap().state == QueuePairState::Error);
    a.post_receive(rig.zeros(64), 0).unwrap();
    a.post_send(Request::send(rig.zeros(64)), 1).unwrap();
    a.post_send(Request::read(rig.zeros(64), RemoteRegion::new(64, 64, RemoteKey(1)).unwrap()), 2).unwrap();
    assert_eq!(
        (ready(a.send_completions()).len(), rig.lent()),
        (0, 3 * 64),
        "the device flushed them after all"
    );

    a.modify(Transition::to_error()).unwrap();
    let mut flushed = outcomes(&ready(a.send_completions()));
    flushed.sort_by_key(|&(tag, _)| tag);
    assert_eq!((flushed, rig.lent()), ([0, 1, 2].map(|tag| (tag, Status::Flushed)).into(), 0));
    fails(a.post_receive(rig.zeros(64), 0), ErrorKind::InvalidState, "error state");
}

/// Records the segment of the latest READ, by which the peer is told where to put its response.
fn record_sink(stub: &Stub) -> impl Fn() -> RemoteRegion + use<> {
    let sink = Arc::new(Mutex::new(RemoteRegion::default()));
    let record = sink.clone();
    stub.on_post_send(move |post| {
        for request in
            post.requests().filter(|request| request.opcode == rdma_sys::ibv_wr_opcode::IBV_WR_RDMA_READ)
        {
            // SAFETY: on iWARP a READ has one segment.
            let segment = unsafe { &*request.sg_list };
            if segment.length != 0 {
                *record.lock().unwrap() =
                    RemoteRegion::new(segment.addr, segment.length.into(), RemoteKey(segment.lkey)).unwrap();
            }
        }
        post.forward()
    });
    move || *sink.lock().unwrap()
}

/// Whether a new peer of the domain can write a byte there.
fn is_writable(rig: &Rig, address: u64, key: RemoteKey) -> bool {
    let (peer, _ours) = rig.pair();
    peer.post_send(Request::write(b"!", RemoteRegion::new(address, 1, key).unwrap()), 0).unwrap();
    let confirmation = peer.post_send(Request::read(rig.zeros(0), RemoteRegion::default()), 1);
    let mut done = Vec::new();
    until(|| {
        done.extend(ready(peer.send_completions()));
        confirmation.is_err() || done.len() == 2 || peer.query().unwrap().state == QueuePairState::Error
    });
    done.len() == 2 && done[1].is_success()
}

#[test]
fn a_peer_can_write_to_a_reads_destination_alone_and_only_while_it_lasts() {
    needs_delayed_iwarp!();
    let rig = Rig::new();
    let stub = Stub::new(&rig.context);
    let (sink, source) = (record_sink(&stub), source(&rig, 64));
    let region = Region::anonymous(&rig.domain, 256, Access::empty()).unwrap();
    for (in_region, is_dropped) in [(false, false), (false, true), (true, false)] {
        let ((a, _b), mut buffer) = (rig.pair(), rig.zeros(256));
        buffer.select(64..128);
        let (request, whole) = match in_region {
            true => (Request::read_into(region.span(64..128).unwrap(), source.remote()), region.local_key()),
            false => {
                let key = buffer.local_key();
                (Request::read(buffer, source.remote()), key)
            }
        };
        // It lasts until its completion is polled.
        a.post_send(request, 0).unwrap();
        let (start, key) = (sink().address(), sink().key());
        let reach = [(start + 63, key), (start - 1, key), (start + 64, key), (start, RemoteKey(whole.get()))];
        assert_eq!(reach.map(|(address, key)| is_writable(&rig, address, key)), [true, false, false, false]);
        match is_dropped {
            true => drop(a),
            false => take(a.send_completions(), 1)[0].result().unwrap(),
        }
        assert!(!is_writable(&rig, start, key));
    }
}

#[test]
fn a_region_that_peers_may_write_to_is_read_into_by_its_own_key() {
    needs_delayed_iwarp!();
    let rig = Rig::new();
    let stub = Stub::new(&rig.context);
    let (sink, source, (a, _b)) = (record_sink(&stub), source(&rig, 64), rig.pair());
    let region = Region::from_vec(&rig.domain, vec![0; 64], Access::REMOTE_WRITE).unwrap();
    succeed(&a, Request::read_into(&region, source.remote()));
    assert_eq!(sink(), region.remote());
    assert_eq!(region.into_owner::<Vec<u8>>().unwrap(), pattern(64));
}

#[test]
fn memory_that_is_revoked_during_a_peers_read_shows_nothing_of_its_next_use() {
    needs_delayed_iwarp!();
    const LEN: usize = 256 << 10;
    let rig = Rig::new();
    // The device has given the pages to TCP once the peer's request has come, 20 ms before the first of them arrives.
    let read_while = |remote: RemoteRegion, reuse: &mut dyn FnMut()| {
        let (a, b) = rig.pair();
        b.post_receive(rig.zeros(1), 0).unwrap();
        a.post_send(Request::read(rig.zeros(LEN), remote), 0).unwrap();
        a.post_send(Request::send(b"!"), 1).unwrap();
        received(&b);
        reuse();
        let seen = payload(take(a.send_completions(), 2).remove(0));
        assert!(!seen.contains(&0xff), "the peer got bytes that were written after the revocation");
    };

    let mut exposed = Some(source(&rig, LEN));
    read_while(exposed.as_ref().unwrap().remote(), &mut || {
        exposed.take().unwrap().revoke().unwrap().fill(0xff)
    });

    let mut region = Some(Region::from_vec(&rig.domain, pattern(LEN), Access::REMOTE_READ).unwrap());
    let mut kept = Vec::<u8>::new();
    read_while(region.as_ref().unwrap().remote(), &mut || {
        kept = region.take().unwrap().into_owner().unwrap();
        kept.fill(0xff);
    });
}

#[test]
fn heap_memory_of_another_devices_region_is_kept_from_the_device() {
    needs_delayed_iwarp!();
    let rig = Rig::new();
    crate::support::shell("ip link add other0 type dummy && rdma link add other type rxe netdev other0");
    let other = ProtectionDomain::new(&Context::open_named("other").unwrap()).unwrap();
    let register = |region: Region, domain| region.register_with(domain, Access::REMOTE_WRITE);
    let heap = |domain| Region::from_vec(domain, pattern(LEN), Access::empty()).unwrap();
    fails(
        register(heap(&other), &rig.domain),
        ErrorKind::Unsupported,
        "make the region for this device first",
    );
    register(heap(&rig.domain), &other).unwrap();
    register(Region::anonymous(&other, LEN, Access::empty()).unwrap(), &rig.domain).unwrap();
    drop(other);
    crate::support::shell("rdma link delete other && ip link delete other0");
}
