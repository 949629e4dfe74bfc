//! The connection manager.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::cm::Service::{Connection, Datagram};
use rdma_core_safe::cm::*;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

use crate::imitation::{Need, has, needs};
use crate::support::cm::Side;
use crate::support::*;

/// The default device's address of one IP version.
fn address(is_ipv4: bool) -> IpAddr {
    Rig::new().port.ips().into_iter().find(|ip| ip.is_ipv4() == is_ipv4).unwrap()
}

static V4: LazyLock<IpAddr> = LazyLock::new(|| address(true));
static V6: LazyLock<IpAddr> = LazyLock::new(|| address(false));

fn padded(len: usize, limit: usize) -> Vec<u8> {
    [pattern(len), vec![0; limit - len]].concat()
}

#[test]
fn a_connection_carries_private_data_options_and_messages() {
    let rig = Rig::new();
    let timeout = AckTimeout::new(Duration::from_secs(1)).unwrap();
    for (address, asked, answered) in [(*V4, 0, 0), (*V6, 5, 5), (*V4, 56, 196)] {
        let (server, client) = (Side::listening(Connection, address), Side::new(Connection));
        client.id.set_type_of_service(32).unwrap();
        client.id.set_ack_timeout(timeout).unwrap();
        let (client, [a, b]) = (client.towards(server.address()), [(); 2].map(|()| end(rig.builder::<Rc>())));
        a.modify(client.id.reset_to_init(&rig.context, Access::empty()).unwrap()).unwrap();
        let ask =
            Parameters::new(&a).initiator_depth(2).responder_depth(4).retries(RetryCount::new(5).unwrap());
        fails(
            client.id.connect(&ask.private_data(&[1; 57])),
            LimitExceeded,
            "57 bytes of private data: the limit is 56",
        );
        client.id.connect(&ask.private_data(&pattern(asked))).unwrap();

        let (id, offer) = server.request();
        assert_eq!(
            (offer.private_data, offer.initiator_depth, offer.responder_depth),
            (padded(asked, 56), 4, 2)
        );
        assert_eq!((id.peer_addr(), id.local_addr()), (Some(client.address()), Some(server.address())));
        b.modify(id.reset_to_init(&rig.context, Access::empty()).unwrap()).unwrap();
        b.post_receive(rig.zeros(8), 0).unwrap();
        b.modify(id.init_to_rtr().unwrap()).unwrap();
        b.modify(id.rtr_to_rts().unwrap()).unwrap();
        fails(id.accept(&Parameters::new(&b).private_data(&[1; 197])), LimitExceeded, "the limit is 196");
        id.accept(&Parameters::new(&b).private_data(&pattern(answered))).unwrap();

        for again in [id.accept(&Parameters::new(&b)), id.reject(b""), id.establish(), client.id.reject(b"")]
        {
            fails(again, InvalidState, "out of order");
        }

        let EventKind::ConnectResponse(offer) = client.next() else { panic!("no response") };
        assert_eq!(offer.private_data, padded(answered, 196));
        if has(Need::Iwarp) {
            assert_eq!((offer.initiator_depth, offer.responder_depth), (2, 4));
        }
        a.modify(client.id.init_to_rtr().unwrap()).unwrap();
        a.modify(client.id.rtr_to_rts().unwrap()).unwrap();
        client.id.establish().unwrap();
        let event = server.channel.wait(Some(PATIENCE)).unwrap().unwrap();
        assert!(matches!(event.kind, EventKind::Established) && event.key == id.key());
        let real = a.query().unwrap();
        // Within an InfiniBand subnet, packets have no header to carry the class.
        let class = if has(Need::Roce) { 32 } else { 0 };
        // On iWARP those are TCP's business.
        if !has(Need::Iwarp) {
            assert_eq!((real.path.traffic_class, real.ack_timeout, real.retries.get()), (class, timeout, 5));
            assert_eq!(
                (real.initiator_depth, real.responder_depth, real.rnr_timer.duration().as_micros()),
                (2, 4, 640)
            );
        }
        succeed(&a, Request::send(b"hello"));
        assert_eq!(payload(received(&b)), b"hello");

        client.id.disconnect().unwrap();
        assert!(matches!(server.next(), EventKind::Disconnected));
        drop(id);
        assert!(matches!(client.next(), EventKind::Disconnected));
    }
}

#[test]
fn refused_and_rejected_are_different_errors() {
    // Its requests name no queue pair.
    needs!(Endpoints);
    for (service, limit) in [(Connection, 148), (Datagram, 136)] {
        let ask = |server: &Side| {
            let client = Side::new(service).towards(server.address());
            client.id.connect(&Parameters::lookup()).unwrap();
            client
        };
        let closed = Side::bound(service, *V4);
        fails(ask(&closed).failure(), Refused, &closed.address().to_string());

        let server = Side::listening(service, *V4);
        let (client, (id, _)) = (ask(&server), server.request());
        fails(id.reject(&pattern(limit + 1)), LimitExceeded, &format!("the limit is {limit}"));
        id.reject(b"busy\x1b").unwrap();
        let error = client.failure().unwrap_err();
        assert!(error.rejection().unwrap().starts_with(b"busy\x1b\0"));
        fails(Err::<(), _>(error), Rejected, r#""busy\x1b""#);

        let client = ask(&server);
        drop(server.request());
        assert!(client.failure().is_err());
    }
}

#[test]
fn a_datagram_service_is_found_and_reached() {
    needs!(Ud);
    let (mut rig, server) = (Rig::new(), Side::listening(Datagram, *V4));
    rig.port = server.id.port(&rig.context).unwrap();
    let [a, b] = [(); 2].map(|()| rig.datagram(rig.builder(), Id::QUEUE_KEY));
    let client = Side::new(Datagram).towards(server.address());
    fails(
        client.id.connect(&Parameters::lookup().private_data(&[0; 181])),
        LimitExceeded,
        "the limit is 180",
    );
    client.id.connect(&Parameters::lookup().private_data(&pattern(180))).unwrap();
    let (id, offer) = server.request();
    assert_eq!(offer.private_data, pattern(180));
    id.accept(&Parameters::new(&b).private_data(&pattern(136))).unwrap();
    let EventKind::ServiceFound { endpoint, offer, .. } = client.next() else { panic!("not found") };
    assert_eq!((endpoint.queue_pair, offer.private_data), (b.number(), pattern(136)));
    b.post_receive(rig.zeros(64), 0).unwrap();
    succeed(&a, Request::send_to(b"found", &rig.destination(&endpoint)));
    assert_eq!(payload(received(&b)), b"found");
}

#[test]
fn addresses_that_cannot_work_name_one_that_would() {
    let id = Side::new(Connection).id;
    for address in ["127.0.0.1:1", "[::1]:1", "192.0.2.99:1"] {
        fails(id.bind(address.parse().unwrap()), AddressNotAvailable, &V4.to_string());
    }
    fails(id.resolve_route(), InvalidState, "no device yet");
}

#[test]
fn options_let_ids_share_a_port() {
    let bind = |address: SocketAddr, set: fn(&Id, bool) -> Result<()>, enabled| {
        let id = Side::new(Connection).id;
        set(&id, enabled).unwrap();
        id.bind(address).map(|()| id)
    };
    let first = bind((*V4, 0).into(), Id::set_reuse_address, true).unwrap();
    bind(first.local_addr().unwrap(), Id::set_reuse_address, true).unwrap();
    fails(bind(first.local_addr().unwrap(), Id::set_reuse_address, false), AddressInUse, "in use");
    for only_v6 in [true, false] {
        let first = bind((Ipv6Addr::UNSPECIFIED, 0).into(), Id::set_only_v6, only_v6).unwrap();
        let second = bind((*V4, first.local_addr().unwrap().port()).into(), Id::set_only_v6, true);
        assert_eq!(second.is_ok(), only_v6);
    }
}

#[test]
fn no_order_of_calls_from_several_threads_crashes() {
    needs!(Endpoints);
    let rig = Rig::new();
    let (end, group) = (end(rig.builder::<Rc>()), "239.1.2.3".parse().unwrap());
    let requests = Mutex::new(0);
    seeded(12, |random| {
        let service = [Connection, Connection, Datagram][random.usize(..3)];
        let Side { id: listener, channel } = Side::listening(service, *V4);
        let (address, new) =
            (listener.local_addr().unwrap(), || Arc::new(Id::new(&channel, service).unwrap()));
        let ids = [(); 3].map(|()| Mutex::new(new()));
        let step = |random: &mut fastrand::Rng| {
            let place = &ids[random.usize(..3)];
            let (id, replace) = (place.lock().unwrap().clone(), |id| *place.lock().unwrap() = id);
            match random.u8(..28) {
                0 => id.bind((*V4, 0).into()),
                1 => id.listen(1),
                2..5 => id.resolve_address(None, address),
                5..8 => id.resolve_route(),
                8..11 => id.connect(&Parameters::new(&end)),
                11..13 => id.accept(&Parameters::new(&end)),
                13 => id.reject(b"no"),
                14 => id.establish(),
                15 => id.disconnect(),
                16 | 17 => id.join_multicast(group),
                18 => id.set_type_of_service(4).and(id.set_reuse_address(true)),
                19 => id.reset_to_init(&rig.context, Access::empty()).map(drop),
                20 => id.init_to_rtr().map(drop).and(id.rtr_to_rts().map(drop)),
                21 => {
                    replace(new());
                    Ok(())
                }
                _ => channel.wait(Some(Duration::ZERO)).map(|event| {
                    if let Some(Event { kind: EventKind::ConnectRequest { id, .. }, .. }) = event {
                        *requests.lock().unwrap() += 1;
                        replace(Arc::new(id));
                    }
                }),
            }
        };
        std::thread::scope(|scope| {
            for mut random in [(); 3].map(|()| random.fork()) {
                scope.spawn(move || (0..150).for_each(|_| drop(step(&mut random))));
            }
        });
    });
    assert_ne!(*requests.lock().unwrap(), 0, "no run got as far as a request");
}
