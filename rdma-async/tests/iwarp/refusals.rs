//! What the transport lacks is refused before anything is posted, and a program can ask first.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rdma_async::transport::Uc;
use rdma_async::*;

use crate::rig::fails;
use crate::rig::stub::Stub;
use crate::support::*;

#[test]
fn the_device_says_what_it_lacks() {
    needs_delayed_iwarp!();
    let resources = Resources::open().unwrap();
    let (device, quirks) = (resources.context().attributes(), resources.context().quirks());
    assert!(device.iwarp_transport && !device.infiniband_transport && !device.atomics);
    assert!(!quirks.carries_immediates() && !quirks.fences_by_access() && !quirks.reuses_queue_pairs());
    assert!(quirks.needs_connection_manager() && quirks.client_speaks_first());
    assert_eq!(
        resources.port().ips()[..2],
        ["203.0.113.1", "2001:db8:1::1"].map(|ip| ip.parse::<std::net::IpAddr>().unwrap())
    );

    fails(Connection::<Uc>::unconnected(&options()), ErrorKind::Unsupported, "UC on siw0");
    fails(DatagramSocket::unbound(&options()), ErrorKind::Unsupported, "UD on siw0");
    let unconnected: Connection = Connection::unconnected(&options()).unwrap();
    fails(unconnected.endpoint(), ErrorKind::Unsupported, "use the connection manager");
    let path = verbs::Path::new(verbs::Lid(0), resources.port().gid().unwrap().gid);
    let by_hand = unconnected.connect_to(&Endpoint::new(path, unconnected.number()));
    fails(by_hand, ErrorKind::Unsupported, "use the connection manager");
}

#[test]
fn nothing_is_posted_and_the_connection_lives() {
    needs_delayed_iwarp!();
    run(async {
        let resources = Resources::open().unwrap();
        let (stub, posts) = (Stub::new(resources.context()), Arc::new(AtomicUsize::new(0)));
        let count = posts.clone();
        stub.on_post_send(move |post| {
            count.fetch_add(1, SeqCst);
            post.forward()
        });
        let (a, b) = pair_at(host(), &options_on(&resources).send_segments(2), &options()).await;
        let memory = b.resources().expose(b.pool().zeroed(64).unwrap(), Access::REMOTE).unwrap();
        let (remote, word) = (memory.remote(), || a.pool().zeroed(8).unwrap());
        let region = Region::anonymous(resources.domain(), 64, Access::empty()).unwrap();

        let (error, buffer) = a.send(word()).immediate(1).await.unwrap_err().into_parts();
        assert!(buffer.is_some());
        for (result, words) in [
            (Err(error), "immediates"),
            (a.write(b"word", remote).immediate(1).await, "immediates"),
            (a.send(b"word").immediate(1).unsignalled().await, "immediates"),
            (a.write_batch([((&region).into(), remote)]).immediate(1).await, "immediates"),
            (a.count_immediates(1).map(drop), "immediates"),
            (a.fetch_and_add(remote, 1).await.map(drop), "atomics"),
            (a.compare_and_swap(remote, 0, 1).await.map(drop), "atomics"),
            (a.modify(Transition::rts_to_rts().access(Access::empty())), "revoke the memory"),
            (a.modify(Transition::rts_to_sqd()), "draining"),
        ] {
            fails(result, ErrorKind::Unsupported, words);
        }
        fails(a.read(word().chain(word()), remote).await, ErrorKind::LimitExceeded, "the limit is 1");
        assert_eq!(posts.load(SeqCst), 0);
        assert_eq!(&futures::try_join!(a.send(b"alive"), b.recv()).unwrap().1[..], b"alive");
    });
}

#[test]
fn a_class_a_level_or_a_label_that_no_packet_would_carry_is_refused() {
    needs_delayed_iwarp!();
    run(async {
        let listener = Listener::bind_with((host(), 0), &options()).await.unwrap();
        let in_class = options().type_of_service(104);
        fails(
            Listener::bind_with((host(), 0), &in_class).await,
            ErrorKind::Unsupported,
            "type of service on siw0",
        );
        let level = options().service_level(ServiceLevel::new(3).unwrap());
        for options in [in_class, level, options().flow_label(FlowLabel::new(7).unwrap())] {
            fails(
                Connection::connect_with(listener.local_addr(), &options).await,
                ErrorKind::Unsupported,
                "on siw0",
            );
        }
        assert_eq!(listener.stats().requests, 0);
    });
}
