//! A buffer as a `BufMut`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::BufMut;
use rdma_core_safe::*;

use crate::support::*;

#[test]
fn what_is_put_follows_the_selection_and_is_sent() {
    let rig = Rig::new();
    let ((a, b), mut buffer) = (rig.pair(), rig.bytes(b"0123456789"));
    buffer.select(2..4);
    assert_eq!((buffer.remaining_mut(), buffer.chunk_mut().len()), (6, 6));
    buffer.put_u16(0x4142);
    buffer.put(&b"rest"[..]);
    assert_eq!((buffer.selection(), buffer.remaining_mut(), buffer.chunk_mut().len()), (2..10, 0, 0));

    b.post_receive(rig.zeros(16), 0).unwrap();
    succeed(&a, Request::send(buffer));
    assert_eq!(payload(received(&b)), b"23ABrest");
}

#[test]
fn going_past_the_capacity_panics_and_changes_nothing() {
    let mut buffer = Rig::new().bytes(b"abcd");
    buffer.select(..2);
    assert!(catch_unwind(AssertUnwindSafe(|| buffer.put_slice(b"xyz"))).is_err());
    for count in [3, usize::MAX] {
        // SAFETY: all of a buffer is initialised, and it checks the count.
        assert!(catch_unwind(AssertUnwindSafe(|| unsafe { buffer.advance_mut(count) })).is_err());
    }
    assert_eq!(buffer.selection(), 0..2);
    buffer.select(..);
    assert_eq!(&buffer[..], b"abcd");
}
