//! Dropping, forgetting and timing out every future, at random stages.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use async_io::Timer;
use fastrand::Rng;
use futures::{AsyncReadExt, AsyncWriteExt, join};
use rdma_async::managed::{ByteStream, Connection, Listener};
use rdma_async::{Access, ErrorKind};

use crate::imitation::{Need, has};
use crate::stub::Stub;
use crate::support::managed::{options, pair, stubbed_pair, works};
use crate::support::*;

/// Chooses what becomes of each future.
struct Fate(RefCell<Rng>);

impl Fate {
    fn new() -> Self {
        Self(RefCell::new(rng()))
    }

    fn below(&self, limit: usize) -> usize {
        self.0.borrow_mut().usize(..limit)
    }

    /// Finishes `future`, or drops or forgets it: unpolled, after some polls, once woken, or on a timer.
    async fn of<F: Future>(&self, future: F) -> Option<F::Output> {
        let mut future = Box::pin(future);
        let pause = Duration::from_micros(self.below(2000) as u64);
        let output = match self.below(5) {
            0 => Some(future.as_mut().await),
            1 => timeout(pause, future.as_mut()).await,
            _ => {
                let mut output = None;
                for _ in 0..self.below(3) {
                    if let Poll::Ready(ready) =
                        poll_fn(|context| Poll::Ready(future.as_mut().poll(context))).await
                    {
                        output = Some(ready);
                        break;
                    }
                    Timer::after(pause * self.below(2) as u32).await;
                }
                output
            }
        };
        if self.below(4) == 0 {
            std::mem::forget(future);
        }
        output
    }

    /// Starts a future again until it finishes.
    async fn insist<F: Future>(&self, start: impl Fn() -> F) -> F::Output {
        loop {
            if let Some(output) = self.of(start()).await {
                return output;
            }
        }
    }
}

/// Checks that what arrived is in order, with no repeat, and has all that was confirmed.
#[track_caller]
fn assert_delivered(confirmed: &[u32], arrived: &[u32]) {
    assert!(arrived.is_sorted_by(|a, b| a < b), "{arrived:?}");
    assert!(!confirmed.is_empty() && confirmed.iter().all(|number| arrived.binary_search(number).is_ok()));
}

#[test]
fn no_message_is_lost_repeated_or_reordered() {
    let (fate, message) =
        (Fate::new(), |number: u32| pattern([0, 50, 200, 300, 9000][number as usize % 5], number.into()));
    run(async {
        let (a, b) =
            pair(&options().raw(|raw| raw.send_depth(2)).window(2).small_message_len(256).prefetch(0)).await;
        let (mut confirmed, mut arrived) = (Vec::new(), Vec::new());
        let send = async {
            for number in 0..scaled(400) as u32 {
                let bytes = message(number);
                let sent = match fate.below(2) {
                    0 => fate.of(a.send(&bytes).immediate(number)).await.map(Result::unwrap),
                    _ => fate
                        .of(a.send(a.pool().copy_from(&bytes).unwrap()).immediate(number))
                        .await
                        .map(|sent| drop(sent.unwrap())),
                };
                confirmed.extend(sent.map(|()| number));
                // A buffer that was released early would now be spoilt.
                drop(a.pool().copy_from(&vec![0xff; bytes.len()]));
            }
            fate.insist(|| a.close()).await.unwrap();
        };
        let receive = async {
            loop {
                match fate.insist(|| b.recv()).await {
                    Ok(received) => {
                        let number = received.immediate().unwrap();
                        assert!(received[..] == message(number));
                        arrived.push(number);
                    }
                    Err(error) => break assert_eq!(error.kind(), ErrorKind::Closed),
                }
            }
        };
        join!(send, receive);
        assert_delivered(&confirmed, &arrived);
    });
}

#[test]
fn a_send_that_waits_for_room_is_withdrawn_and_passes_its_turn_on() {
    run(async {
        let (a, b) = pair(&options().window(1)).await;
        a.send(b"first").await.unwrap();
        let (small, large, last) =
            (pending(a.send(b"never")), pending(a.send(&[0; 5000])), pending(a.send(b"last")));
        drop((small, large));
        assert_eq!(&b.recv().await.unwrap()[..], b"first");
        assert_eq!(&b.recv().await.unwrap()[..], b"last");
        last.await.unwrap();
    });
}

#[test]
fn no_immediate_or_its_credit_is_lost() {
    let fate = Fate::new();
    run(async {
        let (a, b) = pair(&options().raw(|raw| raw.send_depth(1)).lease_term(Duration::MAX)).await;
        let remote = a.request_memory(1000, Access::REMOTE).await.unwrap();
        let (mut confirmed, mut arrived) = (Vec::new(), Vec::new());
        let write = async {
            for number in 0..scaled(200) as u32 {
                let written = fate.of(remote.write(&[1; 1000], 0).immediate(number)).await;
                confirmed.extend(written.map(|written| written.map(|()| number).unwrap()));
            }
            a.close().await.unwrap();
        };
        let receive = async {
            while let Ok(number) = fate.insist(|| b.recv_immediate()).await {
                arrived.push(number);
            }
        };
        join!(write, receive);
        assert_delivered(&confirmed, &arrived);
    });
}

/// Starts a request. Another thread serves the peer, so without the stub the answer could come within the first poll.
fn unanswered<F: Future>(stub: &Stub, request: F) -> Pin<Box<F>> {
    stub.stalled(|| pending(request))
}

#[test]
fn no_lease_or_buffer_is_lost() {
    let fate = Fate::new();
    run(async {
        let few = options().max_leases(2).lease_term(Duration::MAX);
        let (a, b, stub) = stubbed_pair(&few.raw(|raw| raw.send_depth(2))).await;
        let (count, zeros) = (scaled(60) as u64, |end: &Connection| end.pool().zeroed(1000).unwrap());
        let lend = async {
            for number in 0..count {
                let mut loan = fate.insist(|| a.lend(zeros(&a), Access::REMOTE)).await.unwrap();
                let buffer = loop {
                    if let Some(ended) = fate.of(loan.ended()).await {
                        break ended.unwrap().0;
                    }
                };
                assert_eq!(buffer[..8], number.to_be_bytes());
            }
        };
        let borrow = async {
            for number in 0..count {
                let remote = fate.insist(|| b.recv_lent()).await.unwrap();
                remote.write(&number.to_be_bytes(), 0).await.unwrap();
                // Whatever is under way must not meet a revoked key.
                fate.of(remote.renew()).await.transpose().unwrap();
                fate.of(remote.write(&[1; 900], 16)).await.transpose().unwrap();
                if has(Need::Atomics) {
                    fate.of(remote.fetch_and_add(8, 1)).await.transpose().unwrap();
                    fate.of(remote.compare_and_swap(8, 1, 2)).await.transpose().unwrap();
                }
                fate.of(remote.read(zeros(&b), 0)).await.transpose().unwrap();
                remote.hand_back().unwrap();
            }
        };
        join!(lend, borrow);

        for _ in 0..count {
            // Memory that is granted too late is released, or the two leases would run out.
            timeout(Duration::from_micros(fate.below(2000) as u64), a.request_memory(1, Access::REMOTE))
                .await;
            drop(unanswered(&stub, a.request_memory(1, Access::REMOTE)));
            borrow_and_return(&a).await;
            assert_eq!(fate.insist(|| b.recv_handed_back()).await.unwrap().len(), 2);
        }
        works(&a, &b).await;
    });
}

/// Asks for 2 bytes and hands them back. The first request may overtake the releases of earlier ones.
async fn borrow_and_return(connection: &Connection) {
    drop(connection.request_memory(2, Access::REMOTE).await);
    connection.request_memory(2, Access::REMOTE).await.unwrap().hand_back().unwrap();
}

#[test]
fn forgotten_requests_hold_up_nobody() {
    run(async {
        let (a, _b, stub) = stubbed_pair(&options()).await;
        let remote = a.request_memory(8, Access::REMOTE).await.unwrap();
        for _ in 0..100 {
            std::mem::forget(unanswered(&stub, remote.renew()));
            remote.renew().await.unwrap();
        }
    });
}

#[test]
fn a_stream_loses_no_byte() {
    let (fate, bytes) = (Fate::new(), pattern(scaled(1 << 20).min(64 << 20), 1));
    run(async {
        let (a, b) = pair(&options().window(2).prefetch(0)).await;
        let (mut a, mut b, mut read) = (ByteStream::new(a), ByteStream::new(b), Vec::<u8>::new());
        let write = async {
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let piece = &rest[..fate.below(40_000).min(rest.len())];
                rest = &rest[fate.of(a.write(piece)).await.map_or(0, Result::unwrap)..];
            }
            while fate.of(a.close()).await.map(Result::unwrap).is_none() {}
        };
        let receive = async {
            loop {
                let mut piece = vec![0; 1 + fate.below(20_000)];
                match fate.of(b.read(&mut piece)).await.map(Result::unwrap) {
                    Some(0) => break,
                    count => read.extend(&piece[..count.unwrap_or(0)]),
                }
            }
        };
        join!(write, receive);
        assert!(read == bytes);
    });
}

#[test]
fn a_cancelled_accept_loses_no_client() {
    let (fate, options) = (Fate::new(), options());
    run(async {
        let listener = Listener::bind_with((host(), 0), &options).await.unwrap();
        for _ in 0..scaled(5) {
            let (a, b) = join!(
                Connection::connect_with(listener.local_addr(), &options),
                fate.insist(|| listener.accept())
            );
            works(&a.unwrap(), &b.unwrap().0).await;
        }
    });
}
