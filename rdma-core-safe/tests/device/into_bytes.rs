//! Buffers as `Bytes`.

use bytes::Bytes;
use rdma_core_safe::*;

use crate::support::*;

#[test]
fn a_message_becomes_bytes_with_no_copy_and_returns_to_its_pool_with_the_last_slice() {
    let rig = Rig::new();
    let (a, b) = rig.pair();
    b.post_receive(rig.zeros(4096), 0).unwrap();
    succeed(&a, Request::send(rig.bytes(&pattern(2048))));

    let arrived = received(&b).into_buffer().unwrap();
    let start = arrived.as_ptr();
    let bytes = Bytes::from(arrived);
    assert_eq!((bytes.as_ptr(), bytes.len()), (start, 2048));
    let body = bytes.slice(4..);
    drop(bytes);
    assert_eq!((rig.lent(), &body[..]), (4096, &pattern(2048)[4..]));
    drop(body);
    assert_eq!(rig.lent(), 0);
}

#[test]
fn a_shared_buffer_cannot_be_thawed_while_bytes_view_it() {
    let shared = Rig::new().bytes(b"key=value").freeze();
    let value = Bytes::from(shared.slice(4..));
    assert_eq!((&value[..], value.as_ptr()), (&b"value"[..], shared[4..].as_ptr()));
    let (_, shared) = shared.thaw().unwrap_err().into_parts();
    drop(value);
    assert_eq!(&shared.thaw().unwrap()[..], b"key=value");
}
