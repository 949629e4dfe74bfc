//! Forks, mappings, and clients that give up.

use std::num::NonZeroUsize;
use std::time::Duration;

use futures::{FutureExt, try_join};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use rdma_async::transport::Rc;
use rdma_async::verbs::{self, MemoryRegion, Request};
use rdma_async::{Access, Buffer, DatagramSocket, Error, ErrorKind, Listener, Resources};
use test_support::verbs::{Rig, payload, received, succeed};

use crate::rerun::is_behind;
use crate::support::*;

/// Gives a copy of `value` to a child process, which must survive `work`.
fn in_child<T>(value: T, work: impl FnOnce(T)) -> T {
    // SAFETY: the child takes no lock that another thread could hold, and glibc keeps its allocator usable.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(value)));
            // SAFETY: the call has no preconditions.
            unsafe { nix::libc::_exit(outcome.is_err().into()) }
        }
        ForkResult::Parent { child } => assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0))),
    }
    value
}

#[test]
fn a_child_that_drops_its_copies_leaves_the_parent_alone() {
    let _alone = alone();
    run(async {
        let options = options();
        let listener = Listener::bind_with((host(), 0), &options).await.unwrap();
        let (client, server) = pair(&options).await;
        let memory = server
            .resources()
            .expose(server.pool().copy_from(b"kept").unwrap(), Access::REMOTE_READ)
            .unwrap();
        let (owner, borrower) = managed::pair(&managed::options()).await;
        let loan = owner.lend(owner.pool().copy_from(b"lent").unwrap(), Access::REMOTE_READ).await.unwrap();
        let lease = borrower.recv_lent().await.unwrap();
        let socket = DatagramSocket::bind_with((host(), 0), &options).await.unwrap();
        let waiting = server.clone();
        let receive = pending(async move { waiting.recv().await });

        let all = (options, listener, client, server, memory, owner, borrower, loan, lease, socket, receive);
        let (options, listener, client, _server, memory, owner, borrower, _loan, lease, socket, receive) =
            in_child(all, drop);

        assert_eq!(&try_join!(soon(receive), client.send(b"after")).unwrap().0[..], b"after");
        assert_eq!(
            &client.read(client.pool().zeroed(4).unwrap(), memory.remote()).await.unwrap()[..],
            b"kept"
        );
        assert_eq!(&lease.read(borrower.pool().zeroed(4).unwrap(), 0).await.unwrap()[..], b"lent");
        managed::works(&owner, &borrower).await;
        try_join!(rdma_async::Connection::connect_with(listener.local_addr(), &options), listener.accept())
            .unwrap();
        socket.send_to(b"self", &socket.lookup(socket.local_addr().unwrap()).await.unwrap()).await.unwrap();
        assert_eq!(&socket.recv_from().await.unwrap().0[..], b"self");
    });
}

#[test]
fn a_child_can_use_nothing_that_it_inherits() {
    let _alone = alone();
    let rig = Rig::new();
    let ((a, b), memory) = (rig.pair(), rig.expose(8, Access::REMOTE));
    let mut owned = verbs::OwnedCompletionQueue::new(&rig.context).unwrap();
    let key = owned.create_queue_pair(verbs::QueuePairBuilder::<Rc>::new(&rig.domain), None).unwrap();
    let buffers = [(); 3].map(|()| rig.bytes(b"parent's"));
    let (connection, _peer) = run(pair(&options()));
    let (owner, borrower) = run(managed::pair(&managed::options()));
    let lease = run(borrower.request_memory(8, Access::REMOTE)).unwrap();
    let listener = run(Listener::bind((host(), 0))).unwrap();
    let id = verbs::cm::Id::new(&verbs::cm::EventChannel::new().unwrap(), verbs::cm::Service::Connection);

    let (buffers, memory, _) =
        in_child((buffers, memory, owned), |([first, second, third], memory, mut owned)| {
            let results = [
                b.post_receive(first, 0).map_err(Error::from),
                a.post_send(Request::send(b"child's"), 0).map_err(Error::from),
                a.send_completions().poll(&mut Vec::new()).map(drop),
                a.send_completions().arm(),
                a.send_completions().channel().unwrap().wait(Some(Duration::ZERO)).map(drop),
                a.modify(verbs::Transition::to_reset()),
                a.query().map(drop),
                owned.post_receive(key, second, 0).map_err(Error::from),
                owned.poll(|_, _| ()).map(drop),
                rig.pool.zeroed(8).map(drop),
                verbs::QueuePair::<Rc>::builder(&rig.domain, a.send_completions()).build().map(drop),
                verbs::ProtectionDomain::new(&rig.context).map(drop),
                verbs::CompletionQueue::builder(&rig.context).build().map(drop),
                rig.context.wait_event(Some(Duration::ZERO)).map(drop),
                verbs::Exposed::new(&rig.domain, third, Access::REMOTE).map(drop).map_err(Error::from),
                memory.revoke().map(drop).map_err(Error::from),
                id.as_ref().unwrap().bind((host(), 0).into()),
                connection.send(b"child's").now_or_never().unwrap(),
                connection.send(b"child's").unsignalled().now_or_never().unwrap(),
                connection.recv().now_or_never().unwrap().map(drop),
                connection.count_immediates(0).map(drop),
                connection.close().now_or_never().unwrap(),
                listener.accept().now_or_never().unwrap().map(drop),
                owner.send(b"child's").now_or_never().unwrap(),
                owner.recv().now_or_never().unwrap().map(drop),
                owner.drain().now_or_never().unwrap(),
                owner.count_immediates(0).map(drop),
                owner.request_memory(8, Access::REMOTE).now_or_never().unwrap().map(drop),
                owner.close().now_or_never().unwrap(),
                lease.write(b"child's", 0).now_or_never().unwrap(),
            ];
            for (index, result) in results.into_iter().enumerate() {
                assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::InvalidState), "use {index}");
            }
        });

    run(managed::works(&owner, &borrower));
    b.post_receive(rig.zeros(8), 0).unwrap();
    succeed(&a, Request::send(b"arrives"));
    succeed(&a, Request::write(b"lands", memory.remote()));
    assert!(payload(received(&b)) == b"arrives" && buffers.iter().all(|buffer| &buffer[..] == b"parent's"));
}

#[test]
fn a_child_keeps_the_heap_beside_a_registered_vector() {
    if !is_behind(&["env", "RDMAV_FORK_SAFE=1"], "") {
        return;
    }
    let resources = Resources::open().unwrap();
    let mut vectors = vec![vec![7_u8; 200]; 64];
    let _buffer = Buffer::from_vec(resources.domain(), vectors.remove(32)).unwrap();
    in_child(vectors, |vectors| assert!(vectors.concat() == [7; 63 * 200]));
}

#[test]
fn a_read_only_mapping_is_named_with_the_access_that_it_lacks() {
    let _alone = alone();
    let (resources, len) = (Resources::open().unwrap(), NonZeroUsize::new(4096).unwrap());
    // SAFETY: a new mapping aliases nothing, and this one is never unmapped.
    let register = |access| unsafe {
        let start = mmap_anonymous(None, len, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE).unwrap();
        MemoryRegion::register(resources.domain(), start.as_ptr().cast(), len.get(), access)
    };
    let error = register(Access::LOCAL_WRITE).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("is read-only, but the access includes LOCAL_WRITE"), "{error}");
    register(Access::REMOTE_READ).unwrap();
}

#[test]
fn shared_receives_outlast_any_number_of_clients_that_give_up() {
    const LEN: usize = 4 << 20;
    let _alone = alone();
    run(async {
        let resources = Resources::builder().shared_receive_queue(4, LEN).open().unwrap();
        let (client_options, server_options) = (options(), options_on(&resources));
        let mut kept = Vec::new();
        for round in 0..10 {
            let (client, server) = pair_at(host(), &client_options, &server_options).await;
            timeout(Duration::from_millis(5), client.send(client.pool().zeroed(LEN).unwrap())).await;
            drop(client);
            while server.recv().await.is_ok() {}
            // A server may keep a failed connection for as long as it likes.
            kept.extend((round % 2 == 0).then_some(server));
        }
        let (client, server) = pair_at(host(), &client_options, &server_options).await;
        let sent = client.send(client.pool().zeroed(LEN).unwrap());
        assert_eq!(soon(async { futures::join!(server.recv(), sent) }).await.0.unwrap().len(), LEN);
    });
}
