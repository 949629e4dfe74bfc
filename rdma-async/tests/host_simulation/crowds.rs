//! Many connections whose server may lock 8 MiB, which is the usual limit.

use std::cell::Cell;

use fastrand::Rng;
use futures::FutureExt;
use futures::future::join;
use rdma_async::Access;
use rdma_async::managed::{Connection, Options};
use test_support::connections::managed::{options, works};
use test_support::connections::{self, pattern, run, scaled, seed, soon, until};

use crate::{Hosts, KIB, MIB, all, beside};

const LIMIT: usize = 8 * MIB;

async fn crowd(hosts: &Hosts, count: usize, options: &Options) -> Vec<[Connection; 2]> {
    let (listener, mut pairs) = (hosts.listen(options).await, Vec::new());
    for _ in 0..count {
        pairs.push(hosts.connect_to(&listener, options).await);
    }
    pairs
}

/// Sends the same message for ever.
async fn flood(from: &Connection, bytes: &[u8]) {
    loop {
        from.send(bytes).await.unwrap();
    }
}

/// Receives the same message for ever, and counts it.
async fn take_flood(to: &Connection, bytes: &[u8], count: &Cell<usize>) {
    loop {
        assert!(to.recv().await.unwrap()[..] == *bytes, "a message has other bytes");
        count.set(count.get() + 1);
    }
}

/// Sends messages of these lengths, and checks that they arrive.
async fn exchange(from: &Connection, to: &Connection, lens: Vec<usize>) {
    let send = async {
        for &len in &lens {
            from.send(&pattern(len, len as u64)[..]).await.unwrap();
        }
    };
    let receive = async {
        for &len in &lens {
            assert!(to.recv().await.unwrap()[..] == pattern(len, len as u64), "a message has other bytes");
        }
    };
    join(send, receive).await;
}

/// A third of the connections are flooded and never read, and a third are flooded and read. The rest have work to
/// finish, and for the first of those it includes a message that is longer than the limit.
async fn everybody_makes_progress(rng: &mut Rng, count: usize, options: &Options) {
    let hosts = Hosts::new(rng.u64(..), [rng.bool().then_some(LIMIT), Some(LIMIT)]);
    let pairs = crowd(&hosts, count, options).await;
    let floods = [100, 5 * KIB, 64 * KIB, 300 * KIB].map(|len| pattern(len, 0));
    let counts = vec![Cell::new(0); count / 3];
    let (mut endless, mut work) = (Vec::new(), Vec::new());
    for (number, pair) in pairs.iter().enumerate() {
        let (from, to) = if rng.bool() { (&pair[0], &pair[1]) } else { (&pair[1], &pair[0]) };
        let bytes = &floods[rng.usize(..floods.len())];
        if number % 3 == 0 {
            let mut lens = Vec::from_iter((0..20).map(|_| rng.usize(..20 * KIB)));
            if number == 0 {
                lens[10] = LIMIT + MIB;
            }
            work.push(exchange(from, to, lens).boxed_local());
            continue;
        }
        endless.push(flood(from, bytes).boxed_local());
        if number % 3 == 2 {
            endless.push(take_flood(to, bytes, &counts[number / 3]).boxed_local());
        }
    }
    work.push(until(|| counts.iter().all(|count| count.get() >= 10)).boxed_local());
    beside(all(work), all(endless)).await;
}

#[test]
fn each_connection_makes_progress_whatever_the_others_do() {
    let mut rng = connections::rng();
    for _ in 0..scaled(1).div_ceil(10) {
        run(everybody_makes_progress(&mut rng, 12, &options()));
        // Their first receives alone take more than half of the limit, so none can grow.
        run(everybody_makes_progress(&mut rng, 42, &options().prefetch(256 * KIB)));
    }
}

#[test]
fn each_connection_on_shared_receives_makes_progress_whatever_the_others_do() {
    let mut rng = connections::rng();
    let options = Options::new().raw(|_| connections::options()).keep_alive(None);
    for _ in 0..scaled(1).div_ceil(10) {
        run(everybody_makes_progress(
            &mut rng,
            30,
            &options.clone().prefetch(256 * KIB).shared_receive_queue(256),
        ));
    }
}

#[test]
fn memory_that_waits_is_granted_in_turn() {
    const COUNT: usize = 16;
    run(async {
        let hosts = Hosts::new(seed(), [None, Some(LIMIT)]);
        let pairs = crowd(&hosts, COUNT, &options()).await;
        for [client, server] in &pairs {
            soon(works(client, server)).await;
        }
        hosts.link.set_rate(Some(400_000_000));
        let (bytes, received) = (pattern(256 * KIB, 0), Cell::new(0));
        let floods = pairs.iter().flat_map(|[client, server]| {
            [flood(client, &bytes).boxed_local(), take_flood(server, &bytes, &received).boxed_local()]
        });
        let idle = pairs[0][1].pool().registered_bytes();
        let mut most = [idle; COUNT];
        let all_have_grown = until(|| {
            let now = Vec::from_iter(pairs.iter().map(|[_, server]| server.pool().registered_bytes()));
            most.iter_mut().zip(now).for_each(|(most, now)| *most = now.max(*most));
            most.iter().all(|&most| most > 2 * idle)
        });
        beside(all_have_grown, all(floods)).await;
        assert!(most.iter().sum::<usize>() > LIMIT / 2, "all fit at once, so none had to wait: {most:?}");
    })
}

#[test]
fn requests_leave_room_for_the_next_client_beside_many_on_shared_receives() {
    run(async {
        let (hosts, shared) =
            (Hosts::new(seed(), [None, Some(LIMIT)]), Options::new().shared_receive_queue(16));
        let (listener, mut pairs, mut leases) = (hosts.listen(&shared).await, Vec::new(), Vec::new());
        for _ in 0..400 {
            pairs.push(hosts.connect_to(&listener, &shared).await);
        }
        while let Ok(lease) = pairs[0][0].request_memory(16 * KIB, Access::REMOTE_WRITE).await {
            leases.push(lease);
        }
        let locked = hosts.hosts[1].locked_memory();
        assert!(!leases.is_empty() && locked < LIMIT / 8 * 7, "{} leases, {locked} bytes", leases.len());
        let [a, b] = hosts.connect_to(&listener, &shared).await;
        works(&a, &b).await;
    })
}
