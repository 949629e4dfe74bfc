//! Bad input fails that call with its cause, and nothing else.

use std::time::Duration;

use rdma_async::ErrorKind::*;
use rdma_async::rails::{Options, Rails};
use rdma_async::{Access, Listener, PageLayout, Region, managed};
use test_support::verbs::fails;

use crate::support::rails::*;
use crate::support::*;

#[test]
#[expect(clippy::reversed_empty_ranges)]
fn a_transfer_is_checked_before_anything_moves() {
    run(async {
        let (a, b) = peers(2).await;
        let ((_, local), (theirs, remote)) = (a.memory(&[1; 64]), b.memory(&[0; 32]));
        let (peer, remote_memory, remote) = (&a.peer, &remote, remote.descriptor());
        fails(peer.write(&local, &remote).await, LimitExceeded, "out of bounds");
        fails(peer.write_batch(&local, &remote, [(0..1, 0), (60..65, 0)]).await, LimitExceeded, "entry 1");
        fails(peer.write_batch(&local, &remote, [(0..1, u64::MAX)]).await, LimitExceeded, "entry 0");
        fails(peer.write_batch(&local, &remote, [(2..1, 0)]).await, LimitExceeded, "entry 0");
        fails(peer.write_pages(16, &local, &[0, 1], &remote, &[0, 2]).await, LimitExceeded, "remote page 2");
        fails(peer.read_pages(16, &local, &[u32::MAX], &remote, &[0]).await, LimitExceeded, "local page");
        fails(peer.write_pages(16, &local, &[0], &remote, &[]).await, InvalidInput, "cannot pair");
        fails(peer.write_pages(0, &local, &[], &remote, &[]).await, InvalidInput, "cannot pair");
        let overlapping = PageLayout::new(16).remote_stride(8);
        fails(peer.write_pages(overlapping, &local, &[0], &remote, &[0]).await, InvalidInput, "overlap");

        let half = local.slice(..32).unwrap();
        fails(peer.write(&half, &remote).notice([0; 4097]).await, LimitExceeded, "notice of 4097 bytes");
        fails(peer.send(vec![0; (1 << 20) + 1]).await, LimitExceeded, "message of 1048577 bytes");
        fails(peer.write(remote_memory, &remote).await, InvalidInput, "other rails");
        fails(peer.write(&half, &local.descriptor()).await, PermissionDenied, "another peer's");

        let private =
            b.rails.register(&Region::anonymous(b.rails.domain(), 64, Access::empty()).unwrap()).unwrap();
        fails(peer.write(&local, &private.descriptor()).await, PermissionDenied, "lacks REMOTE_WRITE");
        fails(peer.read(&local, &private.descriptor()).await, PermissionDenied, "lacks REMOTE_READ");
        let frozen =
            Region::from_shared(a.rails.domain(), std::sync::Arc::new([0; 8]), .., Access::empty()).unwrap();
        fails(peer.read(&a.rails.register(&frozen).unwrap(), &remote).await, InvalidInput, "LOCAL_WRITE");

        assert_eq!(contents(&theirs), [0; 32]);
        peer.write(&half, &remote).notice([7; 4096]).await.unwrap();
        assert_eq!(b.peer.recv().await.unwrap(), [7; 4096]);
        assert!(peer.stats().iter().all(|rail| rail.failures == 0));
    });
}

#[test]
fn memory_that_the_peer_has_dropped_fails_its_own_transfer_and_no_other() {
    run(async {
        let (a, b) = peers(2).await;
        let data = pattern(256 << 10, 1);
        let local = a
            .rails
            .register(&Region::from_vec(a.rails.domain(), data.clone(), Access::empty()).unwrap())
            .unwrap();
        let [dropped, unused, kept] = [(); 3].map(|()| {
            let region = Region::anonymous(b.rails.domain(), data.len(), Access::REMOTE_WRITE).unwrap();
            (b.rails.register(&region).unwrap(), region)
        });
        let descriptors = [&dropped, &unused, &kept].map(|(memory, _)| memory.descriptor());
        a.peer.write(&local, &descriptors[0]).await.unwrap();
        drop((dropped, unused));

        fails(a.peer.write(&local, &descriptors[1]).await, PermissionDenied, "was dropped");
        assert!(a.peer.stats().iter().all(|rail| rail.failures == 0));
        // The peer has vouched for this one, so only a rail's failure tells.
        let (stale, sound) =
            futures::join!(a.peer.write(&local, &descriptors[0]), a.peer.write(&local, &descriptors[2]));
        fails(stale, PermissionDenied, "was dropped");
        sound.unwrap();
        assert!(contents(&kept.1) == data);
        all_up(&a.peer, 2).await;
    });
}

#[test]
fn the_expected_transfers_have_a_limit() {
    run(async {
        let (a, _b) = peers(1).await;
        let mut all = Vec::from_iter((0..1 << 16).map(|_| a.peer.expect().unwrap()));
        fails(a.peer.expect(), LimitExceeded, "65536");
        all.pop().unwrap().cancel().await.unwrap();
        all.push(a.peer.expect().unwrap());
    });
}

#[test]
fn options_that_cannot_work_are_refused_on_opening() {
    let open = |options: Options| Rails::open_with(&options);
    fails(open(Options::new().devices(["nonesuch"])), NoDevice, "nonesuch");
    fails(open(on_default_device(33)), LimitExceeded, "the limit is 32");
    fails(open(Options::new().stall_timeout(Duration::ZERO)), InvalidInput, "at least 1 ms");
    fails(open(Options::new().timeout(Duration::from_secs(1))), InvalidInput, "twice that");
    fails(open(Options::new().timeout(Duration::MAX)), InvalidInput, "a day");
    assert!(
        open(Options::new().near("ffff:ff:1f.7".parse().unwrap()))
            .unwrap_err()
            .to_string()
            .contains("ffff:ff:1f.7")
    );
}

#[test]
fn other_protocols_and_versions_are_refused_by_name() {
    run(async {
        let rails = Rails::open_with(&on_default_device(1)).unwrap();
        let listener = rails.listen((host(), 0)).await.unwrap();
        let connect = async |hello: &[u8]| {
            rdma_async::Connection::connect_with(listener.local_addr(), &options().private_data(hello)).await
        };
        fails(connect(b"").await, Rejected, "only one end speaks the rails");
        fails(connect(b"rdmarl\0\x02").await, Rejected, "version 2 of rails, and the other version 1");

        let raw = Listener::bind((host(), 0)).await.unwrap();
        let (result, _accepted) = futures::join!(rails.connect(raw.local_addr()), raw.accept());
        fails(result, Protocol, "only one end speaks the rails");
        let managed = managed::Listener::bind((host(), 0)).await.unwrap();
        let accepting = Box::pin(managed.accept());
        let connecting = Box::pin(rails.connect(managed.local_addr()));
        let futures::future::Either::Left((result, _)) = futures::future::select(connecting, accepting).await
        else {
            panic!("a managed listener has accepted rails");
        };
        fails(result, Rejected, "managed");

        let address = listener.local_addr();
        drop(listener);
        fails(rails.connect(address).await, Refused, "");
    });
}
