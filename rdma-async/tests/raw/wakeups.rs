//! No completion goes unnoticed, whenever it comes and whoever has stopped polling.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{hint, mem, thread};

use futures::future::join_all;
use rdma_async::{Access, Connection, Resources};

use crate::imitation::needs;
use crate::stub::Stub;
use crate::support::*;

on_every_executor!(
    jittered_round_trips_never_stall,
    a_completion_in_any_window_of_the_arming_sequence_is_noticed,
    futures_that_are_never_polled_again_stall_nobody,
    a_burst_longer_than_a_batch_wakes_its_last_task,
    spinning_yields_and_then_sleeps,
);

fn jitter(rng: &mut fastrand::Rng) {
    match rng.u8(..8) {
        0 => thread::yield_now(),
        1..4 => (0..rng.u32(..10_000)).for_each(|step| _ = hint::black_box(step)),
        _ => {}
    }
}

async fn take_turns(end: &Connection, starts: bool, turns: u32, rng: &mut fastrand::Rng) {
    for turn in 0..turns {
        jitter(rng);
        match (turn % 2 == 0) == starts {
            true => end.send(&turn.to_be_bytes()).await.unwrap(),
            false => assert_eq!(end.recv().await.unwrap()[..], turn.to_be_bytes()),
        }
    }
}

async fn jittered_round_trips_never_stall(executor: Executor) {
    let (mut rng, mut tasks) = (rng(), Vec::new());
    let (shared, spinning) = (executor.options(), executor.resources().spin(Duration::from_micros(50)));
    // Alone on a queue, nobody else's completion can make up for a lost wake-up.
    for (client, server) in [
        (executor.options(), executor.options()),
        (options().resources_from(spinning), executor.options()),
        (shared.clone(), shared.clone()),
        (shared.clone(), shared),
    ] {
        let (a, b) = rc_pair(&client, &server);
        for (end, starts, mut rng) in [(a, true, rng.fork()), (b, false, rng.fork())] {
            tasks.push(executor.spawn(async move {
                take_turns(&end, starts, 2 * scaled(500) as u32, &mut rng).await;
                end
            }));
        }
    }
    join_all(tasks).await;
}

#[test]
fn threads_that_sleep_on_the_queue_themselves_never_stall() {
    let (mut rng, shared) = (rng(), options());
    let pairs = [rc_pair(&options(), &options()), rc_pair(&shared, &shared)];
    bounded(|| {
        thread::scope(|scope| {
            for (end, starts) in pairs.iter().flat_map(|(a, b)| [(a, true), (b, false)]) {
                let mut rng = rng.fork();
                scope.spawn(move || {
                    // Each stretch takes the queue over from the reactor, or hands it back.
                    for _ in 0..scaled(20) {
                        let direct = rng.u8(..4) != 0;
                        let work = take_turns(end, starts, 50, &mut rng);
                        if direct { end.resources().block_on(work) } else { async_io::block_on(work) }
                    }
                });
            }
        })
    });
}

#[test]
fn leaving_block_on_hands_its_sleepers_to_the_reactor() {
    let (a, b) = rc_pair(&options(), &options());
    let (resources, (asleep, is_asleep)) = (b.resources().clone(), futures::channel::oneshot::channel());
    let mut receive = None;
    bounded(|| {
        resources.block_on(async {
            receive = Some(Executor::Futures.spawn(async move {
                futures::join!(b.recv(), async { asleep.send(()).unwrap() }).0.map(|message| message.len())
            }));
            is_asleep.await.unwrap();
        })
    });
    run(async {
        a.send("late").await.unwrap();
        assert_eq!(receive.unwrap().await.unwrap(), 4);
    });
}

#[test]
fn a_future_that_keeps_yielding_in_block_on_starves_no_sleeper() {
    let (a, b) = rc_pair(&options(), &options());
    let (executor, received) = (smol::LocalExecutor::new(), std::rc::Rc::new(AtomicBool::new(false)));
    let (resources, flag) = (b.resources().clone(), received.clone());
    executor.spawn(async move { flag.store(b.recv().await.is_ok(), SeqCst) }).detach();
    bounded(|| {
        resources.block_on(async {
            assert!(executor.try_tick());
            a.send("").await.unwrap();
            while !received.load(SeqCst) {
                executor.try_tick();
                smol::future::yield_now().await;
            }
        })
    });
}

/// Sends one message from inside the receiver's calls to the device: just before or after the chosen one.
struct Ambush {
    sender: Connection,
    windows_left: Mutex<Option<usize>>,
}

impl Ambush {
    fn window(&self) {
        let mut left = self.windows_left.lock().unwrap();
        if *left == Some(0) {
            // Once it is acknowledged, its completion is in the receiver's queue.
            let mut send = self.sender.send(b"now");
            while poll_once(&mut send).is_pending() {
                thread::yield_now();
            }
        }
        *left = left.and_then(|left| left.checked_sub(1));
    }

    fn around(&self, call: impl FnOnce() -> i32) -> i32 {
        self.window();
        let result = call();
        self.window();
        result
    }
}

async fn a_completion_in_any_window_of_the_arming_sequence_is_noticed(executor: Executor) {
    // A first sleep polls, arms and polls. So does the reactor, on waking for somebody else.
    for (by_reactor, window) in
        [false, true].into_iter().flat_map(|by| (0..6).map(move |window| (by, window)))
    {
        let resources = executor.resources().open().unwrap();
        let stub = Stub::new(resources.context());
        let (sender, receiver) = rc_pair(&options(), &options_on(&resources));
        let (other, _other) = rc_pair(&options(), &options_on(&resources));
        let ambush = Arc::new(Ambush { sender, windows_left: Mutex::new((!by_reactor).then_some(window)) });
        let (polling, arming) = (ambush.clone(), ambush.clone());
        stub.on_poll(move |poll| polling.around(|| poll.forward()));
        stub.on_arm(move |arm| arming.around(|| arm.forward()));

        let (asleep, is_asleep) = futures::channel::oneshot::channel();
        // In a task of its own, so that nothing else gets it polled.
        let receive = executor.spawn(async move {
            futures::join!(receiver.recv(), async { asleep.send(()).unwrap() })
                .0
                .map(|message| (message, receiver.clone()))
        });
        is_asleep.await.unwrap();
        if by_reactor {
            *ambush.windows_left.lock().unwrap() = Some(window);
            other.send(b"wakes the reactor").await.unwrap();
        }
        let received = timeout(PATIENCE, receive).await;
        assert_eq!(
            &received.unwrap_or_else(|| panic!("lost in {by_reactor} {window}")).unwrap().0[..],
            b"now"
        );
    }
}

async fn futures_that_are_never_polled_again_stall_nobody(executor: Executor) {
    needs!(LateReceives);
    let (a, b) = pair(&executor.options().send_depth(1).receive_depth(1)).await;
    a.send(b"0").await.unwrap();
    // The first to sleep on the queue, one that is posted, and one that is first in line for room.
    let unpolled = (pending(a.recv()), pending(a.send(b"1")), pending(a.send(b"2")));
    mem::forget((pending(a.recv()), pending(a.send(b"3")), pending(a.close())));
    let reader = executor.spawn(async move {
        for expected in b"01234" {
            assert_eq!(b.recv().await.unwrap()[0], *expected);
        }
        b.send(b"done").await.map(|()| b.clone())
    });
    a.send(b"4").await.unwrap();
    assert_eq!(&a.recv().await.unwrap()[..], b"done");
    reader.await.unwrap();
    drop(unpolled);
}

async fn a_burst_longer_than_a_batch_wakes_its_last_task(executor: Executor) {
    let resources = executor.resources().open().unwrap();
    let options = options_on(&resources).receive_depth(200);
    let (stub, is_open) = (Stub::new(resources.context()), Arc::new(AtomicBool::new(false)));
    // Default options share their queues with other tests, which may fill the one that `block_on` would watch.
    let sender = || options_on(&Resources::open().unwrap());
    let (flood, _unread) = rc_pair(&sender(), &options);
    let (a, b) = rc_pair(&sender(), &options);
    // The first event's poll is held up until the whole burst is in the queue, which raises no further event.
    let (asleep, is_asleep) = futures::channel::oneshot::channel();
    let receive = executor.spawn(async move {
        futures::join!(b.recv(), async { asleep.send(()).unwrap() }).0.map(|message| message.to_vec())
    });
    is_asleep.await.unwrap();
    let gate = is_open.clone();
    stub.on_poll(move |poll| {
        while !gate.load(SeqCst) {
            thread::sleep(Duration::from_millis(1));
        }
        poll.forward()
    });
    // The held-up thread may be the executor's or the reactor's, so the burst needs neither.
    thread::spawn(move || {
        for (end, count) in [(&flood, 200), (&a, 1)] {
            end.resources().block_on(async {
                for _ in 0..count {
                    end.send(b"last").await.unwrap();
                }
            });
        }
        is_open.store(true, SeqCst);
    });
    assert_eq!(receive.await.unwrap(), b"last");
}

async fn spinning_yields_and_then_sleeps(executor: Executor) {
    for (budget, sleeps) in [(PATIENCE * 10, false), (Duration::from_millis(1), true)] {
        let resources = executor.resources().spin(budget).open().unwrap();
        let (stub, armed) = (Stub::new(resources.context()), Arc::new(AtomicBool::new(false)));
        let flag = armed.clone();
        stub.on_arm(move |arm| {
            flag.store(true, SeqCst);
            arm.forward()
        });
        let (a, b) = rc_pair(&options(), &options_on(&resources));
        // This runs in the receiver's task, so only if that yields.
        let send = async {
            until(|| armed.load(SeqCst) == sleeps).await;
            a.send(b"").await
        };
        futures::try_join!(b.recv(), send).unwrap();
        assert_eq!(armed.load(SeqCst), sleeps);
    }
}

#[test]
fn every_channel_event_is_consumed() {
    needs!(Atomics);
    run(async {
        let resources = Resources::open().unwrap();
        let (stub, arms) = (Stub::new(resources.context()), Arc::new(AtomicUsize::new(0)));
        let (count, channel) = (arms.clone(), Arc::new(Mutex::new(None)));
        let found = channel.clone();
        stub.on_arm(move |arm| {
            count.fetch_add(1, SeqCst);
            // SAFETY: the library passes a live queue, which keeps its channel alive.
            *found.lock().unwrap() = Some(unsafe { (*(*arm.queue().cast::<rdma_sys::ibv_cq>()).channel).fd });
            arm.forward()
        });
        let (a, b) = rc_pair(&options(), &options_on(&resources));
        let word = a.resources().expose(a.pool().zeroed(8).unwrap(), Access::REMOTE).unwrap();
        for round in 0..scaled(1000) {
            if round % 10 == 0 {
                futures::try_join!(b.recv(), a.send(b"")).unwrap();
            }
            assert_eq!(b.fetch_and_add(word.remote(), 1).await.unwrap(), round as u64);
        }
        assert!(arms.load(SeqCst) > 1);
        // Each unread event would hold kernel memory, and keep the descriptor readable.
        let fd = channel.lock().unwrap().unwrap();
        let mut entry = nix::libc::pollfd { fd, events: nix::libc::POLLIN, revents: 0 };
        // SAFETY: it is one valid entry.
        until(|| unsafe { nix::libc::poll(&mut entry, 1, 0) } == 0).await;
    });
}
