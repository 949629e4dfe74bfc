//! The default reactor, inside and outside tokio runtimes that run, idle or have gone.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread::{self, ThreadId};

use futures::{FutureExt, TryStreamExt, try_join};
use rdma_async::{Connection, ErrorKind, Listener, Options, Reactor, Resources};
use tokio::runtime::{Builder, Runtime};

use crate::delivery::{assert_all_arrive, send_ahead};
use crate::imitation::needs;
use crate::support::*;

fn new_runtime() -> Runtime {
    Builder::new_current_thread().enable_io().build().unwrap()
}

/// Runs a future in the runtime, which is idle again afterwards.
fn inside<T>(runtime: &Runtime, work: impl Future<Output = T>) -> T {
    bounded(|| runtime.block_on(soon(work)))
}

/// Options for a peer whose completion queue is its own, and is watched by async-io.
fn apart() -> Options {
    options_on(&Resources::builder().reactor(Reactor::AsyncIo).open().unwrap())
}

/// Notes the thread that wakes a task.
struct Witness(Waker, Arc<Mutex<Option<ThreadId>>>);

impl Wake for Witness {
    fn wake(self: Arc<Self>) {
        *self.1.lock().unwrap() = Some(thread::current().id());
        self.0.wake_by_ref();
    }
}

/// Sends a message to a receiver that sleeps, and returns the thread that wakes it.
async fn waking_thread(from: &Connection, to: &Connection) -> Option<ThreadId> {
    let woken_on = Arc::new(Mutex::new(None));
    let mut receive = pin!(to.recv());
    let receive = poll_fn(|context| {
        let waker = Arc::new(Witness(context.waker().clone(), woken_on.clone())).into();
        receive.as_mut().poll(&mut Context::from_waker(&waker))
    });
    // Only its own waker gets the receiver polled again.
    let mut receive = futures::stream::FuturesUnordered::from_iter([receive]);
    try_join!(receive.try_next(), from.send("")).unwrap();
    *woken_on.lock().unwrap()
}

/// Whether a connection that is made in a runtime is woken by that runtime's thread.
fn is_served_by_its_runtime(options: &Options) -> bool {
    let peer_options = apart();
    inside(&new_runtime(), async {
        let (ours, peer) = pair_at(host(), options, &peer_options).await;
        let mut threads = Vec::new();
        // async-io may take a message of a runtime that the host has kept waiting.
        for _ in 0..10 {
            threads.push(waking_thread(&peer, &ours).await);
        }
        threads.contains(&Some(thread::current().id()))
    })
}

#[test]
fn a_connection_uses_the_runtime_in_which_it_is_made_unless_a_reactor_is_chosen() {
    assert!(is_served_by_its_runtime(&options()));
    assert!(!is_served_by_its_runtime(&options().reactor(Reactor::AsyncIo)));
    assert!(!is_served_by_its_runtime(&apart()));
}

#[test]
fn so_does_one_whose_resources_were_opened_outside() {
    let outside = options_on(&Resources::open().unwrap());
    assert!(is_served_by_its_runtime(&outside));
    assert!(!is_served_by_its_runtime(&outside.reactor(Reactor::AsyncIo)));
}

#[test]
fn so_does_one_that_is_accepted_there() {
    let listener = run(Listener::bind_with((host(), 0), &options())).unwrap();
    let peer_options = apart();
    inside(&new_runtime(), async {
        let connecting = Connection::connect_with(listener.local_addr(), &peer_options);
        let (peer, (ours, _)) = try_join!(connecting, listener.accept()).unwrap();
        let mut threads = Vec::new();
        for _ in 0..10 {
            threads.push(waking_thread(&peer, &ours).await);
        }
        assert!(threads.contains(&Some(thread::current().id())));
    });
}

#[test]
fn resources_with_no_room_for_a_second_shared_receive_queue_work_in_a_runtime() {
    needs!(SharedReceives);
    let resources = Resources::builder().shared_receive_queue(4, 4096).pool_limit(16 << 10).open().unwrap();
    inside(&new_runtime(), async {
        let (a, b) = pair_at(host(), &options(), &options_on(&resources)).await;
        try_join!(b.recv(), a.send("")).unwrap();
    });
}

#[test]
fn a_runtime_without_io_leaves_the_default_to_async_io_and_refuses_its_own_reactor() {
    inside(&Builder::new_current_thread().build().unwrap(), async {
        let (a, b) = pair(&options()).await;
        waking_thread(&a, &b).await;
        let error = Resources::builder().reactor(Reactor::Tokio).open().unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidState && error.to_string().contains("enable_io"),
            "{error}"
        );
    });
}

#[test]
fn a_connection_works_while_its_runtime_is_idle_is_blocked_runs_again_and_has_gone() {
    let runtime = new_runtime();
    let (ours, peer) = inside(&runtime, pair_at(host(), &options(), &apart()));
    let talk = async || {
        let mut threads = Vec::new();
        for _ in 0..10 {
            threads.push(waking_thread(&peer, &ours).await);
        }
        threads
    };
    // This leaves the runtime's reactor watching.
    inside(&runtime, async { drop(pending(ours.recv())) });
    run(talk());
    inside(&runtime, async { futures::executor::block_on(soon(talk())) });
    assert!(inside(&runtime, talk()).contains(&Some(thread::current().id())));
    let waiting = pending(ours.recv());
    drop(runtime);
    run(async { try_join!(waiting, peer.send("")) }).unwrap();
    run(talk());
}

#[test]
fn a_dropped_connection_delivers_and_disconnects_while_its_runtime_is_idle_or_gone() {
    needs!(LateReceives);
    for stays in [true, false] {
        let runtime = new_runtime();
        let peer = inside(&runtime, async {
            let (ours, peer) = pair_at(host(), &options().timeout(10 * PATIENCE), &apart()).await;
            send_ahead(&ours).await;
            peer
        });
        let _idle = stays.then_some(runtime);
        run(assert_all_arrive(&peer));
    }
}

#[test]
fn a_dropped_managed_connection_delivers_while_its_runtime_is_idle() {
    let runtime = new_runtime();
    let patient = managed::options().keep_alive(None).raw(|raw| raw.timeout(10 * PATIENCE));
    let listener = run(rdma_async::managed::Listener::bind_with((host(), 0), &patient)).unwrap();
    let bytes = pattern(200 << 10, 1);
    thread::scope(|scope| {
        let accepting = scope.spawn(|| run(listener.accept()).unwrap().0);
        let ours =
            inside(&runtime, rdma_async::managed::Connection::connect_with(listener.local_addr(), &patient));
        let peer = accepting.join().unwrap();
        let ours = ours.unwrap();
        inside(&runtime, ours.send(&bytes[..]).map(Result::unwrap));
        drop(ours);
        assert!(run(soon(peer.recv())).unwrap()[..] == bytes);
        assert_eq!(run(soon(peer.recv())).unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn sends_arrive_though_the_runtimes_only_thread_exits_the_process() {
    needs!(Kernel, LateReceives);
    if let Ok(address) = std::env::var("RDMA_TEST_SERVER") {
        return inside(&new_runtime(), async {
            let client = Connection::connect_with(address, &options()).await.unwrap();
            send_ahead(&client).await;
            let _signal = Connection::connect_with(client.peer_addr().unwrap(), &options()).await;
            std::process::exit(0)
        });
    }
    run(async {
        let listener = Listener::bind_with((host(), 0), &options()).await.unwrap();
        let program = std::env::current_exe().unwrap();
        let thread = thread::current();
        let address = format!("RDMA_TEST_SERVER={}", listener.local_addr());
        let client =
            Program::start(&["env", &address, program.to_str().unwrap(), "--exact", thread.name().unwrap()]);
        let (server, _) = listener.accept().await.unwrap();
        // The client connects again once it has sent them all, and exits when that is refused.
        drop(listener.next_request().await.unwrap());
        let ending = timeout(std::time::Duration::from_secs(1), server.closed());
        assert!(ending.await.is_none(), "it has left without them");
        assert_all_arrive(&server).await;
        client.finishes().await;
    });
}
