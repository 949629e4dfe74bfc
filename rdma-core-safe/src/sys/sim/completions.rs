//! Completion queues.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Handle;
use super::constants::IBV_EVENT_CQ_ERR;
use super::events::{Events, Reporter};
use crate::sys::ibv_wc_status::IBV_WC_SUCCESS;
use crate::sys::{self, ibv_wc};

/// A completion channel. Each event is the address of a completion queue's C object.
pub(super) type Channel = Events<usize>;

pub(super) struct CompletionQueue {
    pub(super) entries: VecDeque<QueuedCompletion>,
    pub(super) capacity: usize,
    pub(super) armed: Option<Armed>,
    pub(super) channel: Option<Arc<Channel>>,
    pub(super) reporter: Reporter,
    /// What it counts against the limit on locked memory.
    pub(super) locked: usize,
    pub(super) has_overrun: bool,
}

/// Which completion raises the next event. A queue that is armed for both is armed for any.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Armed {
    Solicited,
    Any,
}

pub(super) struct QueuedCompletion {
    pub(super) completion: ibv_wc,
    pub(super) queue_pair: Handle,
    /// The places in the send queue that polling it frees: its own, and those of the unsignalled sends before it.
    pub(super) sends: u32,
}

impl CompletionQueue {
    pub(super) fn push(&mut self, entry: QueuedCompletion, is_solicited: bool) {
        if self.has_overrun {
            return;
        }
        if self.entries.len() == self.capacity {
            self.has_overrun = true;
            return self.reporter.raise(IBV_EVENT_CQ_ERR);
        }
        let is_urgent = is_solicited || entry.completion.status != IBV_WC_SUCCESS;
        self.entries.push_back(entry);
        if self.armed.take_if(|armed| *armed == Armed::Any || is_urgent).is_some()
            && let Some(channel) = &self.channel
        {
            channel.push(self.reporter.object);
        }
    }

    pub(super) fn purge(&mut self, queue_pair: Handle) {
        self.entries.retain(|entry| entry.queue_pair != queue_pair);
    }
}

/// A completion with the only fields that every one defines. All the others are garbage.
pub(super) fn completion(id: u64, status: u32, queue_pair: u32, random: &mut fastrand::Rng) -> ibv_wc {
    let mut completion: ibv_wc = sys::zeroed();
    completion.wr_id = id;
    completion.status = status;
    completion.qp_num = queue_pair;
    completion.opcode = random.u32(..);
    completion.byte_len = random.u32(..);
    completion.imm_data_invalidated_rkey_union.imm_data = random.u32(..);
    completion.src_qp = random.u32(..);
    completion.wc_flags = random.u32(..);
    completion.pkey_index = random.u16(..);
    completion.slid = random.u16(..);
    completion.sl = random.u8(..);
    completion.dlid_path_bits = random.u8(..);
    completion
}
