//! Ok means all of it, though the handle is dropped; and a task that only sends lets others run.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;
use std::{future, thread};

use async_io::Timer;
use futures::future::join_all;
use futures::{AsyncReadExt, AsyncWriteExt, TryStreamExt, join};
use rdma_async::managed::ByteStream;

use crate::support::managed::{options, pair, pair_at};
use crate::support::*;
use crate::{KIB, MIB, READ_WRITE, region, stubbed_pair};

#[test]
fn a_dropped_stream_is_delivered_to_a_reader_that_pauses_for_longer_than_the_timeout() {
    let (bytes, pause) = (pattern(grown(6 * MIB), 1), Duration::from_secs(grown(5) as u64));
    let deliver = async |seconds: usize| {
        let writing = options().raw(|raw| raw.timeout(Duration::from_secs(seconds as u64)));
        let (reader, writer) = pair_at(host(), &options(), &writing).await;
        let (mut reader, mut writer) = (ByteStream::new(reader), ByteStream::new(writer));
        // The two ends hold the last 6 MiB between them.
        let mut read = vec![0; bytes.len() - 6 * MIB];
        let (written, taken) = join!(writer.write_all(&bytes), reader.read_exact(&mut read));
        written.and(taken).unwrap();
        drop(writer);
        Timer::after(pause).await;
        reader.read_to_end(&mut read).await.unwrap();
        assert!(read == bytes, "{} of {} bytes arrived", read.len(), bytes.len());
    };
    // A soak also has the default timeout, which is 10 seconds.
    run(join_all(BTreeSet::from([2, grown(2).min(10)]).into_iter().map(deliver)));
}

#[test]
fn messages_arrive_though_their_connection_is_dropped() {
    run(async {
        let (a, b) = pair(&options()).await;
        let messages = Vec::from_iter((0..grown(48)).map(|number| pattern(number % 48 * 300, number as u64)));
        for (number, message) in messages.iter().enumerate() {
            match number % 2 {
                0 => a.send(message).await.unwrap(),
                _ => a.send(message).unsignalled().await.unwrap(),
            }
        }
        drop(a);
        let arrived: Vec<_> = b.messages().map_ok(|message| message.to_vec()).try_collect().await.unwrap();
        assert!(arrived == messages);
    });
}

#[test]
fn a_writer_does_not_wait_for_ever_behind_unsignalled_frames() {
    run(async {
        let ((a, b, stub), bytes) = (stubbed_pair().await, pattern(16 * KIB, 1));
        let (source, target) =
            (region(&a, vec![0; 64 * KIB], READ_WRITE), region(&b, vec![0; 64 * KIB], READ_WRITE));
        let (mut writer, mut reader) = (ByteStream::new(a.clone()), ByteStream::new(b));
        // A WRITE that takes over a second shrinks what may be in flight to 8 KiB. The three frames behind it are more.
        stub.on_poll(|_| 0);
        let slow = pending(a.write(&source, target.remote()));
        for frame in bytes[..12 * KIB].chunks(4 * KIB) {
            writer.write_all(frame).await.unwrap();
        }
        Timer::after(Duration::from_millis(1100)).await;
        stub.clear();
        slow.await.unwrap();

        soon(writer.write_all(&bytes[12 * KIB..])).await.unwrap();
        let mut read = vec![0; bytes.len()];
        reader.read_exact(&mut read).await.unwrap();
        assert!(read == bytes);
    });
}

/// Sends after each millisecond of work, and returns the most sends that were made with no yield between them.
async fn longest_turn(count: usize, mut send: impl AsyncFnMut(&[u8])) -> usize {
    let (turn, mut longest) = (Cell::new(0), 0);
    let mut task = pin!(async {
        for _ in 0..count {
            // The device keeps up with this, so no send has to wait.
            thread::sleep(Duration::from_millis(1));
            send(&[0; 64]).await;
            turn.set(turn.get() + 1);
        }
    });
    future::poll_fn(|context| {
        let poll = task.as_mut().poll(context);
        longest = longest.max(turn.take());
        poll
    })
    .await;
    longest
}

#[test]
fn a_task_that_works_and_sends_in_a_loop_yields_once_in_128_sends() {
    run(async {
        let (count, options) = (grown(300), options().window(4096));
        let (a, _b) = pair(&options).await;
        let longest = longest_turn(count, async |bytes| a.send(bytes).await.unwrap()).await;
        assert!(longest <= 128, "{longest} sends");

        let (c, _d) = pair(&options).await;
        let mut stream = ByteStream::new(c);
        let longest = longest_turn(count, async |bytes| stream.write_all(bytes).await.unwrap()).await;
        assert!(longest <= 128, "{longest} writes");
    });
}
