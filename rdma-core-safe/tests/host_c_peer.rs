//! Against a C program, which is built here because compiling in the guest is slow.

use rdma_core_safe::Request;
use test_support::verbs::*;

const PEER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/peer");

#[test]
fn immediates_travel_in_network_byte_order() {
    test_support::needs!(Kernel);
    if !rerun_behind(|| {
        shell(&format!("cc -o '{PEER}' tests/c_peer.c -libverbs"));
        "../ci/with-rdma".into()
    }) {
        return;
    }
    let rig = Rig::new();
    let end = rig.datagram(rig.builder(), KEY);
    end.post_receive(rig.zeros(64), 0).unwrap();
    let (device, gid, number) = (rig.context.name(), rig.port.gid().unwrap().index, end.number().get());
    let command = format!("'{PEER}' {device} {gid} {number} {}", KEY.0);
    let peer = std::thread::spawn(move || shell(&command));
    let message = received(&end);
    assert_eq!(message.immediate(), Some(0x0102_0304));
    succeed(
        &end,
        Request::send_to(b"", &rig.destination(&message.sender(KEY).unwrap())).immediate(0x0102_0304),
    );
    assert_eq!(peer.join().unwrap(), "01020304");
}
