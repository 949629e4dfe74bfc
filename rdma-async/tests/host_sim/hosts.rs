//! Hosts, their NICs, and what can befall either.

use std::net::Ipv4Addr;
use std::time::Duration;

use futures::{StreamExt, try_join};
use rdma_async::ErrorKind::*;
use rdma_async::verbs::{Context, DeviceEventKind, device_names};
use rdma_async::{Connection, DatagramSocket, Listener, Options, Resources, managed};
use test_support::connections::*;
use test_support::verbs::fails;

use crate::{Two, millisecond};

async fn carries(from: &Connection, to: &Connection, bytes: &[u8]) {
    assert_eq!(&try_join!(to.recv(), from.send(bytes)).unwrap().0[..], bytes);
}

/// Options with which a dead link is soon noticed.
fn hasty() -> Options {
    Options::new().ack_timeout(millisecond())
}

#[test]
fn networks_with_the_same_addresses_and_ports_do_not_meet() {
    run(async {
        let worlds = [Two::new(), Two::new()];
        let mut listeners = Vec::new();
        for two in &worlds {
            listeners.push(two.hosts[1].scope(Listener::bind("0.0.0.0:7000")).await.unwrap());
            assert_eq!(two.hosts[1].sync_scope(device_names).unwrap(), [two.nics[1].name()]);
        }
        worlds[0].link().cut();
        let client = worlds[1].hosts[0].scope(Connection::connect("10.0.0.2:7000"));
        let (client, (server, peer)) = try_join!(client, listeners[1].accept()).unwrap();
        carries(&client, &server, b"ours").await;
        assert_eq!((peer.ip(), listeners[0].stats().requests), (worlds[1].nics[0].address(), 0));
        assert_eq!(device_names().unwrap(), ["sim0"]);
    });
}

#[test]
fn a_further_nic_does_not_become_the_default() {
    let two = Two::new();
    let (host, first) = (&two.hosts[0], &two.nics[0]);
    let second = host.add_nic([10, 0, 1, 1]).unwrap();
    assert_eq!(host.sync_scope(device_names).unwrap(), [first.name(), second.name()]);
    assert_eq!(host.sync_scope(Context::open).unwrap().name(), first.name());
}

#[test]
fn a_scope_holds_on_every_executor_and_ends_with_its_poll() {
    for &executor in Executor::ALL {
        executor.run(async move {
            let two = Two::new();
            let name = executor.spawn(two.hosts[0].scope(async {
                async_io::Timer::after(Duration::from_millis(1)).await;
                Context::open().unwrap().name().to_owned()
            }));
            assert_eq!(name.await, two.nics[0].name());
            assert_eq!(Context::open().unwrap().name(), "sim0");
        });
    }
}

#[test]
fn work_on_the_thread_pool_stays_on_its_callers_host() {
    run(async {
        let two = Two::new();
        let names = || rdma_async::unblock(device_names);
        assert_eq!(two.hosts[1].scope(names()).await.unwrap(), [two.nics[1].name()]);
        assert_eq!(names().await.unwrap(), ["sim0"]);
    });
}

#[test]
fn mistakes_in_the_set_up_are_named() {
    let two = Two::new();
    let bare = two.network.add_host();
    fails(bare.sync_scope(Context::open), NoDevice, "this simulated host has no NIC");
    fails(bare.add_nic([10, 0, 0, 1]), AddressInUse, "10.0.0.1: another NIC");
    for address in [Ipv4Addr::LOCALHOST, Ipv4Addr::UNSPECIFIED, Ipv4Addr::new(239, 0, 0, 1)] {
        fails(bare.add_nic(address), InvalidInput, "needs a unicast address");
    }
    fails(
        run(two.hosts[0].scope(Listener::bind("10.0.0.2:1"))),
        AddressNotAvailable,
        "RDMA address is 10.0.0.1",
    );
    fails(run(two.hosts[0].scope(Connection::connect("10.0.0.2:1"))), Refused, "nothing listens");
    fails(run(two.hosts[0].scope(Connection::connect("10.0.0.9:1"))), Unreachable, "10.0.0.9");
}

#[test]
fn a_host_connects_from_the_nic_that_is_nearest_to_its_peer() {
    run(async {
        let two = Two::new();
        let [near, _] = [0, 1].map(|index| two.hosts[index].add_nic([10, 1, 0, 1 + index as u8]).unwrap());
        let listener = two.hosts[1].scope(Listener::bind("0.0.0.0:7000")).await.unwrap();
        for (address, nic) in [("10.1.0.2:7000", &near), ("10.0.0.2:7000", &two.nics[0])] {
            let connecting = two.hosts[0].scope(Connection::connect(address));
            let (client, (server, _)) = try_join!(connecting, listener.accept()).unwrap();
            assert_eq!(client.resources().context().name(), nic.name());
            carries(&server, &client, b"hello").await;
        }
    });
}

#[test]
fn a_port_that_goes_down_says_so_and_works_again_once_it_is_up() {
    run(async {
        let two = Two::new();
        let (a, _b) = two.connect(&hasty()).await;
        let mut events = a.resources().events();
        two.nics[0].set_port_up(false);
        assert_eq!(events.next().await.unwrap().kind, DeviceEventKind::PortDown);
        fails(a.send(b"lost").await, Unreachable, "RETRY_EXC_ERR");
        fails(two.hosts[0].sync_scope(Resources::open), NoDevice, "every port is down");
        two.nics[0].set_port_up(true);
        assert_eq!(events.next().await.unwrap().kind, DeviceEventKind::PortActive);
        let (a, b) = two.connect(&options()).await;
        carries(&a, &b, b"again").await;
    });
}

#[test]
fn a_removed_device_fails_its_users_and_disconnects_their_peers() {
    run(async {
        let two = Two::new();
        let listener = two.hosts[1].scope(Listener::bind("10.0.0.2:0")).await.unwrap();
        let (a, b) = two.connect(&options()).await;
        let waiting = pending(b.recv());
        two.nics[1].remove();
        fails(waiting.await, DeviceRemoved, two.nics[1].name());
        fails(listener.accept().await, DeviceRemoved, two.nics[1].name());
        fails(a.recv().await, Disconnected, "10.0.0.2");
        fails(Context::open_named(two.nics[1].name()), NoDevice, "no NIC");
        drop((b, listener));
        until(|| two.hosts[1].locked_memory() == 0).await;
    });
}

#[test]
fn a_killed_host_tells_nobody_and_can_start_again() {
    run(async {
        let mut two = Two::new();
        let wildcard = two.hosts[1].scope(Listener::bind("0.0.0.0:0")).await.unwrap();
        let (a, b) = two.connect(&hasty()).await;
        carries(&a, &b, b"alive").await;
        two.hosts[1].kill();
        fails(b.recv().await, DeviceRemoved, "removed");
        fails(wildcard.accept().await, DeviceRemoved, "removed");
        drop(b);
        fails(a.send(b"anybody?").await, Unreachable, "RETRY_EXC_ERR");

        two.hosts[1] = two.network.add_host();
        two.hosts[1].add_nic([10, 0, 0, 2]).unwrap();
        let (a, b) = two.connect(&options()).await;
        carries(&a, &b, b"back").await;
    });
}

#[test]
fn a_disconnection_that_a_cut_has_lost_is_heard_after_the_repair() {
    run(async {
        let two = Two::new();
        let (a, b) = two.connect(&options()).await;
        carries(&b, &a, b"confirmed").await;
        two.link().hold();
        drop(a);
        two.link().cut();
        two.link().repair();
        two.link().release();
        fails(b.recv().await, Disconnected, "10.0.0.1");
    });
}

#[test]
fn the_limit_on_locked_memory_is_one_hosts_and_is_named() {
    let two = Two::new();
    two.hosts[0].set_locked_memory_limit(Some(1 << 20));
    let [limited, free] = two.hosts.each_ref().map(|host| host.sync_scope(Resources::open).unwrap());
    assert_eq!([&limited, &free].map(|each| each.context().locked_memory_limit()), [Some(1 << 20), None]);
    fails(limited.pool().zeroed(1 << 20), OutOfResources, "the locked-memory limit is 1 MiB");
    let (before, _small, _large) = (
        two.hosts[0].locked_memory(),
        limited.pool().zeroed(1 << 19).unwrap(),
        free.pool().zeroed(2 << 20).unwrap(),
    );
    assert!((before + (1 << 19)..=1 << 20).contains(&two.hosts[0].locked_memory()));
}

#[test]
fn a_managed_message_crosses_between_hosts_that_may_each_lock_8_mib() {
    run(async {
        let two = Two::new();
        two.hosts.iter().for_each(|host| host.set_locked_memory_limit(Some(8 << 20)));
        let listener = two.hosts[1].scope(managed::Listener::bind("10.0.0.2:0")).await.unwrap();
        let connecting = two.hosts[0].scope(managed::Connection::connect(listener.local_addr()));
        let (client, (server, _)) = try_join!(connecting, listener.accept()).unwrap();
        let bytes = pattern(5 << 20, 1);
        assert!(try_join!(server.recv(), client.send(&bytes[..])).unwrap().0[..] == bytes);
    });
}

#[test]
fn a_group_reaches_its_members_on_every_host_until_they_leave() {
    run(async {
        let (two, group) = (Two::new(), Ipv4Addr::new(239, 1, 2, 3).into());
        let a = two.hosts[0].scope(DatagramSocket::bind("10.0.0.1:0")).await.unwrap();
        let b = two.hosts[1].scope(DatagramSocket::bind("10.0.0.2:0")).await.unwrap();
        let ours = two.hosts[0].scope(a.join_multicast(group)).await.unwrap();
        let theirs = two.hosts[1].scope(b.join_multicast(group)).await.unwrap();
        a.send_to(b"all", ours.destination()).await.unwrap();
        for member in [&a, &b] {
            let (message, sender) = member.recv_from().await.unwrap();
            assert_eq!((&message[..], sender.id()), (&b"all"[..], a.endpoint().unwrap().id()));
        }
        drop(theirs);
        a.send_to(b"one", ours.destination()).await.unwrap();
        let to_b = two.hosts[0].scope(a.lookup(b.local_addr().unwrap())).await.unwrap();
        a.send_to(b"direct", &to_b).await.unwrap();
        assert_eq!(&b.recv_from().await.unwrap().0[..], b"direct");
    });
}
