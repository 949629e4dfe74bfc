//! Registering memory, and its descriptors.

use std::io::Write;
use std::sync::Arc;

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rdma_async::rails::{Descriptor, Rails};
use rdma_async::verbs::transport::Rc;
use rdma_async::verbs::{CompletionQueue, QueuePair};
use rdma_async::{Access, ErrorKind, Region, Resources};
use test_support::verbs::rerun_behind;

use crate::counting;
use crate::imitation::needs;
use crate::support::rails::*;
use crate::support::*;

#[test]
fn a_region_that_is_made_in_any_way_can_be_sent_and_then_taken_back() {
    run(async {
        let (a, b) = peers(2).await;
        let (domain, none) = (a.rails.domain(), Access::empty());
        let mut file = std::fs::File::from(memfd_create("rails", MFdFlags::MFD_ALLOW_SEALING).unwrap());
        file.write_all(b"memfd").unwrap();
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK)).unwrap();
        let elsewhere = Resources::open().unwrap();
        let regions = [
            Region::from_vec(domain, b"a vec".to_vec(), none).unwrap(),
            Region::from_boxed_slice(domain, b"a box"[..].into(), none).unwrap(),
            Region::from_shared(domain, Arc::<[u8]>::from(&b"an arc"[..]), 1.., none).unwrap(),
            Region::from_memfd(domain, &file, none).unwrap(),
            Region::from_vec(elsewhere.domain(), b"other".to_vec(), none).unwrap(),
        ];
        let target = Region::from_vec(b.rails.domain(), vec![0; 25], Access::REMOTE_WRITE).unwrap();
        let remote = b.rails.register(&target).unwrap();
        for (index, region) in regions.iter().enumerate() {
            let place = remote.descriptor().slice(5 * index as u64..).unwrap();
            a.peer.write(&a.rails.register(region).unwrap(), &place).await.unwrap();
        }
        let (error, target) = target.into_owner::<Vec<u8>>().unwrap_err().into_parts();
        assert_eq!(error.kind(), ErrorKind::InvalidState);
        drop(remote);
        assert_eq!(target.into_owner::<Vec<u8>>().unwrap(), b"a veca boxn arcmemfdother");
    });
}

#[test]
fn a_deferred_region_has_no_keys_and_its_domain_takes_no_queue_pair() {
    let rails = Rails::open_with(&on_default_device(1)).unwrap();
    let region = Region::anonymous(rails.domain(), 1 << 30, Access::REMOTE_WRITE).unwrap();
    assert!(region.as_raw().is_null());
    let queue = CompletionQueue::new(rails.domain().context()).unwrap();
    let error = QueuePair::<Rc>::builder(rails.domain(), &queue).build().unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("deferred"), "{error}");
}

#[test]
fn memory_above_an_imitated_devices_largest_registration_is_registered_in_parts() {
    needs!(Imitation);
    if !rerun_behind(|| "WITH_RDMA_LARGEST_REGION=200000".into()) {
        return;
    }
    run(async {
        let (a, b) = peers(2).await;
        let data = pattern(700_000, 1);
        let ((_, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; 700_001]));
        assert_eq!(remote.descriptor().to_bytes().len(), 27 + 2 * 4 * 20);
        a.peer.write(&local, &remote.descriptor().slice(1..).unwrap()).await.unwrap();
        assert!(contents(&theirs)[1..] == data);
    });
}

#[test]
fn a_dma_buf_travels_over_imitated_rails_with_relaxed_ordering() {
    needs!(DmaBufs);
    run(async {
        let ((a, b), data) = (peers(2).await, pattern(700_000, 1));
        let region = crate::imitation::dma_buf(a.rails.domain(), &data, Access::empty());
        let before = crate::imitation::thread_count("reg_relaxed");
        let (local, (theirs, remote)) = (a.rails.register(&region).unwrap(), b.memory(&vec![0; 700_000]));
        assert_eq!(crate::imitation::thread_count("reg_relaxed") - before, 4);
        a.peer.write(&local, &remote.descriptor()).await.unwrap();
        assert!(contents(&theirs) == data);
    });
}

/// Two NICs, with parts of 16 and 4 bytes, of which it describes 2 to 18.
fn golden() -> Vec<u8> {
    let key = |address: u64, len: u64, key: u32| {
        [&address.to_be_bytes()[..], &len.to_be_bytes(), &key.to_be_bytes()].concat()
    };
    let header = [&[1][..], &2u64.to_be_bytes(), &18u64.to_be_bytes(), &9u64.to_be_bytes(), &[2, 2]].concat();
    [header, key(100, 16, 1), key(200, 4, 2), key(300, 16, 3), key(400, 4, 4)].concat()
}

#[test]
fn a_descriptor_keeps_its_bytes_also_through_serde() {
    let descriptor = Descriptor::from_bytes(&golden()).unwrap();
    assert_eq!((descriptor.len(), descriptor.to_bytes()), (16, golden()));
    let json = serde_json::to_value(&descriptor).unwrap();
    assert_eq!(json, serde_json::to_value(golden()).unwrap());
    assert_eq!(serde_json::from_value::<Descriptor>(json).unwrap(), descriptor);
    assert!(serde_json::from_str::<Descriptor>("[1, 2]").unwrap_err().to_string().contains("cut short"));
    assert_eq!(descriptor.slice(..17).unwrap_err().kind(), ErrorKind::LimitExceeded);
}

#[test]
fn a_damaged_descriptor_is_refused_with_its_cause() {
    let refused = |bytes: &[u8], cause: &str| {
        let error = Descriptor::from_bytes(bytes).unwrap_err();
        assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(cause), "{error}");
    };
    let changed = |at: usize, byte: u8| {
        let mut bytes = golden();
        bytes[at] = byte;
        bytes
    };
    for len in 0..golden().len() {
        refused(&golden()[..len], "cannot decode a descriptor");
    }
    refused(&changed(0, 2), "format 1");
    refused(&changed(8, 19), "not within");
    refused(&changed(16, 21), "not within");
    refused(&changed(26, 0), "1 to 32 NICs");
    refused(&changed(26, 33), "1 to 32 NICs");
    refused(&changed(42, 0), "do not fit");
    refused(&changed(102, 5), "do not fit");
    refused(&[golden(), vec![1; 20 * 2048]].concat(), "2,048 keys");
}

#[test]
fn no_change_to_a_descriptor_reaches_other_memory_or_costs_a_rail() {
    let mut random = rng();
    run(async {
        let (a, b) = peers(2).await;
        let ((_, local), (theirs, remote)) = (a.memory(b"new"), b.memory(b"old"));
        for at in 17..remote.descriptor().to_bytes().len() {
            let mut bytes = remote.descriptor().to_bytes();
            bytes[at] ^= random.u8(1..);
            if let Ok(damaged) = Descriptor::from_bytes(&bytes) {
                let error = a.peer.write(&local, &damaged).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
            }
        }
        assert_eq!(contents(&theirs), b"old");
        assert!(a.peer.stats().iter().all(|rail| rail.failures == 0));
    });
}

#[test]
fn a_connections_short_batches_reuse_their_memory() {
    // The simulated device allocates for each request, and iWARP registers for some.
    needs!(Kernel, Endpoints);
    let options = options().spin(PATIENCE);
    let (a, b) = rc_pair(&options, &options);
    let source = Region::anonymous(a.resources().domain(), 4096, Access::empty()).unwrap();
    let target = Region::anonymous(b.resources().domain(), 4096, Access::REMOTE_WRITE).unwrap();
    let round = || {
        let mut pages = a.write_pages(64, &source, &[0, 2, 4], target.remote(), &[5, 3, 1]);
        while poll_once(&mut pages).map(Result::unwrap).is_pending() {}
        let mut list = a.write_batch([(source.span(..8).unwrap(), target.remote())]);
        while poll_once(&mut list).map(Result::unwrap).is_pending() {}
    };
    bounded(|| {
        round();
        assert_eq!(counting::allocations_in(|| (0..10).for_each(|_| round())), 0);
    });
}

#[test]
fn memory_that_only_a_transfer_holds_is_free_when_that_ends() {
    run(async {
        let (a, b) = peers(2).await;
        let (_, remote) = b.memory(b"old");
        for _ in 0..20 {
            let region = Region::from_vec(a.rails.domain(), b"new".to_vec(), Access::empty()).unwrap();
            let transfer = a.peer.write(&a.rails.register(&region).unwrap(), &remote.descriptor());
            transfer.await.unwrap();
            assert_eq!(region.into_owner::<Vec<u8>>().unwrap(), b"new");
        }
    });
}

#[test]
fn a_span_is_registered_alone() {
    run(async {
        let (a, b) = peers(2).await;
        let source = Region::from_vec(a.rails.domain(), b"one two three".to_vec(), Access::empty()).unwrap();
        let target =
            Region::from_vec(b.rails.domain(), b"..........".to_vec(), Access::REMOTE_WRITE).unwrap();
        let local = a.rails.register(source.span(4..).unwrap()).unwrap();
        let remote = b.rails.register(target.span(2..7).unwrap()).unwrap();
        assert_eq!((local.len(), remote.len()), (9, 5));
        a.peer.write(&local.slice(4..).unwrap(), &remote.descriptor()).await.unwrap();
        drop(remote);
        assert_eq!(target.into_owner::<Vec<u8>>().unwrap(), b"..three...");
        assert_eq!(a.rails.register(source.span(..0).unwrap()).unwrap_err().kind(), ErrorKind::InvalidInput);
    });
}
