//! All that is started on a connection takes effect in the order of its first poll, whoever polls afterwards.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use futures::{FutureExt, TryFutureExt, try_join};
use rdma_async::{Access, Connection, Region, RemoteRegion, Resources};

use crate::imitation::needs;
use crate::stub::Stub;
use crate::support::*;

pub const PAGE: usize = 64;

/// A region of ones at `a`, one of zeros at `b`, and `count` pages of them that are no neighbours.
pub fn pages(a: &Connection, b: &Connection, count: usize) -> (Region, Region, Vec<u32>) {
    let region = |on: &Connection, byte, access| {
        Region::from_vec(on.resources().domain(), vec![byte; 2 * count * PAGE], access).unwrap()
    };
    let list = Vec::from_iter((0..count as u32).map(|page| 2 * page));
    (region(a, 1, Access::empty()), region(b, 0, Access::REMOTE_WRITE | Access::REMOTE_READ), list)
}

/// How many pages of ones it holds.
pub fn landed(region: &Region) -> usize {
    let mut bytes = vec![0; region.len()];
    region.read_at(&mut bytes, 0).unwrap();
    bytes.chunks(PAGE).filter(|page| page == &[1; PAGE]).count()
}

#[test]
fn a_message_behind_a_batch_proves_that_it_has_landed() {
    run(async {
        let (a, b) = pair(&options()).await;
        let (ours, theirs, list) = pages(&a, &b, 1024);
        let batch = a.write_pages(PAGE, &ours, &list, theirs.remote(), &list);
        let arrival = b.recv().map(|ready| ready.map(|_| landed(&theirs)));
        assert_eq!(try_join!(batch, a.send("ready"), arrival).unwrap().2, 1024);
    });
}

#[test]
fn batches_are_posted_one_after_another() {
    run(async {
        let (resources, addresses) = (Resources::open().unwrap(), Arc::new(Mutex::new(Vec::new())));
        let (stub, record) = (Stub::new(resources.context()), addresses.clone());
        stub.on_post_send(move |post| {
            let pages = post.requests().filter(|request| request.num_sge != 0);
            // SAFETY: only the batches' WRITEs have a segment.
            record.lock().unwrap().extend(pages.map(|request| unsafe { request.wr.rdma.remote_addr }));
            post.forward()
        });
        let (a, b) = pair_at(host(), &options_on(&resources), &options()).await;
        let (ours, theirs, list) = pages(&a, &b, 16 * 256);
        let batches = list.chunks(256).map(|list| a.write_pages(PAGE, &ours, list, theirs.remote(), list));
        try_join_all(batches).await.unwrap();
        let expected = list.iter().map(|&page| theirs.remote().address() + u64::from(page) * PAGE as u64);
        assert!(addresses.lock().unwrap().iter().copied().eq(expected), "the batches took turns");
    });
}

#[test]
fn a_batch_that_a_spinning_task_has_left_goes_on() {
    run(async {
        let spinning = options().resources_from(Resources::builder().spin(Duration::from_secs(1)));
        let (a, b) = pair_at(host(), &spinning, &options()).await;
        let (ours, theirs, list) = pages(&a, &b, 4096);
        let mut batch = a.write_pages(PAGE, &ours, &list, theirs.remote(), &list);
        let _ = poll_once(&mut batch);
        until(|| landed(&theirs) == 4096).await;
    });
}

#[test]
fn a_read_does_not_see_a_write_that_was_started_after_it() {
    run(async {
        let (a, b) = pair(&options()).await;
        let (old, new) = (vec![1; 64 << 10], vec![2; 64 << 10]);
        let memory = b.resources().expose(b.pool().copy_from(&old).unwrap(), Access::REMOTE).unwrap();
        let read = || a.read(a.pool().zeroed(old.len()).unwrap(), memory.remote());
        let (before, (), after) =
            try_join!(read().err_into(), a.write(&new, memory.remote()), read().err_into()).unwrap();
        assert!(before[..] == old && after[..] == new);

        let source = Region::from_vec(a.resources().domain(), old.clone(), Access::empty()).unwrap();
        let batch = a.write_batch([((&source).into(), memory.remote())]);
        assert!(try_join!(read().err_into(), batch).unwrap().0[..] == new);
    });
}

#[test]
fn the_immediates_of_a_dropped_counter_hold_nobody_back() {
    needs!(Immediates);
    run(async {
        let (a, b) = pair(&options()).await;
        let notify = |value| a.write("", RemoteRegion::default()).immediate(value);
        for request in 0..10 {
            drop(b.count_immediates(request).unwrap());
            let results = soon(join_all((0..40).map(|_| notify(request)))).await;
            assert!(results.iter().all(Result::is_ok));
        }
        let mut later = b.count_immediates(10).unwrap();
        soon(async { try_join!(notify(10), later.wait(1)) }).await.unwrap();
        // They are still there for a program that wants them.
        assert_eq!(b.recv().await.unwrap().immediate(), Some(0));
        b.count_immediates(1).unwrap().wait(40).await.unwrap();
    });
}
