//! Multicast between two devices.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use futures::FutureExt;
use rdma_async::{DatagramSocket, ErrorKind, Resources};

use crate::support::*;

const GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(239, 1, 2, 3));

fn socket_on(device: &str) -> DatagramSocket {
    DatagramSocket::unbound(&options().resources_from(Resources::builder().device(device))).unwrap()
}

#[test]
fn a_group_reaches_its_members_until_they_leave() {
    let _devices = TwoDevices::take();
    run(async {
        let [sender, stays, leaves] = ["rxea", "rxeb", "rxeb"].map(socket_on);
        let group = sender.join_multicast(GROUP).await.unwrap();
        let _stays = stays.join_multicast(GROUP).await.unwrap();
        assert_eq!(stays.join_multicast(GROUP).await.unwrap_err().kind(), ErrorKind::AddressInUse);
        for _ in 0..2 {
            let membership = leaves.join_multicast(GROUP).await.unwrap();
            sender.send_to(b"both", group.destination()).await.unwrap();
            for member in [&stays, &leaves] {
                let (message, from) = member.recv_from().await.unwrap();
                assert_eq!((&message[..], from.path.gid.to_ip()), (&b"both"[..], TwoDevices::A));
            }
            drop(membership);
            sender.send_to(b"one", group.destination()).await.unwrap();
            assert_eq!(&stays.recv_from().await.unwrap().0[..], b"one");
        }
    });
}

#[test]
fn mckey_in_both_roles() {
    let _devices = TwoDevices::take();
    run(async {
        let socket = socket_on("rxeb");
        let group = socket.join_multicast(GROUP).await.unwrap();
        let command = format!("mckey -m {GROUP} -b {}", TwoDevices::A);
        // It would exit without waiting for its sends, which can lose all of them. It prints a line before
        // them, and one after.
        let sender = Program::held_after(&format!("{command} -s"), "joined");
        for _ in 0..10 {
            assert_eq!(soon(socket.recv_from()).await.unwrap().0.len(), 100);
        }
        sender.succeeds();

        // It does not say when it has joined, and exits after ten datagrams.
        let send = async {
            loop {
                socket.send_to(&[0; 100], group.destination()).await.unwrap();
                async_io::Timer::after(Duration::from_millis(20)).await;
            }
        };
        futures::select!(_ = send.fuse() => {}, _ = Program::line(&command).finishes().fuse() => {});
    });
}
