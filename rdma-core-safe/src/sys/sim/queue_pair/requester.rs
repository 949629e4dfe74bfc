//! The half of a queue pair that sends requests, repeats them, and completes them in order.

use std::time::Duration;

use nix::errno::Errno;

use super::QueuePair;
use super::sends::{Begun, MAX_IN_FLIGHT, Payload, Send, Work};
use crate::sys::ibv_wc_status::{IBV_WC_BAD_RESP_ERR, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};
use crate::sys::sim::agenda::Task;
use crate::sys::sim::completions::{QueuedCompletion, completion};
use crate::sys::sim::constants::*;
use crate::sys::sim::devices::{Devices, MAX_MESSAGE_LEN};
use crate::sys::sim::link::Way;
use crate::sys::sim::memory::Domain;
use crate::sys::sim::packet::{Answer, Body, Packet, Path, Reply, Request, SEQUENCE_MASK, Verb};

/// The count of receiver-not-ready retries that means "for ever".
const ENDLESS: u8 = 7;

impl QueuePair {
    pub(crate) fn post_send(&mut self, send: Send, devices: &mut Devices) -> Result<(), Errno> {
        let capacities = self.settings.capacities;
        let is_known = match send.work {
            Work::Remote(Verb::Send { invalidate: None, .. }) => true,
            _ if send.reads() => self.is_reliable() && matches!(send.payload, Payload::Segments(_)),
            _ => !self.is_datagram(),
        };
        if !is_known || self.state() < IBV_QPS_RTS || send.segments().len() > capacities.max_send_sge as usize
        {
            return Err(Errno::EINVAL);
        }
        if self.requester.occupied == capacities.max_send_wr {
            return Err(Errno::ENOMEM);
        }
        self.requester.occupied += 1;
        self.requester.waiting.push_back(send);
        match self.state() {
            IBV_QPS_SQE | IBV_QPS_ERR => self.flush_soon(devices),
            _ => self.advance(devices),
        }
        Ok(())
    }

    /// Frees the places of sends whose completion has been polled.
    pub(crate) fn free_sends(&mut self, count: u32) {
        self.requester.occupied -= count;
    }

    fn is_sending(&self) -> bool {
        matches!(self.state(), IBV_QPS_RTS | IBV_QPS_SQD)
    }

    /// Does all that it can do now.
    pub(super) fn advance(&mut self, devices: &mut Devices) {
        while self.is_sending()
            && (self.end_oldest(devices) || self.send_packet(devices) || self.begin(devices))
        {}
        if self.state() == IBV_QPS_SQD && !self.is_draining() && self.attributes.en_sqd_async_notify != 0 {
            self.attributes.en_sqd_async_notify = 0;
            self.settings.reporter.raise(IBV_EVENT_SQ_DRAINED);
        }
        let requester = &self.requester;
        let timer = Task::Retry(self.settings.handle);
        let awaits_reply = self.is_reliable() && self.is_sending() && requester.answered < requester.next;
        if let Some(timeout) = self.ack_timeout().filter(|_| awaits_reply && !devices.agenda.has(timer)) {
            devices.agenda.after(timeout, timer);
        }
    }

    fn ack_timeout(&self) -> Option<Duration> {
        (self.attributes.timeout != 0).then(|| Duration::from_nanos(4096 << self.attributes.timeout))
    }

    /// Begins the next request if its turn has come, and tells whether it did.
    fn begin(&mut self, devices: &mut Devices) -> bool {
        let requester = &self.requester;
        let Some(send) = requester.waiting.front() else { return false };
        let must_wait = self.state() != IBV_QPS_RTS
            || requester.next != requester.end
            || requester.begun.back().is_some_and(|last| last.failure.is_some())
            || (send.is_fenced && requester.reads != 0)
            || (send.reads() && requester.reads >= self.attributes.max_rd_atomic.max(1))
            || (!matches!(send.work, Work::Remote(_)) && requester.is_busy());
        if must_wait {
            return false;
        }
        let send = self.requester.waiting.pop_front().expect("it was just seen");
        let outcome = self.check(&send, devices.domain(self.settings.domain));
        let requester = &mut self.requester;
        let packets = requester.end..requester.end + outcome.unwrap_or(0);
        requester.end = packets.end;
        requester.reads += u8::from(send.reads());
        let failure = outcome.err();
        requester.begun.push_back(Begun { send, packets, reads: requester.reads, travelling: 0, failure });
        true
    }

    /// Carries out a local request, or checks a remote one. It returns the number of packets, or the failure's status.
    fn check(&self, send: &Send, domain: &mut Domain) -> Result<u64, u32> {
        let handle = self.settings.handle;
        let len = send.len();
        let mtu = self.mtu() as u64;
        match send.work {
            Work::Bind(bind) => domain.bind(bind, handle).map(|()| 0).ok_or(IBV_WC_MW_BIND_ERR),
            Work::Invalidate(key) => domain.invalidate(key, handle).map(|()| 0).ok_or(IBV_WC_MW_BIND_ERR),
            Work::Remote(Verb::FetchAndAdd { .. } | Verb::CompareAndSwap { .. }) if len != 8 => {
                Err(IBV_WC_LOC_LEN_ERR)
            }
            _ if len > MAX_MESSAGE_LEN.into() || (self.is_datagram() && len > mtu) => Err(IBV_WC_LOC_LEN_ERR),
            _ if send.reads() && self.attributes.max_rd_atomic == 0 => Err(IBV_WC_LOC_QP_OP_ERR),
            Work::Remote(_) => Ok(len.div_ceil(mtu).max(1)),
        }
    }

    /// Sends the next packet if the window has room, and tells whether anything has changed.
    fn send_packet(&mut self, devices: &mut Devices) -> bool {
        let requester = &self.requester;
        let position = requester.next;
        let on_the_way =
            if self.is_reliable() { position - requester.answered } else { requester.travelling };
        if requester.is_paused || on_the_way >= MAX_IN_FLIGHT - requester.narrowing {
            return false;
        }
        let Some(index) = requester.find(position).filter(|&index| requester.begun[index].failure.is_none())
        else {
            return false;
        };
        match self.packet(&requester.begun[index], position, devices) {
            Ok((path, request)) => {
                let sent = self.transmit(path, request, devices);
                self.requester.next += 1;
                if !self.is_reliable() {
                    self.requester.begun[index].travelling += sent;
                    self.requester.travelling += sent as u64;
                }
            }
            Err(status) => self.requester.begun[index].failure = Some(status),
        }
        true
    }

    fn sequence_at(&self, position: u64) -> u32 {
        self.attributes.sq_psn.wrapping_add((position - self.requester.origin) as u32) & SEQUENCE_MASK
    }

    fn packet(&self, begun: &Begun, position: u64, devices: &Devices) -> Result<(Path, Request), u32> {
        let send = &begun.send;
        let part = begun.part(position, self.mtu());
        let Work::Remote(verb) = send.work else { unreachable!("a local request has no packets") };
        if let Payload::Segments(segments) = &send.payload
            && !devices.domains[&self.settings.domain].opens(segments, part)
        {
            return Err(IBV_WC_LOC_PROT_ERR);
        }
        let (path, to, queue_key) = match send.datagram {
            Some(to) => {
                // A key with its top bit set stands for the queue pair's own.
                let key = if to.queue_key >> 31 == 0 { to.queue_key } else { self.attributes.qkey };
                (devices.address_handles.get(&to.address_handle).copied(), to.queue_pair, key)
            }
            None => (self.path, self.attributes.dest_qp_num, 0),
        };
        let request = Request {
            from: self.settings.number,
            to,
            transport: self.settings.transport,
            queue_key,
            sequence: self.sequence_at(position),
            position,
            verb,
            part,
            is_solicited: send.is_solicited,
            reads: begun.reads,
            bytes: None,
        };
        Ok((path.ok_or(IBV_WC_LOC_QP_OP_ERR)?, request))
    }

    /// Returns how many packets got onto a link. A group gets one for each queue pair that is attached to it.
    fn transmit(&self, path: Path, request: Request, devices: &mut Devices) -> usize {
        let from = self.settings.nic;
        let sender = self.settings.handle;
        let packet = |request| Packet { path, sender, body: Body::Request(request) };
        if !(self.is_datagram() && path.destination.is_multicast()) {
            return devices.send(from, packet(request)).is_none().into();
        }
        let group = (path.destination, 0)..=(path.destination, u32::MAX);
        let members = devices.present_nics().flat_map(|(to, nic)| {
            nic.attachments.range(group.clone()).map(move |&(_, number)| (Way { from, to }, number))
        });
        let members = Vec::from_iter(members);
        let is_sent =
            |&(way, to): &_| devices.send_along(way, packet(Request { to, ..request.clone() })).is_none();
        members.into_iter().filter(is_sent).count()
    }

    /// Notes that one of its packets has been delivered or lost.
    pub(crate) fn on_packet_gone(&mut self, position: u64, devices: &mut Devices) {
        if !self.is_reliable()
            && let Some(index) = self.requester.find(position)
        {
            self.requester.begun[index].travelling -= 1;
            self.requester.travelling -= 1;
        }
        self.advance(devices);
    }

    /// Only the reply to the oldest packet counts. If that is lost, the packet is repeated and answered again.
    pub(super) fn on_reply(&mut self, reply: Reply, devices: &mut Devices) {
        let position = self.requester.answered;
        let is_awaited =
            self.is_reliable() && self.is_sending() && reply.sequence == self.sequence_at(position);
        let Some(index) = self.requester.find(position).filter(|_| is_awaited) else { return };
        let begun = &self.requester.begun[index];
        let part = begun.part(position, self.mtu());
        let outcome = match reply.answer {
            Answer::NotReady(timer) => return self.on_not_ready(timer, devices),
            Answer::Refused(status) => Err(status),
            Answer::Done if !begun.send.reads() => Ok(()),
            Answer::Bytes(bytes) if begun.send.reads() && bytes.len() == part.len => {
                let domain = &devices.domains[&self.settings.domain];
                domain.scatter(begun.send.segments(), part.offset, &bytes).ok_or(IBV_WC_LOC_PROT_ERR)
            }
            _ => Err(IBV_WC_BAD_RESP_ERR),
        };
        let requester = &mut self.requester;
        match outcome {
            Ok(()) => {
                requester.answered += 1;
                requester.next = requester.next.max(requester.answered);
                requester.narrowing = requester.narrowing.saturating_sub(1);
                requester.timeouts = 0;
                requester.not_ready = 0;
                requester.is_paused = false;
                devices.agenda.set(Task::Retry(self.settings.handle), None);
            }
            Err(status) => requester.fail_at(position, status),
        }
        self.advance(devices);
    }

    fn on_not_ready(&mut self, timer: u8, devices: &mut Devices) {
        let requester = &mut self.requester;
        if requester.is_paused {
            return;
        }
        if self.attributes.rnr_retry != ENDLESS {
            if requester.not_ready >= self.attributes.rnr_retry {
                requester.fail_at(requester.answered, IBV_WC_RNR_RETRY_EXC_ERR);
                return self.advance(devices);
            }
            requester.not_ready += 1;
        }
        requester.timeouts = 0;
        requester.is_paused = true;
        requester.go_back();
        devices.agenda.after(not_ready_wait(timer), Task::Retry(self.settings.handle));
    }

    /// Goes on after its timer.
    pub(crate) fn retry(&mut self, devices: &mut Devices) {
        if self.requester.is_paused {
            self.requester.is_paused = false;
        } else if !self.is_reply_coming(devices) {
            let requester = &mut self.requester;
            if requester.timeouts >= self.attributes.retry_cnt {
                requester.fail_at(requester.answered, IBV_WC_RETRY_EXC_ERR);
            }
            requester.timeouts += 1;
            requester.go_back();
        }
        self.advance(devices);
    }

    /// Whether the awaited packet or its reply is on a link that is quick enough for the ack timeout. If so, the
    /// timer has only overtaken it because this process was kept from running, which no NIC would notice.
    fn is_reply_coming(&self, devices: &Devices) -> bool {
        let Some(peer) = self.path.and_then(|path| devices.nic_with(path.destination)) else { return false };
        let nic = self.settings.nic;
        let position = self.requester.answered;
        let ways = [Way { from: nic, to: peer }, Way { from: peer, to: nic }];
        let lanes = || ways.iter().filter_map(|way| devices.lanes.get(way));
        let is_awaited = |packet: &Packet| match &packet.body {
            Body::Request(request) => packet.sender == self.settings.handle && request.position == position,
            Body::Reply(reply) => {
                reply.to == self.settings.number && reply.sequence == self.sequence_at(position)
            }
            Body::Manager(_) => false,
        };
        Some(lanes().map(|lane| lane.delay()).sum()) < self.ack_timeout()
            && lanes().any(|lane| lane.is_moving(is_awaited))
    }

    /// Ends the oldest request if it has finished or failed, and tells whether it did.
    fn end_oldest(&mut self, devices: &mut Devices) -> bool {
        let requester = &self.requester;
        let Some(oldest) = requester.begun.front() else { return false };
        let progress = if self.is_reliable() { requester.answered } else { requester.next };
        if oldest.failure.is_none() && (progress < oldest.packets.end || oldest.travelling != 0) {
            return false;
        }
        let status = oldest.failure.unwrap_or(IBV_WC_SUCCESS);
        if status != IBV_WC_SUCCESS {
            self.fail(None, devices);
            // On UC and UD only the send queue fails.
            if !self.is_reliable() {
                self.attributes.qp_state = IBV_QPS_SQE;
            }
        }
        let oldest = self.requester.begun.pop_front().expect("it was just seen");
        self.requester.reads -= u8::from(oldest.send.reads());
        self.complete_send(&oldest.send, status, devices);
        true
    }

    pub(super) fn flush_sends(&mut self, devices: &mut Devices) {
        let requester = &mut self.requester;
        let begun = std::mem::take(&mut requester.begun).into_iter().map(|begun| begun.send);
        let sends = begun.chain(std::mem::take(&mut requester.waiting));
        requester.next = requester.end;
        requester.travelling = 0;
        for send in sends {
            self.complete_send(&send, IBV_WC_WR_FLUSH_ERR, devices);
        }
    }

    fn complete_send(&mut self, send: &Send, status: u32, devices: &mut Devices) {
        self.requester.unreported += 1;
        if status == IBV_WC_SUCCESS && !send.is_signalled && !self.settings.signals_all {
            return;
        }
        let mut completion = completion(send.id, status, self.settings.number, &mut devices.garbage);
        if status == IBV_WC_SUCCESS {
            completion.opcode = send.opcode();
            completion.wc_flags = 0;
            if send.reads() {
                completion.byte_len = send.len() as u32;
            }
        }
        let sends = std::mem::take(&mut self.requester.unreported);
        let entry = QueuedCompletion { completion, queue_pair: self.settings.handle, sends };
        devices.completion_queue(self.settings.send_completions).push(entry, false);
    }
}

/// The time that the code of a receiver-not-ready timer stands for: 10, 20, 30, 40, 60, 80, 120 µs and so on.
fn not_ready_wait(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { code };
    let tens = match code {
        1 => 1,
        even if even % 2 == 0 => 1 << (even / 2),
        odd => 3 << (odd / 2 - 1),
    };
    Duration::from_micros(10 * tens)
}
