//! What an administrator does to a host, and what befalls one, before a program connects.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{join, try_join};
use rdma_async::verbs::{Context, Qos, device_names};
use rdma_async::{Connection, DatagramSocket, ErrorKind, Listener, Options, Resources, ServiceLevel};

use crate::addresses::{add_addresses, may_make, new_device, talk};
use crate::setting::{server_address, start_client_of};
use crate::support::*;

#[test]
fn everything_follows_the_administrators_default_class_unless_it_sets_one() {
    if !may_make("classy") {
        return;
    }
    run(async {
        let device = new_device("classy", &["203.0.113.97"]).await;
        let settings = format!("/sys/kernel/config/rdma_cm/{device}");
        shell(&format!(
            "mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
            mkdir {settings} && echo 106 >{settings}/ports/1/default_roce_tos && rmdir {settings}"
        ));
        for (options, class) in
            [(options(), 106), (options().type_of_service(0), 0), (options().type_of_service(32), 32)]
        {
            let options = options.device(&device);
            let managed = pair_at("203.0.113.97".parse().unwrap(), &options, &options).await;
            for (a, b) in [rc_pair(&options, &options), managed] {
                assert_eq!([a, b].map(|end| end.query().unwrap().path.traffic_class), [class; 2]);
            }
            let socket = DatagramSocket::unbound(&options).unwrap();
            socket
                .send_to(b"ping", &socket.destination(&socket.endpoint().unwrap()).await.unwrap())
                .await
                .unwrap();
            assert_eq!(soon(socket.recv_from()).await.unwrap().1.path.traffic_class, class);
        }
    });
}

#[test]
fn the_service_level_follows_from_the_class_by_the_vlans_map() {
    if !may_make("prio") {
        return;
    }
    run(async {
        let device = new_device("prio", &[]).await;
        // Linux gives a type of service of 104 the priority 2.
        shell("ip link add prio.7 link prio up type vlan id 7 egress-qos-map 2:5");
        add_addresses("prio.7", &["203.0.113.113"]).await;
        let context = Context::open_named(&device).unwrap();
        let level = |class| {
            context
                .complete_qos(&context.default_port().unwrap(), Qos { class, ..Qos::default() })
                .unwrap()
                .service_level
        };
        assert_eq!([level(Some(104)), level(None)], [5, 0].map(|level| ServiceLevel::new(level).ok()));
    });
}

#[test]
fn one_setting_marks_every_packet_of_rails_and_of_managed_connections_in_both_directions() {
    use rdma_async::rails::Rails;
    let _devices = TwoDevices::take();
    let in_class = |raw: Options| raw.type_of_service(104);
    let expected = BTreeSet::from([(TwoDevices::A, 104), (TwoDevices::B, 104)]);
    let over_rails = async {
        let client = Rails::open_with(&rails::patient().devices(["rxea"]).raw(in_class)).unwrap();
        let server = Rails::open_with(&rails::patient().devices(["rxeb"])).unwrap();
        let listener = server.listen((TwoDevices::B, 0)).await.unwrap();
        let (a, _b) = try_join!(client.connect(listener.local_addr()), listener.accept()).unwrap();
        let ((_, ours), (_, theirs)) = (rails::memory(&client, b"ours"), rails::memory(&server, b"...."));
        a.write(&ours, &theirs.descriptor()).await.unwrap();
        a.read(&ours, &theirs.descriptor()).await.unwrap();
    };
    let managed = async {
        let client = managed::options().raw(|raw| in_class(raw).source(TwoDevices::A));
        let (a, b) = managed::pair_at(TwoDevices::B, &client, &managed::options()).await;
        try_join!(a.send("ping"), b.recv(), b.send("pong"), a.recv()).unwrap();
        try_join!(a.close(), b.close()).unwrap();
    };
    assert_eq!([run(sniff(managed)), run(sniff(over_rails))], [expected.clone(), expected]);
}

#[test]
fn a_device_that_is_renamed_while_it_is_open_goes_by_its_new_name() {
    if !crate::rerun::is_behind(&[], "rdma link delete renamed; ip link delete named") {
        return;
    }
    run(async {
        let (old, address) =
            (new_device("named", &["203.0.113.129"]).await, "203.0.113.129".parse().unwrap());
        let before = Resources::builder().device(&old).open().unwrap();
        let _connected = pair_at(address, &options(), &options()).await;
        shell(&format!("rdma dev set {old} name renamed"));

        let context = Context::open_named("Renamed").unwrap();
        assert_eq!(context.name(), "renamed");
        assert!(!context.default_port().unwrap().counters().unwrap().hardware.is_empty());
        assert!(!device_names().unwrap().contains(&old));
        let (a, b) = pair_at(address, &options().device("renamed"), &options_on(&before)).await;
        talk(&a, &b).await;
    });
}

#[test]
fn a_silent_first_address_leaves_time_for_the_second() {
    let _devices = TwoDevices::take();
    run(async {
        // A listener that never accepts is as silent as a host that drops all packets.
        let silent = Listener::bind((TwoDevices::B, 0)).await.unwrap();
        let listener = Listener::bind_with((TwoDevices::B, 0), &options()).await.unwrap();
        let addresses = [silent.local_addr(), listener.local_addr()];
        let hasty = options().source(TwoDevices::A).timeout(Duration::from_secs(4));
        let (client, (server, _)) =
            try_join!(Connection::connect_with(&addresses[..], &hasty), listener.accept()).unwrap();
        assert_eq!((client.peer_addr(), silent.stats().requests), (Some(addresses[1]), 1));
        talk(&client, &server).await;
    });
}

#[test]
fn a_device_that_cannot_reach_the_peer_is_named_with_the_source_address() {
    let _devices = TwoDevices::take();
    let device = Context::open().unwrap();
    let options = Options::new().device(device.name()).timeout(Duration::from_secs(1));
    for peer in [TwoDevices::B, TwoDevices::UNUSED] {
        let error = run(Connection::connect_with((peer, 7000), &options)).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable), "{error:?}");
        let (text, source) = (error.to_string(), format!(" from {}", host()));
        assert!(
            error.device() == Some(device.name()) && text.contains(device.name()) && text.contains(&source),
            "{text}"
        );
    }
}

#[test]
fn a_client_whose_host_has_restarted_connects_though_it_repeats_a_queue_pair_number() {
    if let Some(server) = server_address() {
        return run(async {
            let client = Connection::connect_with(server, &options().source(TwoDevices::A)).await.unwrap();
            client.send(&client.number().get().to_le_bytes()).await.unwrap();
            client.closed().await;
        });
    }
    let devices = TwoDevices::take();
    // A new device numbers its queue pairs from the start, and nothing of the old one's end gets through.
    let restart = async |client: Option<Program>| {
        devices.netem("loss 100%");
        drop(client);
        devices.replace("rxea", TwoDevices::A).await;
    };
    run(async {
        restart(None).await;
        let listener = Listener::bind_with((TwoDevices::B, 0), &options()).await.unwrap();
        let meet = async || {
            let client = start_client_of(listener.local_addr());
            let (server, _) = soon(listener.accept()).await.unwrap();
            let number = u32::from_le_bytes(server.recv().await.unwrap()[..].try_into().unwrap());
            (client, server, number)
        };
        let (client, old, first) = meet().await;
        restart(Some(client)).await;
        assert!(old.close_reason().is_none());
        let (client, new, second) = meet().await;
        assert_eq!(second, first + 1, "the first try must have met the old connection");
        let (closed, _) = join!(new.close(), client.finishes());
        closed.unwrap();
    });
}
