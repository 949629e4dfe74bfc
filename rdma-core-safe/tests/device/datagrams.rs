//! UD.

use rdma_core_safe::transport::Ud;
use rdma_core_safe::*;

use crate::imitation::needs;
use crate::support::*;

fn two(rig: &Rig) -> (End<Ud>, End<Ud>, Destination) {
    let (a, b) = (rig.datagram(rig.builder(), KEY), rig.datagram(rig.builder(), KEY));
    let to_b = rig.destination(&b.endpoint().unwrap());
    (a, b, to_b)
}

#[test]
fn payloads_up_to_the_mtu_arrive_without_the_header() {
    needs!(Ud);
    let rig = Rig::new();
    let ((a, b, to_b), mtu) = (two(&rig), rig.port.mtu().bytes());
    for len in [0, 1, mtu] {
        b.post_receive(rig.zeros(Ud::HEADER_LEN + len), 0).unwrap();
        succeed(&a, Request::send_to(rig.bytes(&pattern(len)), &to_b).immediate(4));
        let message = received(&b);
        assert_eq!((message.received_len(), message.immediate()), (Some(len), Some(4)));
        assert_eq!(payload(message), pattern(len));
    }
    let oversize = Request::send_to(rig.zeros(mtu + 1), &to_b);
    fails(a.post_send(oversize, 0), ErrorKind::LimitExceeded, &format!("limit is {mtu}"));
    fails(b.post_receive(rig.zeros(39), 0), ErrorKind::InvalidInput, "40 bytes");
    let foreign = Rig::new().destination(to_b.endpoint());
    fails(
        a.post_send(Request::send_to(b"", &foreign), 0),
        ErrorKind::InvalidInput,
        "another protection domain",
    );
}

#[test]
fn a_sender_can_be_answered_over_either_ip_version() {
    needs!(Ud, Roce);
    let mut rig = Rig::new();
    // The first GID is made from the MAC address, for each version of RoCE, and the interface need not have that address.
    let (first, own) = (rig.port.gids()[0].gid, rig.port.ips());
    let is_usable = |entry: &GidEntry| entry.gid != first && own.contains(&entry.gid.to_ip());
    for entry in rig.port.gids().to_vec().into_iter().filter(is_usable) {
        rig.port = rig.port.with_gid_index(entry.index).unwrap();
        let (a, b, to_b) = two(&rig);
        // Leftovers in the header's room must not be taken for a header.
        [&a, &b].iter().for_each(|end| end.post_receive(rig.bytes(&[0x66; 64]), 0).unwrap());
        succeed(&a, Request::send_to(b"ping", &to_b));
        let sender = received(&b).sender(KEY).unwrap();
        assert_eq!((sender.path.gid, sender.queue_pair), (entry.gid, a.number()));
        let answer = Request::send_to(b"pong", &rig.destination(&sender));
        succeed(&b, answer);
        assert_eq!(payload(received(&a)), b"pong");
    }
}

#[test]
fn a_wrong_queue_key_is_dropped() {
    needs!(Ud);
    let rig = Rig::new();
    let (a, b, to_b) = two(&rig);
    let mut wrong = *to_b.endpoint();
    wrong.queue_key = QueueKey(1);
    b.post_receive(rig.zeros(64), 0).unwrap();
    succeed(&a, Request::send_to(b"wrong", &rig.destination(&wrong)));
    succeed(&a, Request::send_to(b"right", &to_b));
    assert_eq!(payload(received(&b)), b"right");
}

#[test]
fn a_held_send_keeps_its_destination_alive() {
    needs!(Ud, Drain);
    let rig = Rig::new();
    let (a, b, to_b) = two(&rig);
    b.post_receive(rig.zeros(64), 0).unwrap();
    a.modify(Transition::rts_to_sqd()).unwrap();
    until(|| !a.query().unwrap().draining);
    a.post_send(Request::send_to(b"held", &to_b), 0).unwrap();
    drop(to_b);
    a.modify(Transition::sqd_to_rts()).unwrap();
    take(a.send_completions(), 1)[0].result().unwrap();
    assert_eq!(payload(received(&b)), b"held");
}

#[test]
fn a_chain_receives_the_payload_apart_from_the_header() {
    needs!(Ud);
    let rig = Rig::new();
    let end = rig.datagram(rig.builder().receive_segments(2), KEY);
    let sender = rig.datagram(rig.builder(), KEY);
    end.post_receive(rig.zeros(Ud::HEADER_LEN).chain(rig.zeros(8)), 0).unwrap();
    succeed(&sender, Request::send_to(b"apart", &rig.destination(&end.endpoint().unwrap())));
    let mut header = received(&end).into_buffer().unwrap();
    assert_eq!((header.len(), &header.unchain().unwrap()[..]), (0, &b"apart"[..]));
}

#[test]
fn a_datagram_that_has_given_up_its_destination_is_refused() {
    use rdma_core_safe::internal::RequestExt;
    needs!(Ud);
    let rig = Rig::new();
    let (a, _b, to_b) = two(&rig);
    let mut request = Request::send_to(rig.bytes(b"once"), &to_b);
    drop(request.take_owned());
    fails(a.post_send(request, 0), ErrorKind::InvalidInput, "twice");
}
