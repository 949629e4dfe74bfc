//! The timed loops of a client and a server.

use std::time::{Duration, Instant};

use rdma_core_safe::{Buffer, Error, Status};

use super::arguments::Arguments;
use super::contents::Contents;
use super::link::Link;
use crate::statistics::Statistics;
use crate::watchdog::Progress;

/// Returns the time that all the round trips took. Each reads the clock once.
pub(super) async fn ping(
    link: &mut impl Link,
    arguments: &Arguments,
    statistics: &mut Statistics,
    progress: &Progress,
) -> Result<Duration, String> {
    let mut contents = if arguments.chk { Contents::Pattern } else { Contents::Unchecked };
    let mut message = link.pool().zeroed(arguments.size).map_err(explain)?;
    let start = Instant::now();
    let mut lap = start;
    for round in 0..arguments.common.iters {
        contents.prepare(&mut message, round);
        transmit(link, message, round + 1 == arguments.common.iters, progress).await?;
        message = link.receive(progress).await.map_err(explain)?;
        if message.len() != arguments.size {
            return Err(wrong_size(message.len(), arguments.size));
        }
        contents.check(&message, round)?;
        statistics.record(next_lap(&mut lap));
        progress.set_finished(round + 1);
    }
    Ok(lap - start)
}

/// As [`ping`]. A server's round trips run from one arrival to the next, so it records one fewer.
pub(super) async fn pong(
    link: &mut impl Link,
    arguments: &Arguments,
    statistics: &mut Statistics,
    progress: &Progress,
) -> Result<Duration, String> {
    let mut contents = if arguments.chk { Contents::Undecided } else { Contents::Unchecked };
    let start = Instant::now();
    let mut lap = start;
    for round in 0..arguments.common.iters {
        let message = link.receive(progress).await.map_err(explain)?;
        if message.len() != arguments.size {
            // A reply of our size spares the client its timeout, and shows it the cause.
            if let Ok(reply) = link.pool().zeroed(arguments.size) {
                let _ = link.send(reply, progress).await;
            }
            return Err(wrong_size(message.len(), arguments.size));
        }
        contents.check(&message, round)?;
        let time = next_lap(&mut lap);
        if round != 0 {
            statistics.record(time);
        }
        transmit(link, message, round + 1 == arguments.common.iters, progress).await?;
        progress.set_finished(round + 1);
    }
    Ok(start.elapsed())
}

/// The last message waits for its completion. The connection would otherwise end by asking with an empty WRITE, which
/// fails the queue pair of a peer that allows no WRITEs, perhaps before that has seen its own last completion.
#[inline]
async fn transmit(
    link: &mut impl Link,
    message: Buffer,
    is_last: bool,
    progress: &Progress,
) -> Result<(), String> {
    let sent = if is_last { link.send(message, progress).await } else { link.ask(message, progress).await };
    sent.map_err(explain)
}

#[inline]
fn next_lap(lap: &mut Instant) -> Duration {
    let previous = std::mem::replace(lap, Instant::now());
    *lap - previous
}

fn wrong_size(theirs: usize, ours: usize) -> String {
    format!("the peer sent {theirs} bytes, not {ours}; give both ends the same --size")
}

/// Adds what a failed request most likely means in a pingpong.
#[cold]
fn explain(error: Error) -> String {
    match error.status() {
        Some(Status::RetriesExceeded) => format!("{error}; it may have died, or been given fewer --iters"),
        Some(
            Status::LocalLength
            | Status::LocalOperation
            | Status::RemoteInvalidRequest
            | Status::RemoteOperation
            | Status::Flushed,
        ) => format!("{error}; give both ends the same --size and --mtu"),
        _ => error.to_string(),
    }
}
