//! What a program can ask of an error.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::libc::{EADDRINUSE, ECONNREFUSED, EINVAL, ENOMEM};
use rdma_core_safe::cm::{Parameters, Service};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

use crate::imitation::needs;
use crate::support::cm::Side;
use crate::support::stub::Stub;
use crate::support::*;

#[test]
fn a_failed_request_and_all_that_it_causes_give_its_vendor_code_and_device() {
    needs!(Acknowledgements);
    let rig = Rig::new();
    let (stub, (a, _b)) = (Stub::new(&rig.context), rig.pair());
    stub.on_poll(|poll| {
        let count = poll.forward();
        for entry in &mut poll.entries()[..count as usize] {
            let flushed = entry.status == rdma_sys::ibv_wc_status::IBV_WC_WR_FLUSH_ERR;
            entry.vendor_err = if flushed { 0xf9 } else { 0x8800_0088 };
        }
        count
    });
    let forbidden = rig.expose(8, Access::REMOTE_READ);
    a.post_send_batch(&mut (0..2).map(|tag| (Request::write(b"no", forbidden.remote()), tag))).unwrap();
    let done = take(a.send_completions(), 2);
    assert_eq!(outcomes(&done), [(0, Status::RemoteAccess), (1, Status::Flushed)]);

    let mut errors = Vec::from_iter(done.iter().map(|completion| completion.result().unwrap_err()));
    errors.extend(done.into_iter().map(|completion| Error::from(completion.into_result().unwrap_err())));
    errors.push(a.post_send(Request::send(b""), 2).unwrap_err().into());
    for error in errors {
        assert_eq!((error.vendor_code(), error.device()), (Some(0x8800_0088), Some(rig.context.name())));
        assert_eq!((error.raw_os_error(), error.peer(), error.posted()), (None, None, None));
    }
}

#[test]
fn a_refused_call_gives_its_error_number_and_device() {
    let rig = Rig::new();
    let (stub, (a, _b)) = (Stub::new(&rig.context), rig.pair());
    stub.on_post_send(|post| post.refuse_from(0, -ENOMEM));
    let error = Error::from(a.post_send(Request::send(b""), 0).unwrap_err());
    assert_eq!((error.raw_os_error(), error.device()), (Some(ENOMEM), Some(rig.context.name())));
    assert_eq!((error.vendor_code(), error.posted()), (None, None));

    stub.on_post_send(|post| post.refuse_from(0, -1));
    assert_eq!(a.post_send(Request::send(b""), 0).unwrap_err().error().raw_os_error(), None);

    let error = rig.builder::<Rc>().send_depth(usize::MAX).build().unwrap_err();
    assert_eq!((error.raw_os_error(), error.device()), (None, Some(rig.context.name())));
}

#[test]
fn a_call_that_the_library_refuses_gives_its_device() {
    let rig = Rig::new();
    let queue = rig.queue();
    let fresh = QueuePair::<Rc>::builder(&rig.domain, &queue).build().unwrap();
    let errors = [
        fresh.endpoint().unwrap_err(),
        queue.resize(1).unwrap_err(),
        fresh.erase().try_into_state::<state::Rts>().unwrap_err().into(),
    ];
    for error in errors {
        assert_eq!(error.device(), Some(rig.context.name()), "{error}");
    }
}

#[test]
fn the_connection_manager_gives_the_error_number_the_peer_and_the_device() {
    let rig = Rig::new();
    let deaf = Side::bound(Service::Connection, rig.port.ip().unwrap());
    let error = Side::new(Service::Connection).id.bind(deaf.address()).unwrap_err();
    assert_eq!((error.raw_os_error(), error.peer()), (Some(EADDRINUSE), None));

    let client = Side::new(Service::Connection).towards(deaf.address());
    let out_of_order = client.id.establish().unwrap_err();
    let asked = client.id.connect(&Parameters::new(&end(rig.builder::<Rc>())));
    // Soft-iWARP makes its TCP connection within the call.
    let number = rig.context.attributes().iwarp_transport.then_some(ECONNREFUSED);
    let refused = asked.and_then(|()| client.failure()).unwrap_err();
    assert_eq!((refused.kind(), refused.raw_os_error()), (ErrorKind::Refused, number));
    assert_eq!(out_of_order.raw_os_error(), Some(EINVAL));
    for error in [out_of_order, refused] {
        assert_eq!((error.peer(), error.device()), (Some(deaf.address()), Some(rig.context.name())));
    }
}

#[test]
fn a_batch_with_an_invalid_request_counts_those_before_it() {
    let rig = Rig::new();
    let exposed = rig.expose(1, Access::REMOTE_WRITE);
    for invalid in [0, 1, 31, 32, 33, 70] {
        let (a, _b) = rig.pair_with::<Rc>(|builder| builder.send_depth(100));
        // One that is already outstanding must not count.
        a.post_send(Request::write(b"x", exposed.remote()), 99).unwrap();
        let data = |tag| if tag == invalid { &b"too long"[..] } else { b"x" };
        let mut batch = (0..80).map(|tag| (Request::write(data(tag), exposed.remote()), tag as u64));
        assert_eq!(a.post_send_batch(&mut batch).unwrap_err().error().posted(), Some(invalid));
        assert!(take(a.send_completions(), 1 + invalid).iter().all(Completion::is_success));
        assert_eq!(a.send_room(), a.capacities().send_depth);
    }
}

#[test]
fn a_batch_that_the_device_refuses_counts_those_that_it_took() {
    let rig = Rig::new();
    let stub = Stub::new(&rig.context);
    for taken in [0, 5, 32, 39] {
        let (a, _b) = rig.pair_with::<Rc>(|builder| builder.receive_depth(64));
        let left = AtomicUsize::new(taken);
        stub.on_post_receive(move |post| {
            let index = left.load(Relaxed);
            left.store(index.saturating_sub(post.requests().count()), Relaxed);
            post.refuse_from(index, ENOMEM)
        });
        let refused = a.post_receive_batch(&mut (0..40).map(|tag| (rig.zeros(8), tag))).unwrap_err();
        assert_eq!((refused.error().posted(), refused.error().raw_os_error()), (Some(taken), Some(ENOMEM)));
        assert_eq!(a.receive_room(), a.capacities().receive_depth - taken);
        stub.clear();
    }
}

#[test]
fn a_chain_that_fails_with_no_request_named_counts_whole_and_the_next_batch_as_none() {
    let rig = Rig::new();
    let (stub, (a, _b)) = (Stub::new(&rig.context), rig.pair());
    stub.on_post_send(|_| EINVAL);
    for posted in [3, 0] {
        let refused = a.post_send_batch(&mut (0..3).map(|tag| (Request::send(b""), tag))).unwrap_err();
        assert_eq!(refused.error().posted(), Some(posted));
    }
}

#[test]
fn a_deferred_domain_has_no_queues() {
    let rig = Rig::new();
    let (domain, queue) = (ProtectionDomain::deferred(&rig.context).unwrap(), rig.queue());
    fails(QueuePair::<Rc>::builder(&domain, &queue).build(), ErrorKind::InvalidInput, "deferred domain");
    needs!(SharedReceives);
    fails(SharedReceiveQueue::<Rc>::new(&domain, &queue, 4, 1), ErrorKind::InvalidInput, "deferred domain");
}
