//! The half of a queue pair that carries out its peer's requests, in order and once each.

use std::net::IpAddr;

use super::QueuePair;
use crate::sys::ibv_wc_flags as flag;
use crate::sys::ibv_wc_opcode::{IBV_WC_RECV, IBV_WC_RECV_RDMA_WITH_IMM};
use crate::sys::ibv_wc_status::IBV_WC_SUCCESS;
use crate::sys::sim::completions::completion;
use crate::sys::sim::constants::*;
use crate::sys::sim::devices::{Devices, MAX_READS};
use crate::sys::sim::packet::{Answer, Body, Packet, Path, Remote, Reply, Request, SEQUENCE_MASK, Verb};
use crate::sys::sim::receives::{Receive, total_len};

/// The room for the routing header in front of each datagram.
const HEADER_LEN: usize = 40;

/// Why a request was not carried out.
enum Refusal {
    NotReady,
    Invalid,
    Access,
    /// The receive was too short or its memory was not registered, and its completion has this status.
    Receive(u32),
}

impl QueuePair {
    pub(super) fn on_request(&mut self, path: Path, request: Request, devices: &mut Devices) {
        let is_receiving = (IBV_QPS_RTR..IBV_QPS_ERR).contains(&self.state());
        let is_admitted = request.transport == self.settings.transport
            && (!self.is_datagram() || request.queue_key == self.attributes.qkey);
        // A packet has no bytes if its sender could not read them, and so could not have sent it.
        let Some(bytes) = request.bytes.as_deref().filter(|_| is_receiving && is_admitted) else { return };
        let ahead = request.sequence.wrapping_sub(self.attributes.rq_psn) & SEQUENCE_MASK;
        if !self.is_reliable() && request.part.offset == 0 {
            // UC gives up a message that has lost a packet, and starts again at the next.
            self.responder.offset = 0;
        } else if self.is_reliable() && ahead > SEQUENCE_MASK / 2 {
            return self.on_duplicate(&request, devices);
        } else if ahead != 0 {
            return;
        }
        if !std::mem::replace(&mut self.responder.has_heard, true)
            && self.state() == IBV_QPS_RTR
            && self.path.is_some()
        {
            self.settings.reporter.raise(IBV_EVENT_COMM_EST);
        }
        let answer = match self.carry_out(path, &request, bytes, devices) {
            Ok(answer) => {
                self.attributes.rq_psn = (request.sequence + 1) & SEQUENCE_MASK;
                self.responder.offset = if request.part.is_last() { 0 } else { request.part.end() };
                answer
            }
            Err(refusal) => self.refuse(refusal, devices),
        };
        self.reply(request.sequence, answer, devices);
    }

    /// Answers again. A READ is read again too, and its key is checked again.
    fn on_duplicate(&mut self, request: &Request, devices: &mut Devices) {
        let answer = match request.verb {
            Verb::Send { .. } | Verb::Write { .. } => Answer::Done,
            // The memory is read at once, because the first answer may complete the READ, after which its key may
            // rightly end.
            Verb::Read(remote) => {
                let domain = &devices.domains[&self.settings.domain];
                let read = self.check_right(IBV_ACCESS_REMOTE_READ).and_then(|()| {
                    domain.read(remote, request.part, self.settings.handle).ok_or(Refusal::Access)
                });
                read.map_or_else(|refusal| self.refuse(refusal, devices), Answer::Bytes)
            }
            Verb::FetchAndAdd { .. } | Verb::CompareAndSwap { .. } => {
                let mut results = self.responder.atomics.iter();
                let Some((_, old)) = results.find(|(sequence, _)| *sequence == request.sequence) else {
                    return;
                };
                Answer::Bytes(old.to_ne_bytes().into())
            }
        };
        self.reply(request.sequence, answer, devices);
    }

    fn reply(&self, sequence: u32, answer: Answer, devices: &mut Devices) {
        if let Some(path) = self.path.filter(|_| self.is_reliable()) {
            let body = Body::Reply(Reply { to: self.attributes.dest_qp_num, sequence, answer });
            devices.send(self.settings.nic, Packet { path, sender: self.settings.handle, body });
        }
    }

    /// Fails the queue pair where the specification says so, and returns what an RC peer is told.
    fn refuse(&mut self, refusal: Refusal, devices: &mut Devices) -> Answer {
        let (event, status) = match refusal {
            Refusal::NotReady => return Answer::NotReady(self.attributes.min_rnr_timer),
            Refusal::Invalid => (IBV_EVENT_QP_REQ_ERR, IBV_WC_REM_INV_REQ_ERR),
            Refusal::Access => (IBV_EVENT_QP_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR),
            Refusal::Receive(status) => {
                let receive = self.responder.take_unfinished().expect("only a receive can fail so");
                let failed = completion(receive.id, status, self.settings.number, &mut devices.garbage);
                self.complete_receive(failed, false, devices);
                let is_too_long = status == IBV_WC_LOC_LEN_ERR;
                // A datagram that is too long is its sender's fault, and spoils only the receive that it met.
                if !(is_too_long && self.is_datagram()) {
                    self.fail(None, devices);
                }
                return Answer::Refused(if is_too_long { IBV_WC_REM_INV_REQ_ERR } else { IBV_WC_REM_OP_ERR });
            }
        };
        // UC and UD drop such a request in silence.
        if self.is_reliable() {
            self.fail(Some(event), devices);
        }
        Answer::Refused(status)
    }

    fn carry_out(
        &mut self,
        path: Path,
        request: &Request,
        bytes: &[u8],
        devices: &mut Devices,
    ) -> Result<Answer, Refusal> {
        let part = request.part;
        let handle = self.settings.handle;
        // Two ends with different MTUs fail here, since they disagree on the length of a packet.
        let is_framed = part.len == self.mtu() || (part.len < self.mtu() && part.is_last());
        let is_too_deep = !request.verb.carries_bytes() && request.reads > self.attributes.max_dest_rd_atomic;
        if !is_framed || part.offset != self.responder.offset || is_too_deep {
            return Err(Refusal::Invalid);
        }
        match request.verb {
            Verb::Send { invalidate, .. } => {
                self.place(path, request, bytes, devices)?;
                if part.is_last() {
                    if let Some(key) = invalidate {
                        devices
                            .domain(self.settings.domain)
                            .invalidate(key, handle)
                            .ok_or(Refusal::Access)?;
                    }
                    self.finish_receive(request, devices);
                }
                Ok(Answer::Done)
            }
            Verb::Write { remote, immediate } => {
                self.check_right(IBV_ACCESS_REMOTE_WRITE)?;
                let takes_receive = immediate.is_some() && part.is_last();
                if takes_receive {
                    self.take_receive(devices)?;
                }
                devices
                    .domain(self.settings.domain)
                    .write(remote, part, bytes, handle)
                    .ok_or(Refusal::Access)?;
                if takes_receive {
                    self.finish_receive(request, devices);
                }
                Ok(Answer::Done)
            }
            Verb::Read(remote) => self.read(remote, request, devices),
            Verb::FetchAndAdd { remote, addend } => {
                self.update(remote, request, devices, |old| old.wrapping_add(addend))
            }
            Verb::CompareAndSwap { remote, expected, new } => {
                self.update(remote, request, devices, |old| if old == expected { new } else { old })
            }
        }
    }

    fn check_right(&self, right: u32) -> Result<(), Refusal> {
        if self.attributes.qp_access_flags & right != 0 { Ok(()) } else { Err(Refusal::Invalid) }
    }

    fn read(&self, remote: Remote, request: &Request, devices: &Devices) -> Result<Answer, Refusal> {
        self.check_right(IBV_ACCESS_REMOTE_READ)?;
        let is_open =
            devices.domains[&self.settings.domain].may_read(remote, request.part, self.settings.handle);
        if is_open { Ok(Answer::Unread { remote, part: request.part }) } else { Err(Refusal::Access) }
    }

    fn update(
        &mut self,
        remote: Remote,
        request: &Request,
        devices: &mut Devices,
        new: impl Fn(u64) -> u64,
    ) -> Result<Answer, Refusal> {
        self.check_right(IBV_ACCESS_REMOTE_ATOMIC)?;
        if !remote.address.is_multiple_of(8) {
            return Err(Refusal::Invalid);
        }
        let old = devices.domain(self.settings.domain).update(remote, self.settings.handle, new);
        let old = old.ok_or(Refusal::Access)?;
        self.responder.atomics.push_front((request.sequence, old));
        self.responder.atomics.truncate(MAX_READS.into());
        Ok(Answer::Bytes(old.to_ne_bytes().into()))
    }

    /// The receive of the current message, which takes the next one if it has none yet.
    fn take_receive(&mut self, devices: &mut Devices) -> Result<&Receive, Refusal> {
        if self.responder.unfinished.is_none() {
            self.responder.unfinished = match self.settings.shared_queue {
                Some(shared) => devices.shared_queue(shared).take(),
                None => self.receives.take(),
            };
        }
        self.responder.unfinished.as_ref().ok_or(Refusal::NotReady)
    }

    /// Puts a packet of a SEND into its receive.
    fn place(
        &mut self,
        path: Path,
        request: &Request,
        bytes: &[u8],
        devices: &mut Devices,
    ) -> Result<(), Refusal> {
        let header = self.is_datagram().then(|| routing_header(path, bytes.len()));
        let offset = if header.is_some() { HEADER_LEN } else { request.part.offset };
        let receive = self.take_receive(devices)?;
        if (offset + bytes.len()) as u64 > total_len(&receive.segments) {
            return Err(Refusal::Receive(IBV_WC_LOC_LEN_ERR));
        }
        let scatter = |offset, bytes: &[u8]| {
            let placed = devices.domains[&receive.domain].scatter(&receive.segments, offset, bytes);
            placed.ok_or(Refusal::Receive(IBV_WC_LOC_PROT_ERR))
        };
        if let Some(header) = header {
            scatter(HEADER_LEN - header.len(), &header)?;
        }
        scatter(offset, bytes)
    }

    fn finish_receive(&mut self, request: &Request, devices: &mut Devices) {
        let receive = self.responder.take_unfinished().expect("the message has taken one");
        let mut done = completion(receive.id, IBV_WC_SUCCESS, self.settings.number, &mut devices.garbage);
        let (opcode, immediate, invalidated) = match request.verb {
            Verb::Send { immediate, invalidate } => (IBV_WC_RECV, immediate, invalidate),
            Verb::Write { immediate, .. } => (IBV_WC_RECV_RDMA_WITH_IMM, immediate, None),
            _ => unreachable!("no other request takes a receive"),
        };
        done.opcode = opcode;
        done.byte_len = request.part.total as u32;
        done.wc_flags = 0;
        for (word, bit) in [(immediate, flag::IBV_WC_WITH_IMM), (invalidated, flag::IBV_WC_WITH_INV)] {
            if let Some(word) = word {
                done.wc_flags |= bit.0;
                done.imm_data_invalidated_rkey_union.imm_data = word;
            }
        }
        if self.is_datagram() {
            done.wc_flags |= flag::IBV_WC_GRH.0;
            done.byte_len += HEADER_LEN as u32;
            done.src_qp = request.from;
        }
        self.complete_receive(done, request.is_solicited, devices);
    }
}

/// The IP header of a datagram. IPv4's is the second half of the room for it, and the first half is left alone.
fn routing_header(path: Path, payload_len: usize) -> Vec<u8> {
    const UDP: u8 = 17;
    const HOPS: u8 = 64;
    // The UDP header, the two transport headers and the checksum.
    let len = (payload_len + 32) as u16;
    let class = path.traffic_class;
    match (path.source, path.destination) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            let [high, low] = (len + 20).to_be_bytes();
            let start = [0x45, class, high, low, 0, 0, 0x40, 0, HOPS, UDP, 0, 0];
            let mut header = [&start[..], &source.octets(), &destination.octets()].concat();
            let sum: u32 = header.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
            header[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
            header
        }
        (IpAddr::V6(source), IpAddr::V6(destination)) => {
            let [high, low] = len.to_be_bytes();
            let start = [0x60 | class >> 4, class << 4, 0, 0, high, low, UDP, HOPS];
            [&start[..], &source.octets(), &destination.octets()].concat()
        }
        _ => unreachable!("a path has one version of IP"),
    }
}
