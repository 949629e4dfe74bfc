//! No message gets a remote key, and none is registered for. The counts are the whole process's.

use std::sync::{Arc, Mutex};

use futures::try_join;
use rdma_async::{Access, Region, Resources};
use rdma_sys::ibv_wr_opcode::IBV_WR_SEND;
use test_support::stub::Stub;

use crate::imitation::{self, needs};
use crate::support::managed::{options, options_from, pair};
use crate::support::*;
use crate::{KIB, region};

const LENS: [usize; 4] = [64, 4 * KIB, 20 * KIB, 300 * KIB];

#[test]
fn every_message_travels_by_send() {
    run(async {
        let (resources, opcodes) = (Resources::open().unwrap(), Arc::new(Mutex::new(Vec::new())));
        let (stub, record) = (Stub::new(resources.context()), opcodes.clone());
        stub.on_post_send(move |post| {
            record.lock().unwrap().extend(post.requests().map(|request| request.opcode));
            post.forward()
        });
        let (a, b) = pair(&options_from(options_on(&resources))).await;
        for bytes in LENS.map(|len| pattern(grown(len), 1)) {
            let source = region(&a, bytes.clone(), Access::empty());
            a.send(&bytes).immediate(1).await.and(a.send(&source).await).unwrap();
            let receive = async { Ok([b.recv().await?, b.recv().await?, b.recv().await?]) };
            let send = async { Ok::<_, rdma_async::Error>(a.send(a.pool().copy_from(&bytes)?).await?) };
            assert!(try_join!(receive, send).unwrap().0.iter().all(|message| message[..] == bytes));
        }
        try_join!(a.close(), b.close()).unwrap();
        let opcodes = opcodes.lock().unwrap();
        assert!(!opcodes.is_empty() && opcodes.iter().all(|&opcode| opcode == IBV_WR_SEND), "{opcodes:?}");
    });
}

#[test]
fn a_warm_connection_registers_nothing_for_messages_of_any_kind() {
    needs!(Imitation);
    if !is_own_process() {
        return;
    }
    run(async {
        let ((a, b), bytes) = (pair(&options()).await, pattern(300 * KIB, 1));
        let other = Resources::open().unwrap();
        let own = region(&a, bytes.clone(), Access::empty());
        let foreign = Region::from_vec(other.domain(), bytes.clone(), Access::empty()).unwrap();
        let frozen = a.pool().copy_from(&bytes).unwrap().freeze();
        let round = async || {
            let before = imitation::count("reg_mr");
            for len in LENS {
                for send in [
                    a.send(&bytes[..len]),
                    a.send(own.span(..len).unwrap()),
                    a.send(foreign.span(..len).unwrap()),
                ] {
                    assert!(try_join!(b.recv(), send).unwrap().0[..] == bytes[..len]);
                }
            }
            assert!(try_join!(b.recv(), a.send(&frozen)).unwrap().0[..] == bytes);
            imitation::count("reg_mr") - before
        };
        // The receives and the frames grow in the background, over the first rounds.
        let mut counts = Vec::new();
        while !counts.ends_with(&[0; 2]) {
            assert!(counts.len() < 20, "each round's registrations: {counts:?}");
            counts.push(round().await);
        }
    });
}

#[test]
fn a_region_of_another_domain_is_registered_once() {
    needs!(Imitation);
    if !is_own_process() {
        return;
    }
    run(async {
        let ((a, b), other) = (pair(&options()).await, Resources::open().unwrap());
        let own = region(&a, pattern(400 * KIB, 1), Access::empty());
        let foreign = Region::from_vec(other.domain(), pattern(400 * KIB, 1), Access::empty()).unwrap();
        let registrations = async |source: &Region| {
            let before = (imitation::count("reg_mr"), imitation::thread_count("reg_mr"));
            for start in (0..source.len()).step_by(100 * KIB) {
                try_join!(b.recv(), a.send(source.span(start..start + 8).unwrap())).unwrap();
            }
            (imitation::count("reg_mr") - before.0, imitation::thread_count("reg_mr") - before.1)
        };
        registrations(&own).await;
        assert_eq!([registrations(&foreign).await, registrations(&foreign).await], [(1, 0), (0, 0)]);
    });
}

#[test]
fn a_dma_buf_is_registered_once_for_all_sends_and_once_for_each_loan() {
    needs!(DmaBufs);
    if !is_own_process() {
        return;
    }
    run(async {
        let ((a, b), bytes) = (pair(&options()).await, pattern(16 * KIB, 1));
        let region = imitation::dma_buf(Resources::open().unwrap().domain(), &bytes, Access::empty());
        let mut counts = Vec::new();
        for start in [0, 100, 5000] {
            let (message, ()) = try_join!(b.recv(), a.send(region.span(start..start + 64).unwrap())).unwrap();
            assert!(message[..] == bytes[start..][..64]);
            counts.push(imitation::count("reg_mr"));
        }
        assert_eq!(counts, [counts[0]; 3]);

        let _loan = a.lend_region(region.span(8000..).unwrap(), Access::REMOTE_READ).await.unwrap();
        assert_eq!(imitation::count("reg_mr"), counts[0] + 1);
        let remote = b.recv_lent().await.unwrap();
        assert!(remote.read(b.pool().zeroed(64).unwrap(), 0).await.unwrap()[..] == bytes[8000..][..64]);
    });
}

#[test]
fn a_loan_has_relaxed_ordering_if_it_or_its_region_asks_for_that() {
    needs!(Imitation);
    if !is_own_process() {
        return;
    }
    run(async {
        let ((a, b), relaxed) = (pair(&options()).await, Access::RELAXED_ORDERING);
        for (of_region, of_loan) in
            [(Access::empty(), Access::empty()), (relaxed, Access::empty()), (Access::empty(), relaxed)]
        {
            let (source, before) = (region(&a, vec![0; 8], of_region), imitation::count("reg_relaxed"));
            let _loan = a.lend_region(&source, Access::REMOTE_WRITE | of_loan).await.unwrap();
            assert_eq!(imitation::count("reg_relaxed") - before, (of_region != of_loan).into());
            assert_eq!(b.recv_lent().await.unwrap().access(), Access::REMOTE_WRITE);
        }
    });
}
