//! Queue pairs: what their two halves share, and how they stop.

mod requester;
mod responder;
mod sends;
mod states;

use std::collections::VecDeque;
use std::time::Duration;

use nix::errno::Errno;

use self::sends::Requester;
pub(super) use self::sends::{Datagram, Payload, Send, Work};
use super::agenda::Task;
use super::completions::{QueuedCompletion, completion};
use super::constants::*;
use super::devices::Devices;
use super::events::Reporter;
use super::packet::{Answer, Body, Flow, Packet, Path};
use super::receives::{Receive, ReceiveQueue};
use super::{Handle, NicIndex};
use crate::sys::ibv_qp_type::{IBV_QPT_RC, IBV_QPT_UD};
use crate::sys::ibv_wc_status::IBV_WC_WR_FLUSH_ERR;
use crate::sys::{self, ibv_sge};

/// What is fixed when a queue pair is created.
pub(super) struct Settings {
    pub(super) handle: Handle,
    pub(super) number: u32,
    pub(super) nic: NicIndex,
    pub(super) domain: Handle,
    pub(super) transport: u32,
    pub(super) send_completions: Handle,
    pub(super) receive_completions: Handle,
    pub(super) shared_queue: Option<Handle>,
    pub(super) capacities: sys::ibv_qp_cap,
    pub(super) signals_all: bool,
    pub(super) reporter: Reporter,
    /// What it counts against the limit on locked memory.
    pub(super) locked: usize,
}

pub(super) struct QueuePair {
    pub(super) settings: Settings,
    /// Its state, and all that the edges have set.
    attributes: sys::ibv_qp_attr,
    /// The way to its peer, once it is connected.
    path: Option<Path>,
    receives: ReceiveQueue,
    requester: Requester,
    responder: Responder,
}

/// What a queue pair remembers of its peer's requests.
#[derive(Default)]
struct Responder {
    /// The receive of a message that has not arrived whole.
    unfinished: Option<Receive>,
    /// Where the next packet of the current message starts, or 0 between messages.
    offset: usize,
    /// The sequence numbers and results of the latest atomics, which must not run twice.
    atomics: VecDeque<(u32, u64)>,
    has_heard: bool,
    has_left_shared_queue: bool,
}

impl Responder {
    fn take_unfinished(&mut self) -> Option<Receive> {
        self.unfinished.take()
    }

    /// Tells whether this is the first time.
    fn leave_shared_queue(&mut self) -> bool {
        !std::mem::replace(&mut self.has_left_shared_queue, true)
    }
}

impl QueuePair {
    pub(super) fn new(settings: Settings) -> Self {
        let sys::ibv_qp_cap { max_recv_wr, max_recv_sge, .. } = settings.capacities;
        Self {
            receives: ReceiveQueue::new(max_recv_wr, max_recv_sge, settings.domain),
            settings,
            attributes: sys::zeroed(),
            path: None,
            requester: Requester::default(),
            responder: Responder::default(),
        }
    }

    pub(super) fn state(&self) -> u32 {
        self.attributes.qp_state
    }

    fn is_reliable(&self) -> bool {
        self.settings.transport == IBV_QPT_RC
    }

    fn is_datagram(&self) -> bool {
        self.settings.transport == IBV_QPT_UD
    }

    /// The most bytes in one packet.
    fn mtu(&self) -> usize {
        128 << if self.is_datagram() { IBV_MTU_4096 } else { self.attributes.path_mtu }
    }

    pub(super) fn post_receive(
        &mut self,
        id: u64,
        segments: &[ibv_sge],
        devices: &mut Devices,
    ) -> Result<(), Errno> {
        if self.state() == IBV_QPS_RESET || self.settings.shared_queue.is_some() {
            return Err(Errno::EINVAL);
        }
        self.receives.post(id, segments)?;
        if self.state() == IBV_QPS_ERR {
            self.flush_soon(devices);
        }
        Ok(())
    }

    /// Fills one of its own packets that has arrived.
    pub(super) fn on_arrival(&mut self, packet: &mut Packet, devices: &mut Devices) {
        let is_filled = self.fill(packet, &devices.domains[&self.settings.domain]);
        match &packet.body {
            Body::Request(request) => {
                if !is_filled {
                    self.requester.fail_at(request.position, IBV_WC_LOC_PROT_ERR);
                }
                self.on_packet_gone(request.position, devices);
            }
            // The memory was taken away during the READ.
            Body::Reply(_) if !is_filled => self.fail(Some(IBV_EVENT_QP_ACCESS_ERR), devices),
            _ => {}
        }
    }

    /// Gives one of its own packets the bytes that it stands for, unless it has them. It tells whether it could.
    fn fill(&self, packet: &mut Packet, domain: &super::memory::Domain) -> bool {
        match &mut packet.body {
            Body::Request(request) if request.bytes.is_none() => {
                request.bytes = self.requester.bytes_at(request.position, domain, self.mtu());
                request.bytes.is_some()
            }
            Body::Reply(reply) => {
                let Answer::Unread { remote, part } = reply.answer else { return true };
                let bytes = domain.read(remote, part, self.settings.handle);
                let is_filled = bytes.is_some();
                reply.answer = bytes.map_or(Answer::Refused(IBV_WC_REM_ACCESS_ERR), Answer::Bytes);
                is_filled
            }
            _ => true,
        }
    }

    /// Takes a packet that was addressed to it.
    pub(super) fn receive(&mut self, packet: Packet, devices: &mut Devices) {
        let is_from_peer = self.path.is_none_or(|path| path.destination == packet.path.source);
        match packet.body {
            Body::Request(request) if is_from_peer => self.on_request(packet.path, request, devices),
            Body::Reply(reply) if is_from_peer => self.on_reply(reply, devices),
            _ => {}
        }
    }

    /// Stops sending, and lets go of all memory. The packets that have left go on without it, and may yet land.
    fn halt(&mut self, devices: &mut Devices) {
        let Settings { handle, nic, domain, .. } = self.settings;
        devices.agenda.set(Task::Retry(handle), None);
        for (_, lane) in devices.lanes.iter_mut().filter(|(way, _)| way.from == nic) {
            lane.withdraw(|flow| flow == Flow::Requests(handle));
            for packet in lane.packets_mut().filter(|packet| packet.sender == handle) {
                self.fill(packet, &devices.domains[&domain]);
            }
        }
    }

    /// Moves to ERR. The event is for a failure that no completion tells of.
    pub(super) fn fail(&mut self, event: Option<u32>, devices: &mut Devices) {
        if let Some(code) = event {
            self.settings.reporter.raise(code);
        }
        self.halt(devices);
        self.attributes.qp_state = IBV_QPS_ERR;
        self.flush_soon(devices);
    }

    fn flush_soon(&self, devices: &mut Devices) {
        devices.agenda.after(Duration::ZERO, Task::Flush(self.settings.handle));
    }

    /// Completes all the sends, and in ERR the receives too.
    pub(super) fn flush(&mut self, devices: &mut Devices) {
        // A NIC that has gone writes no completions.
        if devices.nics[self.settings.nic].is_removed {
            return;
        }
        self.flush_sends(devices);
        if self.state() != IBV_QPS_ERR {
            return;
        }
        let leaving = Task::LeaveSharedQueue(self.settings.handle);
        if self.settings.shared_queue.is_none() {
            self.flush_receives(devices);
        } else if !devices.agenda.has(leaving) {
            // The flush of a later send says nothing of the shared receives, so this comes well after it.
            devices.agenda.after(Duration::from_micros(300), leaving);
        }
    }

    pub(super) fn leave_shared_queue(&mut self, devices: &mut Devices) {
        if !devices.nics[self.settings.nic].is_removed && self.responder.leave_shared_queue() {
            self.flush_receives(devices);
            self.settings.reporter.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }

    fn flush_receives(&mut self, devices: &mut Devices) {
        while let Some(receive) = self.responder.take_unfinished().or_else(|| self.receives.take()) {
            let flushed =
                completion(receive.id, IBV_WC_WR_FLUSH_ERR, self.settings.number, &mut devices.garbage);
            self.complete_receive(flushed, false, devices);
        }
    }

    fn complete_receive(&self, completion: sys::ibv_wc, is_solicited: bool, devices: &mut Devices) {
        let entry = QueuedCompletion { completion, queue_pair: self.settings.handle, sends: 0 };
        devices.completion_queue(self.settings.receive_completions).push(entry, is_solicited);
    }

    /// Forgets all its requests, and the completions that have not been polled.
    pub(super) fn reset(&mut self, devices: &mut Devices) {
        self.halt(devices);
        let Settings { handle, send_completions, receive_completions, .. } = self.settings;
        devices.agenda.set(Task::Flush(handle), None);
        devices.agenda.set(Task::LeaveSharedQueue(handle), None);
        devices.completion_queue(send_completions).purge(handle);
        devices.completion_queue(receive_completions).purge(handle);
        self.attributes = sys::zeroed();
        self.path = None;
        self.receives.clear();
        self.requester = self.requester.successor();
        self.responder = Responder::default();
    }
}
