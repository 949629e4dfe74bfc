//! Receive queues, a queue pair's own or shared.

use std::collections::VecDeque;

use nix::errno::Errno;

use super::Handle;
use super::constants::IBV_EVENT_SRQ_LIMIT_REACHED;
use super::events::Reporter;
use crate::sys::ibv_sge;

pub(super) struct Receive {
    pub(super) id: u64,
    pub(super) segments: Vec<ibv_sge>,
    /// The domain of its keys, which is its queue's.
    pub(super) domain: Handle,
}

pub(super) struct ReceiveQueue {
    posted: VecDeque<Receive>,
    depth: usize,
    max_segments: usize,
    domain: Handle,
}

impl ReceiveQueue {
    pub(super) fn new(depth: u32, max_segments: u32, domain: Handle) -> Self {
        Self { posted: VecDeque::new(), depth: depth as usize, max_segments: max_segments as usize, domain }
    }

    pub(super) fn post(&mut self, id: u64, segments: &[ibv_sge]) -> Result<(), Errno> {
        if segments.len() > self.max_segments {
            return Err(Errno::EINVAL);
        }
        if self.posted.len() == self.depth {
            return Err(Errno::ENOMEM);
        }
        self.posted.push_back(Receive { id, segments: segments.into(), domain: self.domain });
        Ok(())
    }

    pub(super) fn take(&mut self) -> Option<Receive> {
        self.posted.pop_front()
    }

    pub(super) fn clear(&mut self) {
        self.posted.clear();
    }
}

pub(super) struct SharedQueue {
    pub(super) queue: ReceiveQueue,
    /// The number of receives below which it raises an event, once; 0 if it is not armed.
    pub(super) limit: usize,
    pub(super) reporter: Reporter,
    /// What it counts against the limit on locked memory.
    pub(super) locked: usize,
}

impl SharedQueue {
    pub(super) fn take(&mut self) -> Option<Receive> {
        let receive = self.queue.take()?;
        if self.queue.posted.len() < self.limit {
            self.limit = 0;
            self.reporter.raise(IBV_EVENT_SRQ_LIMIT_REACHED);
        }
        Some(receive)
    }
}

/// The bytes that a list of segments holds.
pub(super) fn total_len(segments: &[ibv_sge]) -> u64 {
    segments.iter().map(|segment| u64::from(segment.length)).sum()
}
