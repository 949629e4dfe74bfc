//! Only `Resources` that the program passes share a domain, and options are plain data.

use futures::try_join;
use rdma_async::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
use rdma_async::transport::Rc;
use rdma_async::{Access, Connection, Listener, Options, Reactor, Resources, managed};
use test_support::verbs::{contents, fails};

use crate::imitation::{Need, has, needs};
use crate::support::*;

async fn connect(listener: &Listener) -> (Connection, Connection) {
    let options = options();
    let client = Connection::connect_with(listener.local_addr(), &options);
    let (client, (server, _)) = try_join!(client, listener.accept()).unwrap();
    (client, server)
}

/// Whether one client of a listener can read what was exposed for another.
async fn reaches_its_neighbour(options: &Options) -> bool {
    let listener = Listener::bind_with((host(), 0), options).await.unwrap();
    let ((a, _for_a), (_b, for_b)) = (connect(&listener).await, connect(&listener).await);
    let secret =
        for_b.resources().expose(for_b.pool().copy_from(b"secret").unwrap(), Access::REMOTE).unwrap();
    a.read(a.pool().zeroed(6).unwrap(), secret.remote()).await.is_ok()
}

#[test]
fn a_listeners_clients_reach_each_others_memory_only_on_the_same_resources() {
    run(async {
        assert!(!reaches_its_neighbour(&options()).await);
        assert!(reaches_its_neighbour(&options_on(&Resources::open().unwrap())).await);
    });
}

#[test]
fn a_shared_receive_queue_joins_domains_only_where_the_device_demands_it() {
    needs!(SharedReceives, LateReceives);
    // An imitation hides from the library that Soft-RoCE is beneath it.
    if has(Need::Imitation) {
        return;
    }
    run(async {
        let shared = options().resources_from(Resources::builder().shared_receive_queue(4, 64));
        assert_eq!(reaches_its_neighbour(&shared).await, has(Need::SoftRoce));

        let listener = Listener::bind_with((host(), 0), &shared).await.unwrap();
        for (client, server) in [connect(&listener).await, connect(&listener).await] {
            client.send(b"echo").await.unwrap();
            server.send(server.recv().await.unwrap().into_buffer()).await.unwrap();
            assert_eq!(&client.recv().await.unwrap()[..], b"echo");
        }
    });
}

#[test]
fn a_domain_is_a_connections_own_or_is_held_by_resources_and_never_changes() {
    run(async {
        let domain = |connection: &Connection| connection.resources().domain().as_raw();
        let plain = options();
        let (a, b) = pair(&plain).await;
        assert_ne!(domain(&a), domain(&b));

        let resources = Resources::open().unwrap();
        let listener = Listener::bind_with((host(), 0), &options_on(&resources)).await.unwrap();
        let memory = resources.expose(resources.pool().copy_from(b"kept").unwrap(), Access::REMOTE).unwrap();
        for _ in 0..2 {
            let (client, _server) = connect(&listener).await;
            let read = client.read(client.pool().zeroed(4).unwrap(), memory.remote());
            assert_eq!(&read.await.unwrap()[..], b"kept");
        }
    });
}

#[test]
fn a_buffer_of_another_domain_is_sent_written_and_read_into() {
    run(async {
        let ((a, b), elsewhere) = (pair(&options()).await, Resources::open().unwrap());
        let bytes = pattern(1000, 1);
        let foreign = || elsewhere.pool().copy_from(&bytes).unwrap();
        let (buffer, chain) = (foreign(), foreign().chain(foreign()));
        let start = buffer.as_ptr();
        assert_eq!(a.send(buffer).await.unwrap().as_ptr(), start);
        a.send(&foreign().freeze()).await.unwrap();
        a.send(foreign()).unsignalled().await.unwrap();
        a.send(chain).await.unwrap();
        for expected in [&bytes, &bytes, &bytes, &bytes.repeat(2)] {
            assert!(b.recv().await.unwrap()[..] == expected[..]);
        }

        let memory = b.resources().expose(b.pool().zeroed(1000).unwrap(), Access::REMOTE).unwrap();
        a.write(foreign(), memory.remote()).await.unwrap();
        assert!(a.read(elsewhere.pool().zeroed(1000).unwrap(), memory.remote()).await.unwrap()[..] == bytes);

        let (error, back) =
            a.write(foreign(), memory.remote().slice(..1).unwrap()).await.unwrap_err().into_parts();
        assert!(back.is_some_and(|back| back[..] == bytes), "{error}");
    });
}

#[test]
fn the_order_of_settings_does_not_matter() {
    // Outside its runtime, tokio's reactor shows that it was chosen by failing.
    let settings = || Resources::builder().pool_limit(1 << 20);
    for options in [
        options().reactor(Reactor::Tokio).resources_from(settings()),
        options().resources_from(settings()).reactor(Reactor::Tokio),
    ] {
        let error = Connection::<Rc>::unconnected(&options).unwrap_err();
        assert!(error.to_string().contains("cannot watch for RDMA events"), "{error}");
    }
}

#[test]
fn one_call_sets_the_device_or_spinning_on_raw_and_managed_options() {
    run(async {
        let name = Resources::open().unwrap().context().name().to_uppercase();
        let (raw, _peer) = pair(&options().device(&name).spin(PATIENCE)).await;
        let (managed, _peer) =
            crate::support::managed::pair(&crate::support::managed::options().device(&name).spin(PATIENCE))
                .await;
        for resources in [raw.resources(), managed.resources()] {
            let agreeing = options_on(resources).device(&name).spin(PATIENCE);
            Listener::bind_with((host(), 0), &agreeing).await.unwrap();
            fails(Listener::bind_with((host(), 0), &agreeing.spin(2 * PATIENCE)).await, InvalidInput, "spin");
        }
        let absent = managed::Options::new().device("absent");
        fails(
            managed::Connection::connect_with((host(), 1), &absent).await,
            rdma_async::ErrorKind::NoDevice,
            "absent",
        );
    });
}

#[test]
fn a_setting_that_cannot_apply_is_refused() {
    run(async {
        let resources = Resources::open().unwrap();
        let bind = async |options| Listener::bind_with((host(), 0), &options).await;
        fails(bind(options_on(&resources).reactor(Reactor::Tokio)).await, InvalidInput, "reactor");
        fails(bind(options().reactor(Reactor::Tokio).resources(&resources)).await, InvalidInput, "reactor");
        let small = Resources::builder().shared_receive_queue(4, 64);
        fails(bind(options().resources_from(small).receive_len(65)).await, InvalidInput, "receive_len");

        let bind = async |options| managed::Listener::bind_with((host(), 0), &options).await;
        let raw = |change: fn(Options) -> Options| managed::Options::new().raw(change);
        fails(bind(raw(|raw| raw.receive_len(1 << 20))).await, InvalidInput, "receive_len");
        fails(bind(raw(|raw| raw.receive_depth(4))).await, InvalidInput, "receive_depth");
        fails(bind(raw(|raw| raw.private_data(b"mine"))).await, InvalidInput, "private_data");
        fails(bind(raw(|raw| raw.receive_into_regions(true))).await, InvalidInput, "receive_into_regions");
        fails(bind(managed::Options::new().own_domain(false)).await, InvalidInput, "Resources");
    });
}

#[test]
fn a_peer_never_writes_through_a_connection_that_only_lets_it_read() {
    run(async {
        let (a, b) = pair_at(host(), &options(), &options().access(Access::REMOTE_READ)).await;
        let exposed = b.resources().expose(b.pool().zeroed(4).unwrap(), Access::REMOTE);
        if !has(Need::AccessFence) {
            return fails(exposed, Unsupported, "REMOTE_WRITE");
        }
        let exposed = exposed.unwrap();
        assert_eq!(a.write(b"mine", exposed.remote()).await.unwrap_err().kind(), PermissionDenied);
        assert_eq!(contents(&exposed), [0; 4]);
    });
}

#[test]
fn lending_a_chain_is_refused() {
    run(async {
        let (a, _b) = crate::support::managed::pair(&crate::support::managed::options()).await;
        let chain = a.pool().zeroed(4).unwrap().chain(a.pool().zeroed(4).unwrap());
        fails(a.lend(chain, Access::REMOTE_READ).await, InvalidInput, "chain");
    });
}
