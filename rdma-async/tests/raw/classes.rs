//! Traffic classes, service levels and flow labels.

use futures::try_join;
use rdma_async::verbs::Qos;
use rdma_async::{Connection, DatagramSocket, Endpoint, FlowLabel, Listener, Options, ServiceLevel};

use crate::imitation::{self, Need, has, needs};
use crate::support::*;

fn classes(ends: &(Connection, Connection)) -> [u8; 2] {
    [&ends.0, &ends.1].map(|end| end.query().unwrap().path.traffic_class)
}

fn in_class(class: u8) -> Options {
    options().type_of_service(class)
}

#[test]
fn a_clients_class_is_that_of_both_directions_unless_its_server_has_one() {
    needs!(Roce);
    run(async {
        assert_eq!(classes(&pair_at(host(), &in_class(104), &options()).await), [104, 104]);
        assert_eq!(classes(&pair_at(host(), &in_class(104), &in_class(32)).await), [104, 32]);
    });
}

#[test]
fn by_hand_either_ends_class_reaches_the_other_in_its_endpoint() {
    needs!(Roce);
    let ends =
        (Connection::unconnected(&options()).unwrap(), Connection::unconnected(&in_class(104)).unwrap());
    let sent = |end: &Connection| Endpoint::from_bytes(&end.endpoint().unwrap().to_bytes()).unwrap();
    ends.0.connect_to(&sent(&ends.1)).unwrap();
    ends.1.connect_to(&sent(&ends.0)).unwrap();
    assert_eq!(classes(&ends), [104, 104]);
    assert_eq!(uc_pair_class(), has(Need::Uc).then_some(72));
}

fn uc_pair_class() -> Option<u8> {
    has(Need::Uc).then(|| uc_pair(&options(), &in_class(72)).0.query().unwrap().path.traffic_class)
}

#[test]
fn the_level_and_the_label_apply_however_it_is_connected() {
    needs!(Endpoints);
    let (level, label) = (ServiceLevel::new(5).unwrap(), FlowLabel::new(0xabcde).unwrap());
    let options = in_class(104).service_level(level).flow_label(label);
    for (a, b) in [rc_pair(&options, &options), run(pair(&options))] {
        for path in [a, b].map(|end| end.query().unwrap().path) {
            // Soft-RoCE does not tell the level, and within an InfiniBand subnet there is no header for the label.
            assert!(path.service_level == level || has(Need::SoftRoce), "{path:?}");
            assert!(path.flow_label == label || !has(Need::Roce), "{path:?}");
        }
    }
}

#[test]
fn a_datagram_travels_in_its_sockets_class_and_an_answer_in_that_of_the_datagram() {
    needs!(Ud, Roce);
    run(async {
        let server = DatagramSocket::bind_with((host(), 0), &options()).await.unwrap();
        let client = DatagramSocket::unbound(&in_class(104)).unwrap();
        let ways = try_join!(client.lookup(server.local_addr().unwrap()), async {
            client.destination(&server.endpoint()?).await
        });
        for way in <[_; 2]>::from(ways.unwrap()) {
            client.send_to(b"ping", &way).await.unwrap();
            let (_, sender) = server.recv_from().await.unwrap();
            server.send_to(b"pong", &server.destination(&sender).await.unwrap()).await.unwrap();
            let (_, answerer) = client.recv_from().await.unwrap();
            // A NIC sets the bits for ECN itself.
            assert_eq!([sender, answerer].map(|end| end.path.traffic_class >> 2), [26; 2]);
        }
    });
}

#[test]
fn a_connection_by_hand_has_the_class_that_the_connection_manager_would_give_it() {
    needs!(Roce);
    let ends = rc_pair(&options(), &options());
    let resources = ends.0.resources();
    let default = resources.context().complete_qos(resources.port(), Qos::default()).unwrap().class;
    assert_eq!([classes(&ends), classes(&run(pair(&options())))], [[default.unwrap_or(0); 2]; 2]);
    assert_eq!(default.is_some(), has(Need::Kernel));
}

/// That is the only way in which an iWARP server's connections get one.
#[test]
fn a_listener_sets_its_class_on_its_id_before_it_listens() {
    needs!(Imitation);
    if !is_own_process() {
        return;
    }
    run(Listener::bind_with((host(), 0), &in_class(104))).unwrap();
    assert_eq!(imitation::count("listen_in_class"), 1);
}
