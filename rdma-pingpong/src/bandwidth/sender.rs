//! One lane's requests, for one size.

use std::ops::Range;

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Access, Buffer, Completion, Region, RemoteRegion, Request, Result, SharedBuffer};

use super::arguments::{Arguments, Operation};
use super::credits::Allowance;
use super::queue::{Queues, Work};
use super::wire::{Key, Layout};
use crate::wiring::End;

/// Longer messages are posted and signalled one by one, since a doorbell and a completion cost little
/// beside them. The watchdog then sees a slow run advance, and Soft-RoCE is a tenth faster.
const LONGEST_IN_A_CHAIN: usize = 8 << 10;

pub(super) struct Sender<'a> {
    end: &'a End,
    tag: u64,
    source: Source,
    /// WRITEs and READs take turns among these.
    targets: Vec<RemoteRegion>,
    allowance: Option<Allowance<'a>>,
    depth: u64,
    chain_len: u64,
    total: u64,
    posted: u64,
    pub(super) finished: u64,
}

enum Source {
    Send(SharedBuffer),
    Write(SharedBuffer),
    /// The buffers that no READ has.
    Read(Vec<Buffer>),
    /// For a device that would otherwise register each READ's destination.
    ReadInto(Region),
}

impl<'a> Sender<'a> {
    /// One for each lane, whose peers have these keys.
    pub(super) fn all(
        arguments: &Arguments,
        queues: &'a Queues,
        size: usize,
        layout: Layout,
        keys: &[Key],
    ) -> Result<Vec<Self>> {
        let total = arguments.iters();
        let sender = |(lane, source): (usize, Source)| {
            let target = |offset| keys[lane].memory(size.max(layout.page as usize))?.slice(offset..);
            let targets = layout.offsets(size).filter(|_| arguments.op != Operation::Send).map(target);
            let words = queues.exposed.as_ref().filter(|_| queues.uses_credits);
            let depth = match &source {
                Source::Read(idle) => idle.len() as u64,
                _ => arguments.tx_depth.into(),
            };
            Ok(Self {
                end: &queues.lanes[lane],
                tag: Work::Request.tag(lane),
                source,
                targets: targets.collect::<Result<_>>()?,
                allowance: words.map(|words| Allowance::new(words, lane, total)).transpose()?,
                depth,
                chain_len: if size > LONGEST_IN_A_CHAIN { 1 } else { depth },
                total,
                posted: 0,
                finished: 0,
            })
        };
        sources(arguments, queues, size)?.into_iter().enumerate().map(sender).collect()
    }

    /// Posts as many as the queue and the credits allow.
    #[inline]
    pub(super) fn fill(&mut self) -> Result<()> {
        let mut end = self.total.min(self.finished + self.depth);
        if let Some(allowance) = &self.allowance {
            end = end.min(allowance.limit(self.posted)?);
        }
        while self.posted < end {
            match self.post(self.posted..end.min(self.posted + self.chain_len))? {
                // The device gave a shorter queue than was asked for.
                0 => break,
                taken => self.posted += taken as u64,
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn complete(&mut self, completion: Completion) -> Result<()> {
        self.finished += 1;
        if let (Some(buffer), Source::Read(idle)) = (completion.into_result()?, &mut self.source) {
            idle.push(buffer);
        }
        Ok(())
    }

    /// Posts nothing more, and returns how many it has posted in all.
    pub(super) fn stop(&mut self) -> u64 {
        self.total = self.posted;
        self.total
    }

    /// Posts these messages as chains. The queue pair signals the last of each chain by itself.
    fn post(&mut self, numbers: Range<u64>) -> Result<usize> {
        let Self { end, tag, ref targets, .. } = *self;
        let tagged = |request: Request<'static, Rc>| (request.unsignalled(), tag);
        let in_turn = |number: u64| targets[number as usize % targets.len()];
        Ok(match &mut self.source {
            Source::Send(data) => end.post_send_batch(&mut numbers.map(|_| tagged(Request::send(&*data)))),
            Source::Write(data) => end
                .post_send_batch(&mut numbers.map(|number| tagged(Request::write(&*data, in_turn(number))))),
            Source::Read(idle) => end.post_send_batch(
                &mut numbers.map_while(|number| Some(tagged(Request::read(idle.pop()?, in_turn(number))))),
            ),
            Source::ReadInto(region) => end.post_send_batch(
                &mut numbers.map(|number| (Request::read_into(&*region, in_turn(number)).unsignalled(), tag)),
            ),
        }?)
    }
}

/// One for each lane.
fn sources(arguments: &Arguments, queues: &Queues, size: usize) -> Result<Vec<Source>> {
    let lanes = queues.lanes.iter();
    if arguments.op != Operation::Read {
        let mut data = queues.pool.zeroed(size)?;
        crate::pattern::fill(&mut data, 0);
        let data = data.freeze();
        let source = if arguments.op == Operation::Send { Source::Send } else { Source::Write };
        return Ok(lanes.map(|_| source(data.clone())).collect());
    }
    if queues.device().quirks().registers_read_destinations() {
        let region = Region::anonymous(queues.pool.domain(), size, Access::REMOTE_WRITE)?;
        return Ok(lanes.map(|_| Source::ReadInto(region.clone())).collect());
    }
    let most = arguments.iters().min(arguments.tx_depth.into()) as usize;
    Ok(queues.buffers(size, most)?.into_iter().map(Source::Read).collect())
}
