//! What a call has said Ok for arrives.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use rdma_async::{Connection, Listener, Options, Reactor};

use crate::imitation::needs;
use crate::support::*;

/// More than the peer has receives for, so that the last are still with the sender.
pub(crate) async fn send_ahead(connection: &Connection) {
    for number in 0..48 {
        connection.send(&[number]).unsignalled().await.unwrap();
    }
}

/// It also waits for the disconnection.
pub(crate) async fn assert_all_arrive(connection: &Connection) {
    let numbers = connection.messages().map_ok(|message| message[0]).try_collect::<Vec<_>>();
    assert_eq!(soon(numbers).await.unwrap(), Vec::from_iter(0..48));
}

#[test]
fn unsignalled_sends_arrive_though_their_connection_is_dropped() {
    needs!(LateReceives);
    run(async {
        for access in [rdma_async::Access::REMOTE, rdma_async::Access::empty()] {
            let (a, b) = pair_at(host(), &options(), &options().access(access)).await;
            send_ahead(&a).await;
            drop(a);
            let numbers = b.messages().take(48).map_ok(|message| message[0]).try_collect::<Vec<_>>();
            assert_eq!(soon(numbers).await.unwrap(), Vec::from_iter(0..48));
            b.closed().await;
        }
    });
}

#[test]
fn they_arrive_though_their_runtime_has_gone() {
    needs!(LateReceives);
    let listener = run(Listener::bind_with((host(), 0), &options())).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let server = runtime.block_on(async {
        let options = options().reactor(Reactor::Tokio);
        let client = Connection::connect_with(listener.local_addr(), &options);
        let (client, (server, _)) = futures::try_join!(client, listener.accept()).unwrap();
        send_ahead(&client).await;
        server
    });
    drop(runtime);
    run(assert_all_arrive(&server));
}

#[test]
fn they_arrive_though_their_process_exits() {
    needs!(Kernel, LateReceives);
    if let Ok(address) = std::env::var("RDMA_TEST_SERVER") {
        return run(async {
            let client = Connection::connect_with(address, &options()).await.unwrap();
            send_ahead(&client).await;
            let _signal = Connection::connect_with(client.peer_addr().unwrap(), &options()).await;
            std::process::exit(0)
        });
    }
    run(async {
        let listener = Listener::bind_with((host(), 0), &options()).await.unwrap();
        let (program, thread) = (std::env::current_exe().unwrap(), std::thread::current());
        let address = format!("RDMA_TEST_SERVER={}", listener.local_addr());
        let client =
            Program::start(&["env", &address, program.to_str().unwrap(), "--exact", thread.name().unwrap()]);
        let (server, _) = listener.accept().await.unwrap();
        // The client connects again once it has sent them all, and exits when that is refused.
        drop(listener.next_request().await.unwrap());
        assert!(timeout(Duration::from_secs(1), server.closed()).await.is_none(), "it has left without them");
        assert_all_arrive(&server).await;
        client.finishes().await;
    });
}

#[test]
fn two_ends_that_are_dropped_with_unread_messages_do_not_wait_for_each_other() {
    needs!(LateReceives);
    run(async {
        let resources = rdma_async::Resources::open().unwrap();
        let (a, b) = pair(&options_on(&resources).timeout(10 * PATIENCE)).await;
        send_ahead(&a).await;
        send_ahead(&b).await;
        drop((a, b));
        until(|| resources.pool().idle_bytes() == resources.pool().registered_bytes()).await;
    });
}

#[test]
fn datagrams_wait_for_a_socket_that_is_not_reading_and_those_beyond_its_limit_are_counted() {
    needs!(Ud);
    run(async {
        let (from, to, destination) = ud_pair(&Options::new());
        for number in 0..100 {
            from.send_to(&[number], &destination).await.unwrap();
        }
        for number in 0..100 {
            assert_eq!(soon(to.recv_from()).await.unwrap().0[0], number);
        }

        let (from, to, destination) = ud_pair(&Options::new().receive_depth(4));
        for number in 0..100 {
            from.send_to(&[number], &destination).await.unwrap();
            until(|| to.stats().unread as u64 + to.stats().dropped == u64::from(number) + 1).await;
        }
        assert_eq!((to.stats().unread, to.stats().dropped), (4, 96));
        assert_eq!(to.recv_from().await.unwrap().0[0], 0);
    });
}

#[test]
fn sends_that_find_no_memory_wait_for_it_in_their_order() {
    const LEN: usize = 256 << 10;
    run(async {
        let tight = options().resources_from(rdma_async::Resources::builder().pool_limit(4 * LEN));
        let (a, b) = pair_at(host(), &tight, &options().receive_len(LEN).receive_depth(24)).await;
        let messages =
            Vec::from_iter((0..24).map(|number| vec![number; if number % 3 == 2 { 1 } else { LEN }]));
        let receive = || b.messages().take(24).map_ok(|message| message.to_vec()).try_collect::<Vec<_>>();
        let together = futures::future::try_join_all(messages.iter().map(|message| a.send(message)));
        assert!(futures::try_join!(together, receive()).unwrap().1 == messages);

        let in_turn = async {
            for message in &messages {
                a.send(message).unsignalled().await?;
            }
            Ok(())
        };
        assert!(futures::try_join!(in_turn, receive()).unwrap().1 == messages);

        // No memory could hold these. One that is dropped holds nobody back, and nothing passes one that fails.
        let too_long = vec![0; 5 * LEN];
        let (dropped, next) = (pending(a.send(&too_long)), pending(a.send("next")));
        drop(dropped);
        assert_eq!(&futures::try_join!(next, b.recv()).unwrap().1[..], b"next");
        let failures = futures::join!(a.send(&too_long), a.send("never"), a.drain());
        for failure in <[_; 3]>::from(failures) {
            assert_eq!(failure.unwrap_err().kind(), rdma_async::ErrorKind::OutOfResources);
        }

        // The same goes for the copy of a buffer of another domain.
        let foreign = || b.pool().copy_from(&too_long).unwrap();
        let theirs = b.resources().expose(foreign(), rdma_async::Access::REMOTE).unwrap();
        for transfer in [a.write(foreign(), theirs.remote()), a.read(foreign(), theirs.remote())] {
            let (moved, sent) = futures::join!(transfer, a.send("never"));
            let (error, back) = moved.unwrap_err().into_parts();
            assert_eq!([error.kind(), sent.unwrap_err().kind()], [rdma_async::ErrorKind::OutOfResources; 2]);
            assert!(back.is_some_and(|back| back[..] == too_long));
        }
        assert_eq!(&futures::try_join!(a.send("last"), b.recv()).unwrap().1[..], b"last");
    });
}

#[test]
fn unsignalled_sends_do_not_keep_the_memory_that_the_next_needs() {
    const LEN: usize = 16 << 10;
    run(async {
        let tight = options().resources_from(rdma_async::Resources::builder().pool_limit(8 * LEN));
        let (a, b) =
            pair_at(host(), &tight.receive_depth(1), &options().receive_len(LEN).receive_depth(48)).await;
        for number in 0..48 {
            a.send(&[number; LEN]).unsignalled().await.unwrap();
        }
        a.close().await.unwrap();
        assert_all_arrive(&b).await;
    });
}

#[test]
fn a_slow_reader_gets_unsignalled_sends_that_together_take_longer_than_the_timeout() {
    needs!(LateReceives);
    run(async {
        let (a, b) = rc_pair(&options().timeout(Duration::from_millis(400)), &options().receive_depth(1));
        for number in 0..31 {
            a.send(&[number]).unsignalled().await.unwrap();
        }
        let read = async {
            for number in 0..31 {
                async_io::Timer::after(Duration::from_millis(30)).await;
                assert_eq!(b.recv().await?[0], number);
            }
            Ok(())
        };
        futures::try_join!(a.close(), read).unwrap();
    });
}
