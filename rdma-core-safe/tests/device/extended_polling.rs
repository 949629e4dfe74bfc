//! Extended attributes, timestamps, single-threaded completion queues and thread domains.

use std::time::{Duration, Instant, SystemTime};

use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::transport::{Rc, Ud};
use rdma_core_safe::*;

use crate::imitation::{self, Need, has, needs, thread_count};
use crate::support::*;

/// What was made, if the device is one of `able`. Soft-RoCE and the other imitations must say `Unsupported`.
#[track_caller]
fn made_on<T: std::fmt::Debug>(rig: &Rig, able: &[&str], result: Result<T>, words: &str) -> Option<T> {
    let name = imitation::name().or(rig.context.attributes().is_soft_roce().then_some("rxe"));
    if name.map_or(result.is_ok(), |name| able.contains(&name)) {
        return Some(result.unwrap());
    }
    fails(result, Unsupported, words);
    None
}

/// Whether the clock can be read. That of mlx5 cannot on a kernel with 64 KiB pages.
fn is_readable(clock: &Clock) -> bool {
    has(Need::Software) || !clock.now().is_err_and(|error| error.kind() == Unsupported)
}

const WITH_A_CLOCK: &[&str] = &["mlx5", "infiniband"];

fn settings(rig: &Rig) -> CompletionQueueBuilder {
    CompletionQueue::builder(&rig.context).channel(&CompletionChannel::new(&rig.context).unwrap())
}

fn looped(rig: &Rig, queue: &mut OwnedCompletionQueue, shared: Option<ReceiveKey>) -> QueuePairKey<Rc> {
    let key = queue.create_queue_pair(QueuePairBuilder::new(&rig.domain), shared).unwrap();
    let end = queue.queue_pair(key).unwrap();
    end.modify(Transition::reset_to_init(&rig.port, Access::REMOTE)).unwrap();
    end.modify(Transition::init_to_rtr(&end.endpoint().unwrap())).unwrap();
    end.modify(Transition::rtr_to_rts()).unwrap();
    key
}

fn collect(queue: &mut OwnedCompletionQueue, count: usize) -> Vec<Completion> {
    let mut done = Vec::new();
    until(|| queue.poll(|_, completion| done.push(completion)).is_ok_and(|_| done.len() >= count));
    assert_eq!((done.len(), queue.poll(|_, _| ()).unwrap()), (count, 0));
    done
}

/// Takes it round its ring several times, in bursts on both sides of a batch's size, and then to a failure.
fn exercise(rig: &Rig, queue: &mut OwnedCompletionQueue, key: QueuePairKey<Rc>) {
    for burst in [1, 15, 16, 17, 60, 60, 60, 60, 60, 2] {
        queue.post_receive_batch(key, &mut (0..burst).map(|tag| (rig.zeros(64), tag))).unwrap();
        let send = |tag| (Request::send(rig.bytes(&pattern(tag as usize))).immediate(tag as u32), tag);
        queue.post_send_batch(key, &mut (0..burst).map(send)).unwrap();
        let (received, sent): (Vec<_>, Vec<_>) = collect(queue, 2 * burst as usize)
            .into_iter()
            .partition(|done| done.operation() == Operation::Receive);
        assert_eq!(outcomes(&sent), Vec::from_iter((0..burst).map(|tag| (tag, Status::Success))));
        for (tag, done) in (0..).zip(received) {
            assert_eq!(
                (done.tag(), done.immediate(), done.queue_pair()),
                (tag, Some(tag as u32), key.number())
            );
            assert_eq!(payload(done), pattern(tag as usize));
        }
    }
    queue.arm().unwrap();
    let nowhere = RemoteRegion::new(8, 1, RemoteKey(0xbad)).unwrap();
    queue.post_send(key, Request::write(b"x", nowhere), 7).unwrap();
    assert!(queue.channel().unwrap().wait(Some(PATIENCE)).unwrap().is_some());
    let failed = collect(queue, 1).remove(0);
    assert_eq!(
        (failed.tag(), failed.is_success(), failed.queue_pair(), rig.lent()),
        (7, false, key.number(), 0)
    );
}

#[test]
fn the_extended_attributes_are_the_devices() {
    needs!(Imitation);
    let (context, mut expected) = (Rig::new().context, ExtendedAttributes::default());
    if WITH_A_CLOCK.contains(&imitation::name().unwrap()) {
        use PagedOperations as Paged;
        (expected.on_demand_paging, expected.implicit_on_demand_paging) = (true, true);
        expected.paged_rc = Paged::SEND | Paged::RECEIVE | Paged::WRITE | Paged::READ | Paged::SHARED_RECEIVE;
        (expected.paged_ud, expected.clock_khz, expected.timestamp_mask) =
            (Paged::SEND, 156_250, (1 << 41) - 1);
    }
    assert_eq!(*context.extended_attributes(), expected);
}

#[test]
fn a_single_threaded_queue_gives_every_completion_once() {
    let rig = Rig::new();
    fails(settings(&rig).single_threaded(true).build(), InvalidInput, "`build_owned`");
    let queue = settings(&rig).single_threaded(true).build_owned();
    let able = ["rxe", "mlx5", "infiniband", "hns", "irdma"];
    let Some(mut queue) = made_on(&rig, &able, queue, "single-threaded completion queue on") else { return };
    fails(queue.poll_timed(|_, _, _| ()), InvalidState, "without `timestamps`");
    let key = looped(&rig, &mut queue, None);
    exercise(&rig, &mut queue, key);
    if !has(Need::Ud) {
        return;
    }

    let key = queue.create_queue_pair(QueuePairBuilder::<Ud>::new(&rig.domain), None).unwrap();
    let socket = queue.queue_pair(key).unwrap();
    socket.modify(Transition::reset_to_init(&rig.port, KEY)).unwrap();
    socket.modify(Transition::init_to_rtr_unconnected()).unwrap();
    let (to, sender) = (rig.destination(&socket.endpoint().unwrap()), rig.datagram(rig.builder(), KEY));
    queue.post_receive(key, rig.zeros(128), 0).unwrap();
    succeed(&sender, Request::send_to(b"who?", &to));
    let datagram = collect(&mut queue, 1).remove(0);
    assert_eq!(datagram.sender(KEY).unwrap().id(), sender.endpoint().unwrap().id());
    assert_eq!(payload(datagram), b"who?");
}

#[test]
fn a_thread_domain_covers_every_queue_and_goes_after_them() {
    let (rig, other) = (Rig::new(), Rig::new());
    fails(settings(&rig).thread_domain(&rig.domain).build(), InvalidInput, "`build_owned`");
    fails(settings(&rig).thread_domain(&other.domain).build_owned(), InvalidInput, "another context");
    let counts = || imitation::name().map(|_| [thread_count("unlocked_queue"), thread_count("dealloc_td")]);
    let (before, queue) = (counts(), settings(&rig).thread_domain(&rig.domain).build_owned());
    let Some(mut queue) = made_on(&rig, &["mlx5", "infiniband", "hns"], queue, "thread domain on") else {
        return;
    };
    let shared = queue.create_shared_receive_queue::<Rc>(&rig.domain, 64, 1).unwrap();
    let key = looped(&rig, &mut queue, Some(shared));
    let foreign = ProtectionDomain::new(&rig.context).unwrap();
    fails(
        queue.create_queue_pair(QueuePairBuilder::<Rc>::new(&foreign), None),
        InvalidInput,
        "thread domain",
    );
    fails(queue.create_shared_receive_queue::<Rc>(&foreign, 1, 1), InvalidInput, "thread domain");

    // One thread at a time is enough, and it need not be the same one.
    std::thread::scope(|scope| scope.spawn(|| exercise(&rig, &mut queue, key)).join().unwrap());
    drop(rig);
    drop(queue);
    assert_eq!(counts(), before.map(|[unlocked, freed]| [unlocked + 3, freed + 1]));
}

#[test]
fn the_clock_keeps_time_and_wraps() {
    let rig = Rig::new();
    let Some(clock) = made_on(&rig, WITH_A_CLOCK, rig.context.clock(), "timestamps on").filter(is_readable)
    else {
        return;
    };
    let (outer, early) = (Instant::now(), SystemTime::now());
    let (start, late, inner) = (clock.now().unwrap(), SystemTime::now(), Instant::now());
    std::thread::sleep(Duration::from_millis(20));
    let (least, end, most) = (inner.elapsed(), clock.now().unwrap(), outer.elapsed());
    // A real device's crystal is not the CPU's.
    let slack = most / 1000;
    assert!((least - slack..most + slack).contains(&clock.between(start, end)));
    let (converting, then) = (Instant::now(), clock.system_time(start).unwrap());
    assert!((early - slack..late + slack + converting.elapsed()).contains(&then));

    let device = rig.context.extended_attributes();
    assert_eq!(
        clock.between(Timestamp(device.timestamp_mask), Timestamp(device.clock_khz - 1)),
        Duration::from_millis(1)
    );
}

#[test]
fn successes_have_timestamps_which_survive_being_set_aside() {
    let rig = Rig::new();
    let queue = settings(&rig).timestamps(true).build();
    let Some(queue) = made_on(&rig, WITH_A_CLOCK, queue, "timestamps on") else { return };
    if !is_readable(&rig.context.clock().unwrap()) {
        return;
    }
    let new = || end(QueuePair::<Rc>::builder(&rig.domain, &queue));
    let (clock, a, b, memory) =
        (rig.context.clock().unwrap(), new(), end(rig.builder()), rig.expose(1, Access::REMOTE));
    rig.connect(&a, &b);
    let write = || Request::write(b"x", memory.remote());
    let poll = |count| {
        let mut done = Vec::new();
        until(|| queue.poll_timed(&mut done).is_ok_and(|_| done.len() >= count));
        Vec::from_iter(done.into_iter().map(|(done, timestamp)| (done.tag(), timestamp)))
    };
    let settle = || {
        queue.arm().unwrap();
        a.post_send(write(), 0).unwrap();
        queue.channel().unwrap().wait(Some(PATIENCE)).unwrap().unwrap();
        // Destroying another queue pair sets the queue's completions aside.
        drop(new());
    };

    let start = clock.now().unwrap();
    let age = |timestamp: Option<Timestamp>| clock.between(start, timestamp.unwrap());
    a.post_send_batch(&mut (0..50).map(|tag| (if tag == 0 { write().unsignalled() } else { write() }, tag)))
        .unwrap();
    let (done, end) = (poll(50), clock.now().ok());
    assert!(done.is_sorted_by_key(|&(_, timestamp)| age(timestamp)) && age(done[49].1) <= age(end));
    assert!(done[0].1 == done[1].1 && age(done[1].1) < age(done[49].1));

    // An ordinary poll takes a timestamp away with its completion.
    settle();
    assert_eq!(ready(&queue).len(), 1);
    let before = clock.now().ok();
    settle();
    let after = clock.now().ok();
    a.post_receive(rig.zeros(8), 1).unwrap();
    a.modify(Transition::to_reset()).unwrap();
    let done = poll(2);
    assert!((age(before)..=age(after)).contains(&age(done[0].1)), "{done:?}");
    assert_eq!(done[1], (1, None));
}

#[test]
fn an_owned_queue_hands_timestamps_to_its_closure() {
    let rig = Rig::new();
    let queue = settings(&rig).timestamps(true).single_threaded(true).build_owned();
    let Some(mut queue) = made_on(&rig, WITH_A_CLOCK, queue, "timestamps on") else { return };
    let (clock, key) = (rig.context.clock().unwrap(), looped(&rig, &mut queue, None));
    if !is_readable(&clock) {
        return;
    }
    let (start, mut ages) = (clock.now().unwrap(), Vec::new());
    queue.post_receive(key, rig.zeros(8), 0).unwrap();
    queue.post_send(key, Request::send(b"timed"), 1).unwrap();
    until(|| {
        queue.poll_timed(|_, _, timestamp| ages.push(clock.between(start, timestamp.unwrap()))).unwrap();
        ages.len() == 2
    });
    assert!(ages.is_sorted() && ages[1] <= clock.between(start, clock.now().unwrap()));
    exercise(&rig, &mut queue, key);
}
