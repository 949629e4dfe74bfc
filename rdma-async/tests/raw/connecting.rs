//! Listening, connecting, rejecting and looking up.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures::{StreamExt, join};
use rdma_async::verbs::cm::{EventChannel, EventKind, Id, Parameters, Service};
use rdma_async::{
    Access, AckTimeout, Connection, DatagramSocket, ErrorKind, Listener, Mtu, RetryCount, RnrTimer,
    ToSocketAddrs,
};

use crate::imitation::{Need, has, needs};
use crate::support::*;

on_every_executor!(one_port_serves_many_clients, datagram_sockets_find_each_other);

const BRIEF: Duration = Duration::from_millis(100);

async fn listener() -> (Listener, SocketAddr) {
    let listener = Listener::bind_with((host(), 0), &options()).await.unwrap();
    let address = listener.local_addr();
    (listener, address)
}

async fn reaches(listener: &Listener, address: impl ToSocketAddrs, ip: IpAddr) {
    let options = options();
    let (client, (server, from)) =
        futures::try_join!(Connection::connect_with(address, &options), listener.accept()).unwrap();
    let to = SocketAddr::new(ip, listener.local_addr().port());
    assert_eq!((client.peer_addr(), server.local_addr()), (Some(to), Some(to)));
    assert_eq!((client.local_addr(), server.peer_addr()), (Some(from), Some(from)));
    assert_ne!(from, to);
    server.send(b"hello").await.unwrap();
    assert_eq!(&client.recv().await.unwrap()[..], b"hello");
}

#[test]
fn addresses_take_every_usual_form() {
    run(async {
        let (IpAddr::V4(v4), v6) = (host(), host_v6()) else { unreachable!() };
        let listener = Listener::bind((Ipv4Addr::UNSPECIFIED, 0)).await.unwrap();
        let port = listener.local_addr().port();
        reaches(&listener, (v4, port), host()).await;
        reaches(&listener, format!("{v4}:{port}"), host()).await;
        // Only the system's resolver understands this name, and it needs no name server for it.
        reaches(&listener, (v4.to_bits().to_string(), port), host()).await;
        let refused_first = [1, port].map(|port| SocketAddr::from((v4, port)));
        reaches(&listener, &refused_first[..], host()).await;
        for bound in [v6, Ipv6Addr::UNSPECIFIED.into()] {
            let listener = Listener::bind((bound, 0)).await.unwrap();
            reaches(&listener, format!("[{v6}]:{}", listener.local_addr().port()), v6).await;
        }
    });
}

#[test]
fn bad_addresses_are_explained() {
    run(async {
        let ours = host().to_string();
        for (result, kind, hint) in [
            (Listener::bind("localhost:1").await.map(drop), ErrorKind::AddressNotAvailable, ours.as_str()),
            (Listener::bind("[::1]:1").await.map(drop), ErrorKind::AddressNotAvailable, "loopback"),
            (Listener::bind("no port").await.map(drop), ErrorKind::InvalidInput, "HOST:PORT"),
            (Connection::connect("no port").await.map(drop), ErrorKind::InvalidInput, "HOST:PORT"),
            (Connection::connect("127.0.0.1:1").await.map(drop), ErrorKind::Refused, ours.as_str()),
        ] {
            let error = result.unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(hint), "{error:?}");
        }
    });
}

#[test]
fn a_loopback_address_reaches_this_machines_wildcard_listener() {
    run(async {
        let listener = Listener::bind((Ipv4Addr::UNSPECIFIED, 0)).await.unwrap();
        let port = listener.local_addr().port();
        for name in ["localhost", "127.0.0.1", "0.0.0.0"] {
            reaches(&listener, (name, port), host()).await;
        }
        let listener = Listener::bind((Ipv6Addr::UNSPECIFIED, 0)).await.unwrap();
        reaches(&listener, (Ipv6Addr::LOCALHOST, listener.local_addr().port()), host_v6()).await;
        reaches(&listener, (Ipv4Addr::LOCALHOST, listener.local_addr().port()), host()).await;
    });
}

#[test]
fn a_port_is_taken_while_it_listens_and_then_refuses() {
    run(async {
        let (listener, address) = listener().await;
        assert_eq!(Listener::bind(address).await.unwrap_err().kind(), ErrorKind::AddressInUse);
        let (a, (b, _)) = futures::try_join!(Connection::connect(address), listener.accept()).unwrap();
        drop(listener);
        assert_eq!(Connection::connect(address).await.unwrap_err().kind(), ErrorKind::Refused);
        futures::try_join!(a.send(b"outlives it"), b.recv()).unwrap();
        reaches(&Listener::bind(address).await.unwrap(), address, host()).await;
    });
}

async fn one_port_serves_many_clients(executor: Executor) {
    let listener = Listener::bind_with((host(), 0), &executor.options()).await.unwrap();
    let address = listener.local_addr();
    let clients = Vec::from_iter((0..8).map(|n| {
        executor.spawn(async move {
            let options = executor.options().private_data(&[n]);
            Connection::connect_with(address, &options).await.unwrap().recv().await.unwrap()[0]
        })
    }));
    let servers: Vec<_> = listener.incoming().take(8).map(Result::unwrap).collect().await;
    let greet = servers.iter().map(|server| server.send(&server.peer_private_data()[..1]));
    // A client may leave before its acknowledgement does.
    futures::future::join_all(greet).await;
    assert_eq!(futures::future::join_all(clients).await, Vec::from_iter(0..8));
}

#[test]
fn private_data_arrives_up_to_its_limits() {
    run(async {
        let (listener, address) = listener().await;
        for (asking, answering) in [(0, 0), (5, 5), (56, 196)] {
            let (question, answer) = (pattern(asking, 1), pattern(answering, 2));
            let serve = async {
                let request = listener.next_request().await?;
                assert_eq!(request.private_data(), [&question[..], &vec![0; 56 - asking]].concat());
                assert_eq!((request.local_addr(), request.peer_addr().ip()), (address, host()));
                request.accept(&options().private_data(&answer))
            };
            let options = options().private_data(&question);
            let (client, _) = futures::try_join!(Connection::connect_with(address, &options), serve).unwrap();
            assert!(client.peer_private_data().starts_with(&answer));
        }
        let error = Connection::connect_with(address, &options().private_data(&[1; 57])).await.unwrap_err();
        assert!(error.kind() == ErrorKind::LimitExceeded && error.to_string().contains("56"), "{error:?}");
        let serve = async { listener.next_request().await?.accept(&options().private_data(&[1; 197])) };
        let (client, server) = join!(Connection::connect(address), serve);
        assert_eq!(server.unwrap_err().kind(), ErrorKind::LimitExceeded);
        assert_eq!(client.unwrap_err().kind(), ErrorKind::Rejected);
    });
}

#[test]
fn a_rejected_client_gets_the_reason_and_can_try_again() {
    run(async {
        let (listener, address) = listener().await;
        let reject = async { listener.next_request().await.unwrap().reject(b"full\x1b").unwrap() };
        let error = join!(Connection::connect(address), reject).0.unwrap_err();
        assert!(error.rejection().unwrap().starts_with(b"full\x1b\0"));
        assert!(error.kind() == ErrorKind::Rejected && error.to_string().contains(r"full\x1b"), "{error:?}");

        let ignore = async { drop(listener.next_request().await) };
        assert_eq!(join!(Connection::connect(address), ignore).0.unwrap_err().kind(), ErrorKind::Rejected);
        reaches(&listener, address, host()).await;
    });
}

#[test]
fn each_side_gets_its_own_options() {
    needs!(Endpoints);
    let milliseconds = Duration::from_millis;
    let settings = |n: u8| {
        let (ack, rnr) = (milliseconds(300 * u64::from(n)), milliseconds(n.into()));
        (AckTimeout::new(ack).unwrap(), RetryCount::new(n).unwrap(), RnrTimer::new(rnr).unwrap())
    };
    let mtu = Mtu::new(512).unwrap();
    let side = |n, access| {
        let (ack, retries, rnr) = settings(n);
        let options = options().ack_timeout(ack).retries(retries).rnr_retries(retries).rnr_timer(rnr);
        options.mtu(mtu).type_of_service(n * 16).access(access)
    };
    run(async {
        let client = side(2, Access::REMOTE_READ).initiator_depth(8).responder_depth(2);
        let server = side(4, Access::REMOTE_WRITE).initiator_depth(1).responder_depth(4);
        let (a, b) = pair_at(host(), &client, &server).await;
        for (end, n, access, depths) in
            [(&a, 2, Access::REMOTE_READ, (4, 1)), (&b, 4, Access::REMOTE_WRITE, (1, 4))]
        {
            let real = end.query().unwrap();
            assert_eq!((real.ack_timeout, real.retries, real.rnr_timer), settings(n));
            // Within an InfiniBand subnet, packets have no header to carry the class.
            let class = if has(Need::Roce) { n * 16 } else { 0 };
            assert_eq!(
                (real.rnr_retries, real.mtu, real.path.traffic_class),
                (real.retries, Some(mtu), class)
            );
            assert_eq!((real.initiator_depth, real.responder_depth), depths);
            assert!(real.access.contains(access) && (real.access == access || !has(Need::AccessFence)));
        }
        a.send(&[7; 2000]).await.unwrap();
        assert_eq!(b.recv().await.unwrap()[..], [7; 2000]);
    });
}

#[test]
fn an_unanswered_request_times_out_and_holds_up_nobody() {
    run(async {
        let (listener, address) = listener().await;
        let error = Connection::connect_with(address, &options().timeout(BRIEF)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        let options = options().private_data(b"patient");
        let serve = async {
            // The first client's departure may be heard before or after it is accepted.
            loop {
                let (server, _) = listener.accept().await.unwrap();
                if server.peer_private_data().starts_with(b"patient") {
                    break server;
                }
                assert_eq!(server.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);
            }
        };
        join!(Connection::connect_with(address, &options), serve).0.unwrap();
    });
}

#[test]
fn accepting_a_client_that_has_left_ends_in_disconnected() {
    needs!(Acknowledgements);
    run(async {
        let (listener, address) = listener().await;
        for accept_first in [false, true] {
            let connecting = Box::pin(Connection::connect(address));
            let request = Box::pin(listener.next_request());
            let futures::future::Either::Right((request, connecting)) =
                futures::future::select(connecting, request).await
            else {
                panic!("it cannot connect unanswered")
            };
            let _connecting = accept_first.then_some(connecting);
            let accepted = request.unwrap().accept(&options());
            drop(_connecting);
            let error = async { accepted?.send(b"held").await }.await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
        }
    });
}

#[test]
fn a_client_that_never_confirms_times_out_alone() {
    needs!(Endpoints);
    run(async {
        let (listener, address) = listener().await;
        let channel = EventChannel::new().unwrap();
        let step = || channel.wait(Some(PATIENCE)).unwrap().unwrap().kind;
        let silent = Id::new(&channel, Service::Connection).unwrap();
        silent.resolve_address(None, address).unwrap();
        step();
        silent.resolve_route().unwrap();
        step();
        silent.connect(&Parameters::lookup()).unwrap();
        let server = listener.next_request().await.unwrap().accept(&options().timeout(BRIEF)).unwrap();
        let (send, receive, ()) =
            join!(server.send(b"held"), server.recv(), reaches(&listener, address, host()));
        assert_eq!([send.unwrap_err().kind(), receive.unwrap_err().kind()], [ErrorKind::TimedOut; 2]);

        assert!(matches!(step(), EventKind::ConnectResponse(_)));
        silent.establish().unwrap();
        let told = blocking::unblock(move || channel.wait(Some(PATIENCE))).await.unwrap();
        assert!(matches!(told.unwrap().kind, EventKind::Disconnected), "it is told, if it confirms late");
    });
}

async fn datagram_sockets_find_each_other(executor: Executor) {
    needs!(Ud);
    for ip in [host(), host_v6()] {
        let server = DatagramSocket::bind_with((ip, 0), &executor.options()).await.unwrap();
        let (client, address) =
            (DatagramSocket::unbound(&executor.options()).unwrap(), server.local_addr().unwrap());
        let to_server = client.lookup(address).await.unwrap();
        client.send_to(b"ping", &to_server).await.unwrap();
        let (message, sender) = server.recv_from().await.unwrap();
        server.send_to(message.into_buffer(), &server.destination(&sender).await.unwrap()).await.unwrap();
        let (answer, from) = client.recv_from().await.unwrap();
        assert_eq!(&answer[..], b"ping");
        assert_eq!([from.id(), to_server.endpoint().id()], [server.endpoint().unwrap().id(); 2]);
        assert_ne!(from.id(), sender.id());
        assert_eq!(client.lookup((ip, 9)).await.unwrap_err().kind(), ErrorKind::Refused);
        assert_eq!(client.join_multicast(ip).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}
