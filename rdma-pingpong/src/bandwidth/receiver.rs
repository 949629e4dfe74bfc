//! One lane's receives in a send test, for one size.

use rdma_core_safe::{Access, Buffer, Completion, Error, ErrorKind, Region, Result};

use super::credits::Grants;
use super::queue::{Queues, Work};
use super::wire::Key;
use crate::wiring::End;

pub(super) struct Receiver<'a> {
    end: &'a End,
    tag: u64,
    memory: Memory,
    size: usize,
    depth: u64,
    total: u64,
    posted: u64,
    pub(super) finished: u64,
}

enum Memory {
    /// The buffers that no receive has.
    Own(Vec<Buffer>),
    /// With credits a whole window of receives must be posted, however long. So they all share one region.
    Shared(Region, Grants),
}

impl<'a> Receiver<'a> {
    /// One for each lane, whose peers have these keys. Their first receives are posted, so the peer can be told to start.
    pub(super) fn all(queues: &'a Queues, size: usize, total: u64, keys: &[Key]) -> Result<Vec<Self>> {
        let depth = total.min(queues.receive_depth as u64);
        let memories: Vec<_> = if queues.uses_credits {
            let region = Region::anonymous(queues.pool.domain(), size, Access::LOCAL_WRITE)?;
            let shared = |key: &Key| Ok(Memory::Shared(region.clone(), Grants::new(key.memory(4)?, total)));
            keys.iter().map(shared).collect::<Result<_>>()?
        } else {
            queues.buffers(size, depth as usize)?.into_iter().map(Memory::Own).collect()
        };
        let receiver = |(lane, memory)| {
            let (end, tag) = (&queues.lanes[lane], Work::Receive.tag(lane));
            let mut receiver = Self { end, tag, memory, size, depth, total, posted: 0, finished: 0 };
            receiver.fill().map(|()| receiver)
        };
        memories.into_iter().enumerate().map(receiver).collect()
    }

    /// Replaces the receives that were used. It posts no more than will be, since the next size needs longer ones.
    #[inline]
    pub(super) fn fill(&mut self) -> Result<()> {
        let wanted = (self.total.min(self.finished + self.depth) - self.posted) as usize;
        match &mut self.memory {
            Memory::Own(idle) if idle.is_empty() => {}
            Memory::Own(idle) => {
                let mut receives = idle.drain(..wanted.min(idle.len())).map(|buffer| (buffer, self.tag));
                self.posted += self.end.post_receive_batch(&mut receives)? as u64;
            }
            Memory::Shared(region, grants) => {
                (0..wanted).try_for_each(|_| self.end.post_receive_into(&*region, self.tag))?;
                self.posted += wanted as u64;
                grants.update(self.end, self.finished)?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn complete(&mut self, completion: Completion) -> Result<()> {
        self.finished += 1;
        if let Some(len) = completion.received_len().filter(|&len| len != self.size) {
            let cause = format_args!("the peer sent {len} bytes, not {}", self.size);
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        if let (Some(buffer), Memory::Own(idle)) = (completion.into_result()?, &mut self.memory) {
            idle.push(buffer);
        }
        Ok(())
    }
}
