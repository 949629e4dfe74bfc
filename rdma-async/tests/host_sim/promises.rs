//! Promises of the library, each with its packet placed where a break would show.

use rdma_async::ErrorKind::PermissionDenied;
use rdma_async::verbs::{Access, RemoteRegion};
use rdma_async::{Options, Resources};
use test_support::connections::*;
use test_support::stub::Stub;
use test_support::verbs::{contents, fails};

use crate::Two;

#[test]
fn the_buffer_of_a_dropped_send_is_not_reused_before_the_device_has_read_it() {
    run(async {
        let two = Two::new();
        let ((a, b), bytes) = (two.connect(&options()).await, pattern(1000, 1));
        two.link().hold();
        drop(pending(a.send(a.pool().copy_from(&bytes).unwrap()).into_future()));
        let _others = [(); 64].map(|()| a.pool().copy_from(&[0xee; 1000]).unwrap());
        two.link().release();
        assert!(b.recv().await.unwrap()[..] == bytes);
    });
}

#[test]
fn a_completion_that_comes_just_before_the_arming_wakes_its_task() {
    run(async {
        let two = Two::new();
        let resources = two.hosts[0].sync_scope(Resources::open).unwrap();
        let (stub, link) = (Stub::new(resources.context()), two.link());
        let theirs = two.hosts[1].sync_scope(Resources::open).unwrap();
        let (a, _b) = rc_pair_by_hand(&options_on(&resources), &Options::new().resources(&theirs));
        link.hold();
        stub.on_arm(move |arm| {
            link.pass(1);
            arm.forward()
        });
        soon(a.write(b"", RemoteRegion::default()).into_future()).await.unwrap();
    });
}

#[test]
fn a_write_that_is_on_its_way_when_its_key_is_revoked_never_lands() {
    run(async {
        let two = Two::new();
        let (a, b) = two.connect(&options()).await;
        let exposed = b.resources().expose(b.pool().zeroed(4).unwrap(), Access::REMOTE).unwrap();
        a.write(b"mine", exposed.remote()).await.unwrap();
        assert_eq!(contents(&exposed), b"mine");
        two.link().hold();
        let late = pending(a.write(b"late", exposed.remote()).into_future());
        let revoked = exposed.revoke().unwrap();
        two.link().release();
        assert_eq!(&revoked[..], b"mine");
        fails(late.await, PermissionDenied, "REM_ACCESS_ERR");
    });
}

#[test]
fn a_read_whose_answer_is_late_does_not_see_the_next_write_unless_that_may_overtake() {
    run(async {
        for (overtakes, expected) in [(false, b"old"), (true, b"new")] {
            let two = Two::new();
            let (a, b) = two.connect(&options().overtake_reads(overtakes)).await;
            let memory = b.resources().expose(b.pool().copy_from(b"old").unwrap(), Access::REMOTE).unwrap();
            two.back().hold();
            let read = pending(a.read(a.pool().zeroed(3).unwrap(), memory.remote()));
            let write = pending(a.write(b"new", memory.remote()));
            two.forth().hold();
            two.forth().release();
            two.back().release();
            assert_eq!(&read.await.unwrap()[..], expected);
            write.await.unwrap();
        }
    });
}
