//! Hosts with several addresses, devices and namespaces, which change while a program runs.

use std::net::{IpAddr, SocketAddr};

use futures::{StreamExt, try_join};
use rdma_async::transport::Rc;
use rdma_async::{
    Access, Connection, DatagramSocket, DeviceEventKind, ErrorKind, Listener, Options, RemoteRegion,
    Resources, verbs,
};

use crate::rerun::is_behind;
use crate::support::*;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// Waits until the device's table has these addresses, or has none of them.
async fn settle(device: &str, addresses: &[&str], present: bool) {
    let context = verbs::Context::open_named(device).unwrap();
    let has = |address| context.port(1).unwrap().gids().iter().any(|entry| entry.gid.to_ip() == ip(address));
    until(|| addresses.iter().all(|address| has(address) == present)).await;
}

/// Whether this is a process that may call `new_device`. librdmacm keeps a device open until it ends.
pub fn may_make(name: &str) -> bool {
    is_behind(&[], &format!("rdma link delete rxe_{name}; ip link delete {name}"))
}

/// Makes a device `rxe_NAME` on an interface `NAME`.
pub async fn new_device(name: &str, addresses: &[&str]) -> String {
    let device = format!("rxe_{name}");
    shell(&format!("ip link add {name} up type dummy && rdma link add {device} type rxe netdev {name}"));
    add_addresses(name, addresses).await;
    device
}

pub async fn add_addresses(interface: &str, addresses: &[&str]) {
    for address in addresses {
        let prefix = if address.contains(':') { 64 } else { 28 };
        shell(&format!("ip address add {address}/{prefix} dev {interface}"));
        settle(&format!("rxe_{}", interface.split('.').next().unwrap()), &[address], true).await;
    }
}

pub async fn talk(a: &Connection, b: &Connection) {
    assert_eq!(&try_join!(b.recv(), a.send(b"hello")).unwrap().0[..], b"hello");
}

/// Sends a datagram, and returns the address that it seems to come from.
async fn source_of(from: &DatagramSocket, by: &rdma_async::Destination, to: &DatagramSocket) -> IpAddr {
    from.send_to(b"hello", by).await.unwrap();
    soon(to.recv_from()).await.unwrap().1.path.gid.to_ip()
}

#[test]
fn an_address_is_followed_to_its_new_slot_after_a_flap() {
    if !may_make("flap") {
        return;
    }
    run(async {
        let addresses @ [four, six] = ["203.0.113.17", "2001:db8:1::1"];
        let device = new_device("flap", &addresses).await;
        let resources = Resources::builder().device(&device).open().unwrap();
        let options = options_on(&resources);
        let (old, old_peer, old_way) = ud_pair(&options);
        let slot = resources.port().gid().unwrap().index;

        shell(&format!("ip address del {four}/28 dev flap && ip address del {six}/64 dev flap"));
        settle(&device, &addresses, false).await;
        let error = Connection::<Rc>::unconnected(&options).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddressNotAvailable, "it must not take the link-local address");
        assert!(error.to_string().contains(four), "{error}");

        add_addresses("flap", &[six]).await;
        let mut events = resources.events();
        add_addresses("flap", &[four]).await;
        while events.next().await.unwrap().kind != DeviceEventKind::GidsChanged {}
        assert_ne!(resources.context().refresh_port(resources.port()).unwrap().gid().unwrap().index, slot);

        assert_eq!(source_of(&old, &old_way, &old_peer).await, ip(four));
        let (new, new_peer, new_way) = ud_pair(&options);
        assert_eq!(source_of(&new, &new_way, &new_peer).await, ip(four));
        let (a, b) = rc_pair(&options, &options);
        assert_eq!(a.endpoint().unwrap().path.gid.to_ip(), ip(four));
        talk(&a, &b).await;
    });
}

#[test]
fn default_options_follow_a_host_that_is_renumbered() {
    if !may_make("moves") {
        return;
    }
    run(async {
        let device = new_device("moves", &["203.0.113.33"]).await;
        let options = options().resources_from(Resources::builder().device(&device));
        let _old = rc_pair(&options, &options);
        shell("ip address del 203.0.113.33/28 dev moves");
        settle(&device, &["203.0.113.33"], false).await;
        add_addresses("moves", &["203.0.113.34"]).await;
        let (a, b) = rc_pair(&options, &options);
        assert_eq!(a.endpoint().unwrap().path.gid.to_ip(), ip("203.0.113.34"));
        talk(&a, &b).await;
    });
}

#[test]
fn a_device_that_appears_later_does_not_become_the_default() {
    if !may_make("added") {
        return;
    }
    run(async {
        let mut names = verbs::device_names().unwrap();
        let default = verbs::Context::open().unwrap();
        names.push(new_device("added", &["203.0.113.81"]).await);
        assert_eq!(verbs::Context::open().unwrap().name(), default.name());
        assert_eq!(verbs::device_names().unwrap(), names);
    });
}

#[test]
fn a_container_gets_its_own_address() {
    // Soft-RoCE routes every packet in the host's namespace, by the index of its interface. So the host
    // needs an interface with that index, and a route for the container's address.
    let container = "ip netns add box && ip link add inside index 77 link rdma0 netns box type macvlan \
        && ip link add outside index 77 up type dummy && ip route add local 192.0.2.77 dev outside \
        && ip -n box link set lo up && ip -n box link set inside up \
        && ip -n box address add 192.0.2.77/24 dev inside && nsenter --net=/run/netns/box \"$@\"";
    let tidy = "ip -n box link delete inside; ip netns delete box; ip link delete outside";
    if !is_behind(&["sh", "-c", container, "sh"], tidy) {
        return;
    }
    run(async {
        settle("rxe0", &["192.0.2.77"], true).await;
        let host = Resources::open().unwrap().port().ip().unwrap();
        assert_eq!(host, ip("192.0.2.77"));
        let (client, server) = pair_at(host, &Options::new(), &Options::new()).await;
        let memory = server.pool().copy_from(b"hello").unwrap();
        let memory = server.resources().expose(memory, Access::REMOTE_READ).unwrap();
        server.send(&memory.remote().to_bytes()).await.unwrap();
        let remote = RemoteRegion::from_bytes(&client.recv().await.unwrap()).unwrap();
        assert_eq!(&client.read(client.pool().zeroed(5).unwrap(), remote).await.unwrap()[..], b"hello");
    });
}

#[test]
fn an_answer_leaves_from_the_address_that_was_asked() {
    if !may_make("trunk") {
        return;
    }
    run(async {
        let device = new_device("trunk", &["203.0.113.49"]).await;
        shell("ip link add trunk.7 link trunk up type vlan id 7");
        add_addresses("trunk.7", &["203.0.113.65"]).await;
        let options = options().resources_from(Resources::builder().device(&device));
        let server = DatagramSocket::bind_with("0.0.0.0:0", &options).await.unwrap();
        for asked in ["203.0.113.65", "203.0.113.49"].map(ip) {
            let client = DatagramSocket::unbound(&options).unwrap();
            let to_server = client.lookup((asked, server.local_addr().unwrap().port())).await.unwrap();
            client.send_to(b"ping", &to_server).await.unwrap();
            let sender = server.recv_from().await.unwrap().1;
            assert_eq!(sender.path.gid.to_ip(), asked, "the route supplies the source");
            assert_eq!(source_of(&server, &server.destination(&sender).await.unwrap(), &client).await, asked);
        }
    });
}

#[test]
fn an_ipv6_only_host_knows_its_senders_and_itself() {
    if !may_make("six") {
        return;
    }
    run(async {
        // The last 20 bytes of a header between this address and itself pass for an IPv4 header.
        let address = "2001:db8::4500:2423";
        let options =
            options().resources_from(Resources::builder().device(&new_device("six", &[address]).await));
        let (a, b, to_b) = ud_pair(&options);
        assert_eq!(source_of(&a, &to_b, &b).await, ip(address));

        let listener = Listener::bind_with("[::]:0", &options).await.unwrap();
        let connecting = Connection::connect_with(("localhost", listener.local_addr().port()), &options);
        let (client, (server, _)) = try_join!(connecting, listener.accept()).unwrap();
        talk(&client, &server).await;
    });
}

#[test]
fn a_client_with_a_larger_mtu_is_told_both() {
    let devices = TwoDevices::take();
    shell("ip link set va mtu 9000");
    run(async {
        let listener = Listener::bind_with((TwoDevices::B, 0), &options()).await.unwrap();
        let from_a = options().source(TwoDevices::A);
        let (client, server) =
            futures::join!(Connection::connect_with(listener.local_addr(), &from_a), listener.accept());
        shell("ip link set va mtu 1500");
        for error in [client.unwrap_err(), server.unwrap_err()].map(|error| error.to_string()) {
            assert!(error.contains("MTU is 4096") && error.contains("is 1024"), "{error}");
        }
    });
    drop(devices);
}

#[test]
fn a_wildcard_and_an_address_cannot_share_a_port() {
    let _alone = alone();
    run(async {
        let addresses = [host(), ip("0.0.0.0")];
        for (first, second) in addresses.into_iter().zip(addresses.into_iter().rev()) {
            let listener = Listener::bind((first, 0)).await.unwrap();
            let error = Listener::bind((second, listener.local_addr().port())).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::AddressInUse, "{error}");
        }
        assert_eq!(
            Listener::bind("192.0.2.99:7000").await.unwrap_err().kind(),
            ErrorKind::AddressNotAvailable
        );
    });
}

#[test]
fn localhost_and_wildcards_reach_this_machine_but_loopback_is_never_widened() {
    let _alone = alone();
    run(async {
        let options = options();
        for wildcard in ["0.0.0.0:0", "[::]:0"] {
            let listener = Listener::bind_with(wildcard, &options).await.unwrap();
            let port = listener.local_addr().port();
            for name in [listener.local_addr().to_string(), format!("localhost:{port}")] {
                let (client, (server, _)) =
                    try_join!(Connection::connect_with(&name, &options), listener.accept()).unwrap();
                talk(&client, &server).await;
            }
        }
        let (server, client) = (
            DatagramSocket::bind_with("0.0.0.0:0", &options).await.unwrap(),
            DatagramSocket::unbound(&options).unwrap(),
        );
        let to_server = client.lookup(("localhost", server.local_addr().unwrap().port())).await.unwrap();
        assert_eq!(source_of(&client, &to_server, &server).await, host());
        assert_eq!(Listener::bind("localhost:0").await.unwrap_err().kind(), ErrorKind::AddressNotAvailable);
    });
}

#[test]
fn a_named_device_supplies_the_source_address() {
    let _devices = TwoDevices::take();
    run(async {
        let named = Resources::builder().device("RXEA");
        for client in [options().resources_from(named.clone()), options_on(&named.open().unwrap())] {
            let (client, server) = pair_at(TwoDevices::B, &client, &options()).await;
            assert_eq!(client.local_addr().as_ref().map(SocketAddr::ip), Some(TwoDevices::A));
            talk(&client, &server).await;
        }
    });
}
