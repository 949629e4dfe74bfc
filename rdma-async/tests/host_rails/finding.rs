//! Finding the NICs and the rails, and the limits of each.

use std::net::IpAddr;
use std::time::Duration;

use rdma_async::rails::{Options, Peer, RailState, Rails};
use rdma_async::{Access, ErrorKind, Region};
use test_support::connections::rails::*;
use test_support::connections::{contents, pattern, run, until};

use crate::{Machine, Two, impatient};

/// Each rail that is up, as its NIC's place on `machine` and the subnet of the peer's.
fn pairs(machine: &Machine, peer: &Peer) -> Vec<(usize, u8)> {
    let up = peer.stats().into_iter().filter(|rail| rail.state == RailState::Up);
    let pair = |device: &str, peer| match peer {
        IpAddr::V4(peer) => {
            (machine.nics.iter().position(|nic| nic.name() == device).unwrap(), peer.octets()[2])
        }
        IpAddr::V6(_) => unreachable!(),
    };
    up.map(|rail| pair(&rail.device, rail.peer)).collect()
}

#[test]
fn every_nic_of_either_end_gets_a_rail_and_those_of_one_subnet_are_paired() {
    run(async {
        let cases = [
            (4, 4, vec![(0, 0), (1, 1), (2, 2), (3, 3)]),
            (4, 2, vec![(0, 0), (1, 1), (2, 1), (3, 0)]),
            (1, 3, vec![(0, 0), (0, 1), (0, 2)]),
        ];
        for (ours, theirs, expected) in cases {
            let two = Two::new(ours, theirs);
            let (a, _b) = two.join(&patient(), expected.len()).await;
            assert_eq!(pairs(&two.client, &a.peer), expected);
        }
        let mut two = Two::new(3, 3);
        two.client.nics.reverse();
        let (a, _b) = two.join(&patient(), 3).await;
        assert_eq!(pairs(&two.client, &a.peer), [(0, 2), (1, 1), (2, 0)]);
    });
}

#[test]
fn nics_whose_likeliest_partners_are_out_of_reach_find_others_and_the_first_when_they_return() {
    run(async {
        let two = Two::new(2, 2);
        let cut = [two.link(0, 0), two.link(1, 1)];
        cut.iter().for_each(|link| link.cut());
        let (a, b) = two.join(&impatient().timeout(Duration::from_secs(9)), 2).await;
        assert_eq!(pairs(&two.client, &a.peer), [(0, 1), (1, 0)]);
        let down = &a.peer.stats()[0];
        assert!(down.state == RailState::Down && down.last_error.is_some(), "{down:?}");
        let json = serde_json::to_value(down).unwrap();
        assert!(
            json["state"] == "Down" && json["peer"] == "10.0.0.2" && json["last_error"].is_string(),
            "{json}"
        );
        a.peer.send("across").await.unwrap();
        assert_eq!(b.peer.recv().await.unwrap(), b"across");

        cut[0].repair();
        until(|| pairs(&two.client, &a.peer).contains(&(0, 0))).await;
    });
}

#[test]
fn a_nic_that_is_down_is_left_out_unless_it_was_named() {
    let two = Two::new(3, 1);
    let Machine { host, nics } = &two.client;
    nics[1].set_port_up(false);
    let rails = host.sync_scope(Rails::open).unwrap();
    let mut expected = [nics[0].name(), nics[2].name()];
    expected.sort();
    assert_eq!(Vec::from_iter(rails.devices()), expected);

    let named = Options::new().devices([nics[0].name(), nics[1].name()]);
    assert_eq!(host.sync_scope(|| Rails::open_with(&named)).unwrap_err().device(), Some(nics[1].name()));
    nics.iter().for_each(|nic| nic.set_port_up(false));
    assert_eq!(host.sync_scope(Rails::open).unwrap_err().kind(), ErrorKind::NoDevice);
}

#[test]
fn a_host_with_only_ipv6_works() {
    run(async {
        let network = Two::new(0, 0).network;
        let [client, server] = [1, 2].map(|number| {
            let host = network.add_host();
            for subnet in 0..2 {
                host.add_nic([0xfd00, 0, 0, subnet, 0, 0, 0, number]).unwrap();
            }
            (host.sync_scope(|| Rails::open_with(&patient())).unwrap(), host)
        });
        let listener = server.1.scope(server.0.listen("[::]:7000")).await.unwrap();
        let (a, _b) =
            futures::try_join!(client.1.scope(client.0.connect("[fd00::2]:7000")), listener.accept())
                .unwrap();
        all_up(&a, 2).await;
    });
}

#[test]
fn memory_above_the_largest_registration_works_though_the_ends_cut_it_differently() {
    run(async {
        let two = Two::new(2, 2);
        two.client.nics[1].set_max_region_len(300_000);
        two.server.nics[0].set_max_region_len(170_001);
        let (a, b) = two.join(&patient(), 2).await;
        let data = pattern(1 << 20, 1);
        let ((ours, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; 1 << 20]));
        let (forward, backward) = (Vec::from_iter(0..256), Vec::from_iter((0..256).rev()));
        a.peer.write_pages(4096, &local, &forward, &remote.descriptor(), &backward).await.unwrap();
        let reversed = Vec::from_iter(data.rchunks(4096).flatten().copied());
        assert!(contents(&theirs) == reversed);
        a.peer.read(&local.slice(5..).unwrap(), &remote.descriptor()).await.unwrap();
        assert!(contents(&ours)[5..] == reversed[..(1 << 20) - 5]);

        let vast = Region::anonymous(b.rails.domain(), 1025 * 170_001, Access::empty()).unwrap();
        let error = b.rails.register(&vast).unwrap_err();
        assert!(
            error.kind() == ErrorKind::LimitExceeded && error.to_string().contains("2050 keys"),
            "{error}"
        );
    });
}

#[test]
fn a_registration_that_exceeds_the_lock_limit_leaves_nothing_and_a_full_limit_stops_no_message() {
    run(async {
        let two = Two::new(4, 4);
        let host = &two.client.host;
        host.set_locked_memory_limit(Some(8 << 20));
        let (a, b) = two.join(&patient(), 4).await;
        let large = Region::from_vec(a.rails.domain(), vec![7; 2 << 20], Access::empty()).unwrap();
        assert_eq!(a.rails.register(&large).unwrap_err().kind(), ErrorKind::OutOfResources);
        assert_eq!(a.rails.register(large.span(1 << 20..).unwrap()).unwrap().len(), 1 << 20);
        assert!(large.into_owner::<Vec<u8>>().unwrap() == vec![7; 2 << 20]);

        let data = pattern(1 << 20, 1);
        let ((_, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; 1 << 20]));
        host.set_locked_memory_limit(Some(0));
        futures::try_join!(
            a.peer.write(&local, &remote.descriptor()),
            a.peer.send(&data),
            b.peer.send(&data)
        )
        .unwrap();
        assert!(
            contents(&theirs) == data
                && b.peer.recv().await.unwrap() == data
                && a.peer.recv().await.unwrap() == data
        );
        assert!(a.peer.stats().iter().all(|rail| rail.failures == 0));
    });
}

#[test]
fn dropping_every_handle_frees_all_at_both_ends() {
    run(async {
        let two = Two::new(2, 3);
        let (a, b) = two.join(&impatient(), 3).await;
        let memories = (a.memory(b"ab"), b.memory(b".."));
        let expected = b.peer.expect().unwrap();
        two.link(0, 0).hold();
        let mut transfer = a.peer.write(&memories.0.1, &memories.1.1.descriptor()).ticket(expected.ticket());
        let _ = futures::poll!(&mut transfer);
        drop((a, b, memories, expected, transfer));
        until(|| two.client.host.locked_memory() == 0 && two.server.host.locked_memory() == 0).await;
    });
}
