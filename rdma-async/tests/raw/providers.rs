//! The ways in which NICs' drivers differ from Soft-RoCE. `ci/check-imitations` runs these under each.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream, try_join};
use rdma_async::verbs::cm::{EventChannel, EventKind, Id, Parameters, Service};
use rdma_async::verbs::{Gid, LinkLayer};
use rdma_async::{Access, AckTimeout, Connection, DatagramSocket, Listener, Options, Resources};

use crate::imitation::{self, Need, has, needs, needs_no};
use crate::support::*;

async fn connect(listener: &Listener, client: &Options) -> (Connection, Connection) {
    let (client, (server, _)) =
        try_join!(Connection::connect_with(listener.local_addr(), client), listener.accept()).unwrap();
    (client, server)
}

async fn carries(from: &Connection, to: &Connection, bytes: &[u8]) {
    assert_eq!(&try_join!(to.recv(), from.send(bytes)).unwrap().0[..], bytes);
}

#[test]
fn default_options_connect_and_carry_every_short_length_and_give_access() {
    run(async {
        let (a, b) = pair(&Options::new()).await;
        for len in 0..=130 {
            carries(&a, &b, &pattern(len, 1)).await;
        }
        assert!(b.query().unwrap().access.contains(imitation::remote_rights()));
        let memory = b.resources().expose(b.pool().zeroed(4).unwrap(), Access::REMOTE).unwrap();
        a.write(b"mine", memory.remote()).await.unwrap();
        assert_eq!(&a.read(a.pool().zeroed(4).unwrap(), memory.remote()).await.unwrap()[..], b"mine");
    });
}

#[test]
fn a_default_listener_takes_a_thousand_connections_without_resizing_a_completion_queue() {
    needs!(Imitation);
    needs_no!(Resize);
    run_while_progressing(async |progress| {
        let listener = Listener::bind((host(), 0)).await.unwrap();
        let modest = options().send_depth(1).receive_depth(1).receive_len(8);
        let clients = stream::iter(0..1000).map(|_| Connection::connect_with(listener.local_addr(), &modest));
        let clients = clients.buffer_unordered(8).try_collect::<Vec<_>>();
        let servers = listener.incoming().take(1000).inspect(|_| progress.note());
        let (clients, servers) = try_join!(clients, servers.try_collect::<Vec<_>>()).unwrap();
        futures::future::try_join_all(clients.iter().map(|client| client.send(b"hello"))).await.unwrap();
        for server in &servers {
            assert_eq!(&server.recv().await.unwrap()[..], b"hello");
            progress.note();
        }
        assert_eq!((servers.len(), imitation::count("resize_cq")), (1000, 0));
        progress.drop_each(clients.into_iter().chain(servers));
    });
}

#[test]
fn receiving_never_queries_a_nics_queue_pair() {
    needs!(Imitation);
    if !is_own_process() {
        return;
    }
    run(async {
        let (a, b) = pair(&options().receive_depth(2)).await;
        let before = imitation::count("query_qp");
        // Each burst uses up every receive, and then the reader has to wait.
        for _ in 0..20 {
            try_join!(a.send(b"1"), a.send(b"2")).unwrap();
            try_join!(b.recv(), b.recv()).unwrap();
            carries(&a, &b, b"3").await;
        }
        assert_eq!(imitation::count("query_qp"), before);
    });
}

/// What the connection manager proposes for a route to this machine, when nobody has set a timeout.
fn timeout_of_route() -> AckTimeout {
    let channel = EventChannel::new().unwrap();
    let next = || channel.wait(Some(PATIENCE)).unwrap().unwrap().kind;
    let [server, client] = [(); 2].map(|()| Id::new(&channel, Service::Connection).unwrap());
    server.bind((host(), 0).into()).unwrap();
    server.listen(1).unwrap();
    client.resolve_address(None, server.local_addr().unwrap()).unwrap();
    next();
    client.resolve_route().unwrap();
    next();
    client.connect(&Parameters::lookup()).unwrap();
    let EventKind::ConnectRequest { id, .. } = next() else { panic!("no request came") };
    id.ack_timeout().unwrap()
}

#[test]
fn the_default_ack_timeout_is_the_routes() {
    needs!(Endpoints);
    let route = timeout_of_route();
    assert!(!has(Need::Roce) || route.duration().unwrap() >= Duration::from_millis(500));
    let (a, b) = run(pair(&Options::new()));
    assert_eq!([a, b].map(|end| end.query().unwrap().ack_timeout), [route; 2]);
}

#[test]
fn listeners_and_their_connections_survive_a_bonds_failover() {
    needs!(Imitation);
    if !is_own_process() {
        return;
    }
    run(async {
        let listener = Listener::bind_with((host(), 0), &options()).await.unwrap();
        let socket = match has(Need::Ud) {
            true => Some(DatagramSocket::bind((host(), 0)).await.unwrap()),
            false => None,
        };
        let (old_client, old_server) = connect(&listener, &options()).await;
        for _ in 0..2 {
            let listening = imitation::count("listen") + 1 + u64::from(socket.is_some());
            imitation::address_change();
            until(|| imitation::count("listen") == listening).await;
            let (client, server) = connect(&listener, &options()).await;
            carries(&client, &server, b"new").await;
            carries(&old_client, &old_server, b"old").await;
            if let Some(socket) = &socket {
                let found = socket.lookup(socket.local_addr().unwrap()).await.unwrap();
                assert_eq!(found.endpoint().queue_pair, socket.number());
            }
        }
    });
}

/// The place, in the imitated port's table, of the partition that its IPoIB interface is in.
const PARTITION_INDEX: u16 = 2;

#[test]
fn infiniband_connects_through_its_ipoib_address_and_in_its_partition() {
    needs!(Imitation);
    needs_no!(Roce);
    run(async {
        let port = Resources::open().unwrap().port().clone();
        let host = port.ip().unwrap();
        assert!(port.link_layer() == LinkLayer::InfiniBand && port.gid().unwrap().gid != Gid::from(host));
        let (client, server) = connect(&Listener::bind((host, 0)).await.unwrap(), &Options::new()).await;
        let memory = server
            .resources()
            .expose(server.pool().copy_from(b"hello").unwrap(), Access::REMOTE_READ)
            .unwrap();
        carries(&server, &client, &memory.remote().to_bytes()).await;
        assert_eq!(
            &client.read(client.pool().zeroed(5).unwrap(), memory.remote()).await.unwrap()[..],
            b"hello"
        );
        for real in [client.query().unwrap(), server.query().unwrap()] {
            assert_eq!((real.partition_index, real.path.lid), (PARTITION_INDEX, port.lid()));
        }
    });
}

#[test]
fn infiniband_datagram_sockets_are_in_the_partition_of_the_ipoib_address() {
    needs!(Imitation);
    needs_no!(Roce);
    run(async {
        let port = Resources::open().unwrap().port().clone();
        let host = port.ip().unwrap();
        for bound in [host, std::net::Ipv4Addr::UNSPECIFIED.into()] {
            let server = DatagramSocket::bind((bound, 0)).await.unwrap();
            let client = DatagramSocket::unbound(&Options::new()).unwrap();
            assert_eq!(
                [&server, &client].map(|end| end.query().unwrap().partition_index),
                [PARTITION_INDEX; 2]
            );
            let to_server = client.lookup((host, server.local_addr().unwrap().port())).await.unwrap();
            client.send_to(b"ping", &to_server).await.unwrap();
            let (message, sender) = server.recv_from().await.unwrap();
            assert_eq!((sender.path.lid, sender.id()), (port.lid(), client.endpoint().unwrap().id()));
            server.send_to(message.into_buffer(), &server.destination(&sender).await.unwrap()).await.unwrap();
            assert_eq!(&client.recv_from().await.unwrap().0[..], b"ping");
        }
    });
}

#[test]
fn resources_spread_over_the_interrupt_vectors_unless_given_one() {
    needs!(Imitation);
    if !is_own_process() {
        return;
    }
    let vector = |resources: Resources| {
        let end: Connection = Connection::unconnected(&options_on(&resources)).unwrap();
        // SAFETY: the queue pair is alive, and nothing writes this field.
        imitation::cq_vector(unsafe { (*end.as_raw().cast::<rdma_sys::ibv_qp>()).recv_cq }.cast())
    };
    let first = Resources::open().unwrap();
    let total = first.context().attributes().completion_vectors;
    let mut vectors = Vec::from_iter((0..total).map(|_| vector(first.with_own_completion_queue().unwrap())));
    vectors.sort_unstable();
    assert!(total > 1 && vectors == Vec::from_iter(0..total), "{vectors:?}");
    let chosen = Resources::builder().completion_vector(3).open().unwrap();
    assert_eq!([chosen.with_own_completion_queue().unwrap(), chosen].map(vector), [3; 2]);
}

#[test]
fn both_ends_keep_the_vendors_options_that_both_have() {
    needs!(DmaBufs);
    if let Ok(server) = std::env::var("RDMA_TEST_CLIENT_OF") {
        return run(async {
            let client = Connection::connect_with(server, &options()).await.unwrap();
            assert_eq!(vendor_options(&client), Some(0b010));
            client.recv().await.unwrap();
        });
    }
    if !test_support::verbs::rerun_behind(|| "WITH_RDMA_OPTIONS=6".into()) {
        return;
    }
    run(async {
        let listener = Listener::bind_with((host(), 0), &options()).await.unwrap();
        let (program, test) = (std::env::current_exe().unwrap(), std::thread::current());
        let role = format!("RDMA_TEST_CLIENT_OF={}", listener.local_addr());
        let words =
            ["env", &role, "WITH_RDMA_OPTIONS=3", program.to_str().unwrap(), "--exact", test.name().unwrap()];
        let client = Program::start(&words);
        let (server, _) = listener.accept().await.unwrap();
        assert_eq!(vendor_options(&server), Some(0b010));
        server.send("done").await.unwrap();
        assert!(client.finishes().await.contains(" 1 passed"));
    });
}

fn vendor_options(end: &Connection) -> Option<u32> {
    // SAFETY: the queue pair is alive, and nothing modifies it.
    unsafe { imitation::vendor_options(end.as_raw()) }
}
