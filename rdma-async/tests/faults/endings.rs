//! A peer or a link that has gone never looks like the program's own mistake, and costs little.

use std::time::Duration;

use futures::future::join_all;
use futures::{FutureExt, StreamExt, TryStreamExt, join, stream, try_join};
use rdma_async::{Access, Connection, ErrorKind, Listener, Region, RemoteRegion, Resources};

use crate::rerun::is_behind;
use crate::support::*;

const PAGE: usize = 1024;
const PAGES: u32 = 256;

#[test]
fn a_peer_that_is_killed_during_a_batch_has_disconnected() {
    if let Ok(address) = std::env::var("RDMA_TEST_SERVER") {
        return run(async {
            let client = Connection::connect_with(address, &options()).await.unwrap();
            let len = PAGES as usize * PAGE;
            let arena = Region::anonymous(client.resources().domain(), len, Access::REMOTE_WRITE).unwrap();
            client.send(&arena.remote().to_bytes()).await.unwrap();
            client.closed().await;
        });
    }
    let _alone = alone();
    run(async {
        let listener = Listener::bind_with((host(), 0), &options()).await.unwrap();
        let (program, thread) = (std::env::current_exe().unwrap(), std::thread::current());
        let address = format!("RDMA_TEST_SERVER={}", listener.local_addr());
        let (from, to) = (Vec::from_iter(0..PAGES), Vec::from_iter((0..PAGES).rev()));
        for _ in 0..scaled(6) {
            let words = ["env", &address, program.to_str().unwrap(), "--exact", thread.name().unwrap()];
            let peer = Program::start(&words);
            let (server, _) = listener.accept().await.unwrap();
            let remote = RemoteRegion::from_bytes(&server.recv().await.unwrap()).unwrap();
            let ours = Region::anonymous(server.resources().domain(), remote.len() as usize, Access::empty());
            let batch = || server.write_pages(PAGE, ours.as_ref().unwrap(), &from, remote, &to);
            batch().await.unwrap();
            let killer = std::thread::spawn(|| drop(peer));
            let error = loop {
                if let Err(error) = batch().await {
                    break error;
                }
            };
            assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
            killer.join().unwrap();
        }
    });
}

#[test]
fn a_port_that_goes_down_is_unreachable_and_so_is_the_next_connection() {
    let devices = TwoDevices::take();
    run(async {
        let options = options().ack_timeout(ack_timeout(50)).timeout(Duration::from_secs(5));
        let (a, b) = devices.pair(&options).await;
        let memory =
            |on: &Connection| Region::anonymous(on.resources().domain(), 1 << 20, Access::REMOTE).unwrap();
        let (at_a, at_b) = (memory(&a), memory(&b));
        let write = async |from: &Connection, local: &Region, remote: &Region| loop {
            if let Err(error) = from.write(local, remote.remote()).await {
                break error;
            }
        };
        let errors = std::thread::scope(|scope| {
            scope.spawn(|| devices.cut());
            async_io::block_on(async { join!(write(&a, &at_a, &at_b), write(&b, &at_b, &at_a)) })
        });
        for error in <[_; 2]>::from(errors) {
            assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
        }

        for (from, to) in [(&a, TwoDevices::B), (&b, TwoDevices::A)] {
            let (source, name) = (from.local_addr().unwrap().ip(), from.resources().context().name());
            for options in [
                options.clone().source(source),
                options.clone().resources(from.resources()),
                options.clone().resources_from(Resources::builder().device(name)),
            ] {
                let error = Connection::connect_with((to, 1), &options).await.unwrap_err();
                assert!(
                    matches!(error.kind(), ErrorKind::AddressNotAvailable | ErrorKind::Unreachable),
                    "{error:?} with {options:?}"
                );
            }
        }
    });
}

#[test]
fn clients_that_gave_up_are_skipped_with_nothing_built_and_other_tasks_get_their_turn() {
    let _alone = alone();
    run_while_progressing(async |progress| {
        let resources = Resources::open().unwrap();
        let listener = Listener::bind_with((host(), 0), &options_on(&resources)).await.unwrap();
        let modest = options_on(&Resources::open().unwrap()).send_depth(1).receive_depth(1).receive_len(8);
        let connect = || Connection::connect_with(listener.local_addr(), &modest);
        let waiting = |count| {
            let listener = &listener;
            until(move || listener.stats().requests == count).boxed_local()
        };
        futures::future::select(join_all((0..160).map(|_| connect().boxed_local())), waiting(160)).await;
        progress.note();
        // Its request comes behind the others' farewells.
        let mut last = connect().boxed_local();
        futures::future::select(&mut last, waiting(161)).await;

        let mut accept = pending(listener.accept());
        assert!(listener.stats().waiting > 1, "it took them all in one turn");
        assert_eq!(resources.pool().registered_bytes(), 0);
        try_join!(last, &mut accept).unwrap();
        assert_eq!((listener.stats().accepted, listener.stats().errors), (1, 0));
    });
}

#[test]
fn a_thousand_connections_that_end_together_start_few_threads() {
    if !is_behind(&[], "") {
        return;
    }
    run_while_progressing(async |progress| {
        let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let resources = Resources::open().unwrap();
        let modest = options_on(&resources).send_depth(1).receive_depth(1).receive_len(8);
        let listener = Listener::bind_with((host(), 0), &modest).await.unwrap();
        let clients = stream::iter(0..1000).map(|_| Connection::connect_with(listener.local_addr(), &modest));
        let clients = clients.buffer_unordered(8).try_collect::<Vec<_>>();
        let servers = listener.incoming().take(1000).inspect(|_| progress.note());
        let (clients, servers) = try_join!(clients, servers.try_collect::<Vec<_>>()).unwrap();

        // With the reactor's thread held up, all the farewells are heard at once.
        let (resume, paused) = std::sync::mpsc::channel::<()>();
        let pause = futures::task::waker(std::sync::Arc::new(Pause(paused.into())));
        let (bell, rope) = std::io::pipe().unwrap();
        let (bell, before) = (async_io::Async::new(bell).unwrap(), threads());
        assert!(bell.poll_readable(&mut std::task::Context::from_waker(&pause)).is_pending());
        drop(rope);
        progress.drop_each(clients);
        drop(resume);
        for server in &servers {
            assert_eq!(server.closed().await.kind(), ErrorKind::Disconnected);
        }
        assert!(threads() <= before + 8, "{before} threads became {}", threads());
        progress.drop_each(servers);
    });
}

/// A waker that blocks until its channel closes.
struct Pause(std::sync::Mutex<std::sync::mpsc::Receiver<()>>);

impl futures::task::ArcWake for Pause {
    fn wake_by_ref(this: &std::sync::Arc<Self>) {
        this.0.lock().unwrap().recv().unwrap_err();
    }
}
