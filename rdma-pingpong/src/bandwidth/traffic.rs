//! The timed loops.

use std::ops::Range;
use std::time::{Duration, Instant};
use std::{future, thread};

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{
    Access, Buffer, CompletionQueue, Error, ErrorKind, Region, RemoteRegion, Request, Result, SharedBuffer,
};

use super::arguments::Operation;
use super::credits::{Allowance, Grants};
use super::queue::Queue;
use super::wire::Key;
use crate::spin::until_completion;
use crate::watchdog::Progress;

/// The memory for outstanding READs or receives. perftest lets them all share one buffer, which is a
/// data race, so here each has its own.
const BUFFER_BUDGET: usize = 32 << 20;

/// Longer messages are posted and signalled one by one, since a doorbell and a completion cost little
/// beside them. The watchdog then sees a slow run advance, and Soft-RoCE is a tenth faster.
const LONGEST_IN_A_CHAIN: usize = 8 << 10;

/// Up to `count` buffers: as many as the budget and the limit on locked memory allow, and at least one.
fn buffers(queue: &Queue, size: usize, count: u32) -> Result<Vec<Buffer>> {
    // With two, one message can be under way while the other's buffer is posted again.
    let wanted = (BUFFER_BUDGET / size).max(2).min(queue.depth).min(count as usize);
    let mut buffers = vec![queue.pool.zeroed(size)?];
    buffers.extend((1..wanted).map_while(|_| queue.pool.zeroed(size).ok()));
    Ok(buffers)
}

/// The client's requests for one size.
pub(super) struct Sender<'a> {
    queue: &'a Queue,
    size: usize,
    count: u32,
    source: Source,
    allowance: Option<Allowance<'a>>,
}

enum Source {
    Send(SharedBuffer),
    Write {
        data: SharedBuffer,
        targets: Vec<RemoteRegion>,
    },
    Read {
        idle: Vec<Buffer>,
        targets: Vec<RemoteRegion>,
    },
    /// For a device that would otherwise register each READ's destination.
    ReadInto {
        region: Region,
        targets: Vec<RemoteRegion>,
    },
}

impl<'a> Sender<'a> {
    /// WRITEs and READs take turns among `targets`.
    pub(super) fn new(
        queue: &'a Queue,
        operation: Operation,
        size: usize,
        count: u32,
        targets: Vec<RemoteRegion>,
    ) -> Result<Self> {
        let data = || {
            let mut buffer = queue.pool.zeroed(size)?;
            crate::pattern::fill(&mut buffer, 0);
            Ok::<_, Error>(buffer.freeze())
        };
        let source = match operation {
            Operation::Send => Source::Send(data()?),
            Operation::Write => Source::Write { data: data()?, targets },
            Operation::Read if queue.pool.domain().context().quirks().registers_read_destinations() => {
                Source::ReadInto {
                    region: Region::anonymous(queue.pool.domain(), size, Access::REMOTE_WRITE)?,
                    targets,
                }
            }
            Operation::Read => Source::Read { idle: buffers(queue, size, count)?, targets },
        };
        let word = queue.exposed.as_ref().filter(|_| queue.uses_credits);
        let allowance = word.map(|word| Allowance::new(word, count as usize)).transpose()?;
        Ok(Self { queue, size, count, source, allowance })
    }

    /// Keeps the send queue full until all are done. The time runs from the first post to the last completion.
    pub(super) async fn run(mut self, progress: &Progress) -> Result<Duration> {
        let depth = match &self.source {
            Source::Read { idle, .. } => idle.len(),
            _ => self.queue.depth,
        };
        let at_once = if self.size > LONGEST_IN_A_CHAIN { 1 } else { depth };
        let mut completions = Vec::with_capacity(depth + CompletionQueue::BATCH);
        let total = self.count as usize;
        let mut posted = 0;
        let mut finished = 0;
        let start = Instant::now();
        while finished < total {
            let mut end = total.min(finished + depth);
            if let Some(allowance) = &self.allowance {
                end = end.min(allowance.limit(posted)?);
                // Credits arrive with no completion.
                if end <= finished && posted == finished {
                    if progress.has_stalled() {
                        return future::pending().await;
                    }
                    thread::yield_now();
                    continue;
                }
            }
            while posted < end {
                match self.post(posted..end.min(posted + at_once))? {
                    // The device gave a shorter queue than was asked for.
                    0 => break,
                    taken => posted += taken,
                }
            }
            until_completion(self.queue.pair.send_completions(), &mut completions, progress).await?;
            finished += completions.len();
            for completion in completions.drain(..) {
                if let (Some(buffer), Source::Read { idle, .. }) =
                    (completion.into_result()?, &mut self.source)
                {
                    idle.push(buffer);
                }
            }
            progress.set_finished(finished as u32);
        }
        Ok(start.elapsed())
    }

    /// Posts these messages as chains. The queue pair signals the last of each chain by itself.
    fn post(&mut self, numbers: Range<usize>) -> Result<usize> {
        let pair = &self.queue.pair;
        let tagged = |request: Request<'static, Rc>| (request.unsignalled(), 0);
        let in_turn = |targets: &[RemoteRegion], number: usize| targets[number % targets.len()];
        Ok(match &mut self.source {
            Source::Send(data) => pair.post_send_batch(&mut numbers.map(|_| tagged(Request::send(&*data)))),
            Source::Write { data, targets } => pair.post_send_batch(
                &mut numbers.map(|number| tagged(Request::write(&*data, in_turn(targets, number)))),
            ),
            Source::Read { idle, targets } => pair.post_send_batch(
                &mut numbers
                    .map_while(|number| Some(tagged(Request::read(idle.pop()?, in_turn(targets, number))))),
            ),
            Source::ReadInto { region, targets } => pair.post_send_batch(
                &mut numbers
                    .map(|number| (Request::read_into(&*region, in_turn(targets, number)).unsignalled(), 0)),
            ),
        }?)
    }
}

/// A send server's receives for one size.
pub(super) struct Receiver<'a> {
    queue: &'a Queue,
    size: usize,
    count: u32,
    posted: usize,
    /// With credits a whole window of receives must be posted, however long. So they all share one region.
    credits: Option<(Grants, Region)>,
}

impl<'a> Receiver<'a> {
    /// Posts the first receives, so that the client can be told to start.
    pub(super) fn new(queue: &'a Queue, size: usize, count: u32, client: &Key) -> Result<Self> {
        if queue.uses_credits {
            let region = Region::anonymous(queue.pool.domain(), size, Access::LOCAL_WRITE)?;
            let posted = queue.depth.min(count as usize);
            (0..posted).try_for_each(|_| queue.pair.post_receive_into(&region, 0))?;
            let credits = Some((Grants::new(client.memory(4)?, count as usize), region));
            return Ok(Self { posted, queue, size, count, credits });
        }
        let mut buffers = buffers(queue, size, count)?.into_iter().map(|buffer| (buffer, 0));
        Ok(Self { posted: queue.pair.post_receive_batch(&mut buffers)?, queue, size, count, credits: None })
    }

    /// Takes all the messages. It leaves no receive posted, since the next size needs longer ones.
    pub(super) async fn run(mut self, progress: &Progress) -> Result<Duration> {
        let pair = &self.queue.pair;
        let total = self.count as usize;
        let mut finished = 0;
        let mut completions = Vec::with_capacity(self.posted);
        let mut idle = Vec::with_capacity(self.posted);
        let start = Instant::now();
        while finished < total {
            until_completion(pair.receive_completions(), &mut completions, progress).await?;
            if self.credits.is_some() {
                completions
                    .retain(|completion| completion.received_len().is_some() || !completion.is_success());
            }
            finished += completions.len();
            for completion in completions.drain(..) {
                if let Some(len) = completion.received_len().filter(|&len| len != self.size) {
                    let cause = format_args!("the client sent {len} bytes, not {}", self.size);
                    return Err(Error::new(ErrorKind::InvalidInput, cause));
                }
                idle.extend(completion.into_result()?);
            }
            if let Some((grants, region)) = &mut self.credits {
                let posted = total.min(finished + self.queue.depth);
                (self.posted..posted).try_for_each(|_| pair.post_receive_into(&*region, 0))?;
                self.posted = posted;
                grants.update(self.queue, finished)?;
            }
            let wanted = idle.len().min(total - self.posted);
            self.posted += pair.post_receive_batch(&mut idle.drain(..wanted).map(|buffer| (buffer, 0)))?;
            progress.set_finished(finished as u32);
        }
        Ok(start.elapsed())
    }
}
