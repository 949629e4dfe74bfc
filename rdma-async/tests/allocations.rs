//! No operation allocates. Some counts are the whole process's, so this is one test.

use futures::try_join;
use rdma_async::{Access, Resources, ResourcesBuilder};
use test_support::connections::*;
use test_support::counting;

#[global_allocator]
static ALLOCATOR: counting::Counting = counting::Counting;

async fn every_operation(settings: ResourcesBuilder, count: fn() -> usize) {
    // With a depth of 1, most sends wait for room.
    let options = options().resources_from(settings.clone()).send_depth(1);
    let shared = options.clone().resources_from(settings.clone().shared_receive_queue(4, 4096));
    let ((a, b), (uc_a, uc_b)) = (rc_pair(&options, &shared), uc_pair(&options, &options));
    let (ud_a, ud_b, to_b) = ud_pair(&options);
    let expose = |on: &Resources| on.expose(on.pool().zeroed(1000).unwrap(), Access::REMOTE).unwrap();
    let (memory, frozen) = (expose(b.resources()), a.pool().zeroed(1000).unwrap().freeze());
    let remote = memory.remote();
    let round = async || {
        try_join!(a.recv(), b.recv(), a.send(b"inline"), b.send(&[0; 1000]).immediate(1)).unwrap();
        let buffer = || a.pool().zeroed(1000).unwrap();
        try_join!(a.write(buffer(), remote), a.read(buffer(), remote)).unwrap();
        try_join!(a.fetch_and_add(remote, 1), a.compare_and_swap(remote, 0, 1)).unwrap();
        try_join!(b.recv(), a.write(&frozen, remote).immediate(2)).unwrap();
        try_join!(uc_b.recv(), uc_a.send(b"uc"), ud_b.recv_from(), ud_a.send_to(b"ud", &to_b)).unwrap();
        try_join!(b.recv(), a.send(&[0; 1000]).unsignalled()).unwrap();
        let mut cancelled = (a.write(b"posted", remote), a.write(b"waits", remote));
        let _ = (poll_once(&mut cancelled.0), poll_once(&mut cancelled.1));
        drop(cancelled);
        a.write(b"", remote).await.unwrap();
    };
    stops_allocating(&settings, count, round).await;
}

async fn small_managed_messages(settings: ResourcesBuilder, count: fn() -> usize, len: usize) {
    let (a, b) =
        managed::pair(&managed::options_from(options().resources_from(settings.clone())).window(2)).await;
    let round = async || {
        // The third waits for room in the window.
        let sends =
            async { try_join!(a.send(b"inline"), a.send(&[0; 4096][..len]).immediate(1), a.send(b"waits")) };
        try_join!(sends, async { b.recv().await.and(b.recv().await).and(b.recv().await) }).unwrap();
    };
    stops_allocating(&settings, count, round).await;
}

async fn stops_allocating<F: Future>(
    settings: &ResourcesBuilder,
    count: fn() -> usize,
    round: impl Fn() -> F,
) {
    // Tables grow to their working size at moments that depend on timing. An allocation for each
    // operation or sleep would show in every batch.
    let mut counts = Vec::with_capacity(20);
    while counts.last() != Some(&0) {
        assert!(counts.len() < 20, "with {settings:?}, batches allocated {counts:?} times");
        let before = count();
        for _ in 0..20 {
            round().await;
        }
        counts.push(count() - before);
    }
}

#[test]
fn operations_allocate_nothing() {
    let spinning = Resources::builder().spin(PATIENCE);
    for on in [spinning.clone(), Resources::builder()] {
        let resources = on.clone().open().unwrap();
        let (a, b) = rc_pair(&options_on(&resources), &options_on(&resources));
        let round = async || drop(try_join!(b.recv(), a.send(b"spins or sleeps")).unwrap());
        bounded(|| resources.block_on(stops_allocating(&on, counting::process_allocations, round)));
    }
    // async-io's reactor, here on a thread of its own, allocates a list of wakers on each turn. While requests wait for
    // room, it takes a turn every 10 ms to see that a task still spins.
    Executor::Futures.run(every_operation(spinning, counting::thread_allocations));
    Executor::Futures.run(every_operation(Resources::builder(), counting::thread_allocations));
    Executor::Futures.run(small_managed_messages(Resources::builder(), counting::thread_allocations, 4096));
    // Longer messages would make the connection busy, and async-io's thread would then allocate for four ticks a second.
    Executor::TokioReactor.run(small_managed_messages(
        Executor::TokioReactor.resources(),
        counting::process_allocations,
        900,
    ));
    Executor::TokioReactor
        .run(every_operation(Executor::TokioReactor.resources(), counting::process_allocations));
}
