//! Nothing is left behind, however a connection begins or ends.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use futures::future::{Either, select};
use futures::join;
use rdma_async::{Connection, DatagramSocket, Listener, Options, Resources, RetryCount};

use crate::counting::live_bytes;
use crate::support::*;

/// Drops `future` where it would sleep for the last of `sleeps` times.
pub async fn cancel_after(mut sleeps: usize, future: impl Future) {
    let mut future = pin!(future);
    poll_fn(|context| {
        sleeps -= 1;
        if future.as_mut().poll(context).is_ready() || sleeps == 0 { Poll::Ready(()) } else { Poll::Pending }
    })
    .await
}

const WAYS: usize = 10;

async fn cycle(way: usize, options: &Options) {
    let listener = Listener::bind_with((host(), 0), options).await.unwrap();
    let address = listener.local_addr();
    let connect = async |options: Options| Connection::connect_with(address, &options).await;
    let accept = async |options: Options| listener.next_request().await?.accept(&options);
    let (usual, too_deep) = (options.clone(), options.clone().send_depth(usize::MAX));
    match way % WAYS {
        // While it resolves the address, and the route.
        way @ (0 | 1) => cancel_after(way + 1, connect(usual)).await,
        // With the request sent, and then answered.
        2 | 3 => {
            let (connecting, request) = (pin!(connect(usual.clone())), pin!(listener.next_request()));
            let request = match select(connecting, request).await {
                Either::Left((outcome, _)) => {
                    panic!(
                        "in round {way} it ended unanswered, with {outcome:?}, after {:?}",
                        listener.stats()
                    )
                }
                Either::Right((request, _)) => request,
            };
            (way % WAYS == 3).then(|| request.unwrap().accept(&usual).unwrap());
        }
        4 => {
            connect(too_deep).await.unwrap_err();
            connect(usual.clone().private_data(&[0; 57])).await.unwrap_err();
            Connection::connect_with((host(), 1), &usual).await.unwrap_err();
            Listener::bind_with(address, &usual).await.unwrap_err();
        }
        5 => {
            for server in [too_deep, usual.clone().private_data(&[0; 197])] {
                let (client, server) = join!(connect(usual.clone()), accept(server));
                assert!(client.is_err() && server.is_err());
            }
        }
        6 => {
            let socket = DatagramSocket::bind_with((host(), 0), &usual).await.unwrap();
            let own = socket.local_addr().unwrap();
            cancel_after(2, socket.lookup(own)).await;
            socket.send_to(b"unread", &socket.lookup(own).await.unwrap()).await.unwrap();
        }
        way => {
            let hasty = usual.rnr_retries(RetryCount::new(if way == 7 { 0 } else { 7 }).unwrap());
            let (a, b) = futures::try_join!(connect(hasty.clone()), accept(hasty)).unwrap();
            a.send(b"fills it").await.unwrap();
            match way {
                7 => drop(a.send(&[0; 1000]).await.unwrap_err()),
                8 => drop((pending(a.send(&[0; 1000])), pending(a.send(&[0; 1000])), pending(a.recv()))),
                _ => drop(futures::try_join!(a.close(), b.recv()).unwrap()),
            }
        }
    }
}

#[test]
fn connecting_and_dropping_leaves_nothing_behind() {
    let _alone = alone();
    let small = || options().send_depth(1).receive_depth(1);
    run(async {
        // First with resources that come and go, and then with some that outlive the connections.
        for lasting in [false, true] {
            let lasting = lasting.then(|| Resources::open().unwrap());
            let options = lasting.as_ref().map_or_else(small, |lasting| small().resources(lasting));
            // One lasting id keeps librdmacm's own device open.
            let _keeper = Listener::bind((host(), 0)).await.unwrap();
            let idle = Usage::now();
            for way in 0..2 * WAYS {
                cycle(way, &options).await;
            }
            let before = match &lasting {
                Some(lasting) => settled(lasting, &idle).await,
                None => idle.clone(),
            };
            let heap = live_bytes();
            for way in 0..scaled(WAYS / 2).max(2 * WAYS) {
                cycle(way, &options).await;
            }
            if let Some(lasting) = &lasting {
                settled(lasting, &idle).await;
            }
            before.is_restored().await;
            // The slack is for the reactor's tables, and the test harness's other thread.
            assert!(live_bytes() < heap + 8192, "{} bytes more", live_bytes() - heap);
        }
    });
}

/// The usage once the queue pairs and descriptors are as they were, and every buffer is back.
///
/// The pool is emptied, as its size depends on how far one connection's end overlapped the next one's start.
async fn settled(lasting: &Resources, idle: &Usage) -> Usage {
    let key = |usage: &Usage| (usage.objects[2], usage.descriptors);
    until(|| {
        lasting.pool().trim();
        lasting.pool().registered_bytes() == 0 && key(&Usage::now()) == key(idle)
    })
    .await;
    Usage::now()
}

#[test]
fn the_counts_see_a_connection() {
    let _alone = alone();
    run(async {
        let before = Usage::now();
        let connections = pair(&options()).await;
        let during = Usage::now();
        assert_eq!([2, 5].map(|kind| during.objects[kind] - before.objects[kind]), [2, 2]);
        assert!(during.descriptors > before.descriptors && during.locked_kib > before.locked_kib);
        drop(connections);
    });
}
