//! Futures and handles that are dropped, forgotten or unwound at every stage.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;
use std::{mem, thread};

use fastrand::Rng;
use futures::FutureExt;
use rdma_async::{
    Access, Buffer, BufferPool, Connection, DatagramSocket, ErrorKind, Listener, Resources, Transition,
};

use crate::imitation::{Need, has, needs};
use crate::support::*;

const LEN: usize = 4096;

/// Runs a future to its end, or gives it up in a random way at a random stage.
async fn mistreat<T>(rng: &mut Rng, future: impl Future<Output = T>) -> Option<T> {
    let mut future = Box::pin(future);
    for _ in 0..rng.u8(..3) {
        if let Some(output) = future.as_mut().now_or_never() {
            return Some(output);
        }
    }
    match rng.u8(..5) {
        0 => drop(future),
        1 => mem::forget(future),
        2 => {
            let task = move || {
                let _held = future;
                resume_unwind(Box::new("a task panics"))
            };
            catch_unwind::<_, ()>(AssertUnwindSafe(task)).unwrap_err();
        }
        3 => return timeout(Duration::from_micros(rng.u64(..1000)), future).await,
        _ => return timeout(Duration::from_millis(20), future).await,
    }
    None
}

/// Buffers that take up whatever memory was released last.
struct Canaries(Vec<Buffer>);

impl Canaries {
    fn new(pool: &BufferPool, count: usize) -> Self {
        Self((0..count).map(|_| pool.copy_from(&[0xca; LEN]).unwrap()).collect())
    }

    fn check(&self) {
        assert!(self.0.iter().all(|canary| canary[..] == [0xca; LEN]), "the device wrote to released memory");
    }
}

#[test]
fn the_buffers_of_dropped_futures_stay_out_of_use_until_the_device_has_finished() {
    needs!(LateReceives);
    run(async {
        let (a, b) = pair(&options().receive_depth(1)).await;
        let source = b.resources().expose(b.pool().copy_from(&[1; LEN]).unwrap(), Access::REMOTE).unwrap();
        a.send(b"fills it").await.unwrap();
        drop(pending(a.send(a.pool().copy_from(&[2; LEN]).unwrap())));
        drop(pending(a.read(a.pool().zeroed(LEN).unwrap(), source.remote())));
        drop(pending(a.recv()));
        mem::forget(pending(a.recv()));
        let canaries = Canaries::new(a.pool(), 64);

        b.recv().await.unwrap();
        assert!(b.recv().await.unwrap()[..] == [2; LEN], "the device read released memory");
        b.send(&[3; LEN]).await.unwrap();
        a.read(a.pool().zeroed(8).unwrap(), source.remote()).await.unwrap();
        assert_eq!(a.recv().await.unwrap()[..], [3; LEN]);
        canaries.check();
    });
}

/// Sends numbered messages among other verbs, and returns the numbers that must arrive.
async fn send_unreliably(a: &Connection, remote: rdma_async::RemoteRegion, mut rng: Rng) -> Vec<u32> {
    let (mut confirmed, mut canaries) = (Vec::new(), Canaries(Vec::new()));
    for number in 0..scaled(200) as u32 {
        let buffer = || a.pool().copy_from(&[number as u8; LEN]).unwrap();
        let result = match rng.u8(..6) {
            0 => mistreat(&mut rng, a.read(buffer(), remote)).await.map(|read| read.is_ok()),
            1 => mistreat(&mut rng, a.write(buffer(), remote)).await.map(|write| write.is_ok()),
            2 if has(Need::Atomics) => {
                mistreat(&mut rng, a.fetch_and_add(remote, 1)).await.map(|add| add.is_ok())
            }
            _ => {
                let sent = mistreat(&mut rng, a.send(buffer()).immediate(number)).await;
                sent.map(|sent| sent.is_ok()).inspect(|_| confirmed.push(number))
            }
        };
        assert_ne!(result, Some(false));
        canaries.0.extend(Canaries::new(a.pool(), 1).0);
        if canaries.0.len() == 16 {
            canaries.check();
            canaries.0.drain(..8);
        }
    }
    a.send(b"").await.unwrap();
    canaries.check();
    confirmed
}

#[test]
fn cancelled_sends_arrive_whole_and_in_order_or_not_at_all() {
    needs!(Immediates);
    let (mut rng, options) = (rng(), options().send_depth(2).receive_depth(2));
    thread::scope(|scope| {
        for _ in 0..3 {
            let ((a, b), rng) = (rc_pair(&options, &options), rng.fork());
            scope.spawn(move || {
                let memory = b.resources().expose(b.pool().zeroed(LEN).unwrap(), Access::REMOTE).unwrap();
                let read = async {
                    let mut arrived = Vec::new();
                    while let Some((message, number)) =
                        b.recv().await.map(|message| message.immediate().map(|n| (message, n))).unwrap()
                    {
                        assert!(message[..] == [number as u8; LEN], "the device read released memory");
                        arrived.push(number);
                    }
                    arrived
                };
                let (confirmed, arrived) =
                    run(async { futures::join!(send_unreliably(&a, memory.remote(), rng), read) });
                assert!(arrived.is_sorted_by(|a, b| a < b));
                assert!(confirmed.iter().all(|number| arrived.binary_search(number).is_ok()));
            });
        }
    });
}

#[test]
fn cancelled_receives_lose_nothing() {
    needs!(Immediates);
    let (mut rng, count) = (rng(), scaled(300) as u32);
    let shared = options().resources_from(Resources::builder().shared_receive_queue(2, 64));
    for options in [options().receive_depth(2)].into_iter().chain(has(Need::SharedReceives).then_some(shared))
    {
        let (a, b) = rc_pair(&options, &options);
        thread::scope(|scope| {
            scope.spawn(|| (0..count).for_each(|number| run(a.send(b"").immediate(number)).unwrap()));
            run(async {
                let mut next = 0;
                while next < count {
                    if let Some(message) = mistreat(&mut rng, b.recv()).await {
                        assert_eq!(message.unwrap().immediate(), Some(next));
                        next += 1;
                    }
                }
            });
        });
    }
}

#[test]
fn cancelled_datagram_receives_lose_nothing() {
    needs!(Ud);
    let mut rng = rng();
    run(async {
        let (a, b, to_b) = ud_pair(&options());
        for number in 0..scaled(100) as u32 {
            assert!(mistreat(&mut rng, b.recv_from()).await.is_none());
            a.send_to(b"", &to_b).immediate(number).await.unwrap();
            let received = mistreat(&mut rng, b.recv_from()).await;
            let received = if let Some(received) = received { received } else { b.recv_from().await };
            assert_eq!(received.unwrap().0.immediate(), Some(number));
        }
    });
}

#[test]
fn cancelled_accepts_lose_nothing() {
    let mut rng = rng();
    run(async {
        let options = options_on(&Resources::open().unwrap());
        let listener = Listener::bind_with((host(), 0), &options).await.unwrap();
        for _ in 0..scaled(5) {
            let accept = async {
                loop {
                    if let Some(accepted) = mistreat(&mut rng, listener.accept()).await {
                        break accepted;
                    }
                    smol::future::yield_now().await;
                }
            };
            futures::try_join!(Connection::connect_with(listener.local_addr(), &options), accept).unwrap();
        }
    });
}

#[test]
fn handles_drop_in_any_order_from_any_thread_with_work_in_flight() {
    let mut rng = rng();
    let resources = Resources::open().unwrap();
    let bystanders = rc_pair(&options_on(&resources), &options_on(&resources));
    for _ in 0..scaled(10) {
        let own = if rng.bool() { resources.clone() } else { resources.with_own_completion_queue().unwrap() };
        let options = options_on(&own).send_depth(4).receive_depth(2);
        let (a, b) = run(pair(&options));
        let socket = has(Need::Ud).then(|| DatagramSocket::unbound(&options).unwrap());
        let memory = own.expose(own.pool().copy_from(&[1; LEN]).unwrap(), Access::REMOTE).unwrap();
        for _ in 0..6 {
            let mut read = a.read(a.pool().zeroed(LEN).unwrap(), memory.remote());
            let mut send = b.send(&[2; LEN]);
            let _ = (poll_once(&mut read), poll_once(&mut send));
            rng.bool().then(|| mem::forget((read, send)));
        }
        fn dropping(value: impl Send + 'static) -> Box<dyn FnOnce() + Send> {
            Box::new(|| drop(value))
        }
        let (steered, closed) = (a.clone(), b.clone());
        let mut steps =
            vec![dropping(a), dropping(b), dropping(socket), dropping(memory), dropping(own.events())];
        steps.extend([dropping(options), dropping(own)]);
        steps.push(Box::new(move || {
            let refusal = steered.modify(Transition::to_reset()).err().map(|error| error.kind());
            assert_eq!(refusal, (!has(Need::Reset)).then_some(ErrorKind::Unsupported));
        }));
        steps.push(Box::new(move || drop(closed.close().now_or_never())));
        rng.shuffle(&mut steps);
        let halves = [steps.split_off(4), steps].map(|steps| {
            let pool = resources.pool().clone();
            thread::spawn(move || {
                Vec::from_iter(steps.into_iter().map(|step| (step(), Canaries::new(&pool, 4)).1))
            })
        });
        let canaries = bounded(|| halves.map(|half| half.join().unwrap()));
        run(async { futures::try_join!(bystanders.0.recv(), bystanders.1.send(b"")) }).unwrap();
        canaries.iter().flatten().for_each(Canaries::check);
    }
}

#[test]
fn a_cancelled_close_leaves_the_connection_open() {
    needs!(LateReceives);
    run(async {
        let (a, b) = pair(&options().receive_depth(1)).await;
        a.send(b"1").await.unwrap();
        drop(pending(a.send(b"2")));
        drop(pending(a.close()));
        futures::try_join!(a.send(b"3"), b.recv(), b.recv(), b.recv()).unwrap();
        a.close().await.unwrap();
        assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);
    });
}
