//! The messages by which two ids connect and disconnect. They travel on the links, beside the queue pairs' packets.

use std::time::Duration;

use nix::errno::Errno;

use super::{EventData, IdStage, Manager};
use crate::sys::rdma_cm_event_type::*;
use crate::sys::sim::agenda::Task;
use crate::sys::sim::constants::*;
use crate::sys::sim::devices::{Devices, MAX_READS};
use crate::sys::sim::link::Way;
use crate::sys::sim::message::{Message, MessageKind, Offer};
use crate::sys::sim::packet::{Body, Packet, Path, address_vector};
use crate::sys::sim::{Handle, NicIndex};
use crate::sys::{self, ibv_qp_attr_mask as Mask};

/// A message that is lost is sent again this often, for as long as an id waits for an answer.
const RESEND_INTERVAL: Duration = Duration::from_secs(1);
const RESENDS: u32 = 60;

/// The reasons for a rejection, from the InfiniBand specification.
const TIMED_OUT: i32 = 4;
const NO_SUCH_ID: i32 = 6;
const NO_LISTENER: i32 = 8;
const REJECTED_BY_PROGRAM: i32 = 28;
const NO_DATAGRAM_SERVICE: i32 = 1;
const DATAGRAM_REJECTED: i32 = 2;

/// The wire has no length for private data, so it arrives padded to its limit.
fn pad(mut private_data: Vec<u8>, limit: usize) -> Result<Vec<u8>, Errno> {
    if private_data.len() > limit {
        return Err(Errno::EINVAL);
    }
    private_data.resize(limit, 0);
    Ok(private_data)
}

impl Manager {
    /// Completes an id's offer, whose private data has these limits on a connection and for datagrams.
    fn complete(&mut self, handle: Handle, offer: Offer, limits: [usize; 2]) -> Result<Offer, Errno> {
        let id = self.id(handle);
        if offer.initiator_depth.max(offer.responder_depth) > MAX_READS {
            return Err(Errno::EINVAL);
        }
        let private_data = pad(offer.private_data, limits[usize::from(id.is_datagram())])?;
        Ok(Offer { private_data, sequence: id.sequence, ..offer })
    }

    pub(crate) fn connect(
        &mut self,
        handle: Handle,
        offer: Offer,
        devices: &mut Devices,
    ) -> Result<(), Errno> {
        self.id(handle).expect(&[IdStage::RouteResolved])?;
        let offer = self.complete(handle, offer, [56, 180])?;
        let id = self.id(handle);
        id.retries = offer.retries;
        let (client, server) = id.local.zip(id.remote).expect("it has a route");
        let request = MessageKind::Request { space: id.space, client, server, options: id.options, offer };
        self.ask(handle, request, IdStage::Connecting, devices);
        Ok(())
    }

    pub(crate) fn accept(
        &mut self,
        handle: Handle,
        offer: Offer,
        devices: &mut Devices,
    ) -> Result<(), Errno> {
        self.id(handle).expect(&[IdStage::Requested])?;
        let answer = MessageKind::Accept(self.complete(handle, offer, [196, 136])?);
        match self.id(handle).is_datagram() {
            true => self.tell(handle, answer, IdStage::Ended, devices),
            false => self.ask(handle, answer, IdStage::Accepted, devices),
        }
        Ok(())
    }

    pub(crate) fn establish(&mut self, handle: Handle, devices: &mut Devices) -> Result<(), Errno> {
        self.id(handle).expect(&[IdStage::Answered])?;
        self.tell(handle, MessageKind::Confirm, IdStage::Established, devices);
        Ok(())
    }

    pub(crate) fn reject(
        &mut self,
        handle: Handle,
        reason: Vec<u8>,
        devices: &mut Devices,
    ) -> Result<(), Errno> {
        let id = self.id(handle);
        id.expect(&[IdStage::Requested, IdStage::Answered, IdStage::Accepted])?;
        let rejection = match id.is_datagram() {
            true => MessageKind::Reject { reason: DATAGRAM_REJECTED, private_data: pad(reason, 136)? },
            false => MessageKind::Reject { reason: REJECTED_BY_PROGRAM, private_data: pad(reason, 148)? },
        };
        self.tell(handle, rejection, IdStage::Ended, devices);
        Ok(())
    }

    /// Like Linux, this sends nothing for a connection that is not established, and does not say so.
    pub(crate) fn disconnect(&mut self, handle: Handle, devices: &mut Devices) -> Result<(), Errno> {
        use IdStage::*;
        let id = self.id(handle);
        match id.stage {
            Established => self.ask(handle, MessageKind::Disconnect, Disconnecting, devices),
            PeerLeft => self.tell(handle, MessageKind::Disconnected, Ended, devices),
            _ => id.expect(&[Connecting, Answered, Requested, Accepted, Disconnecting, Ended])?,
        }
        Ok(())
    }

    /// Sends what an id owes its peer when it is destroyed.
    pub(super) fn say_goodbye(&mut self, handle: Handle, devices: &mut Devices) {
        if self.id(handle).stage == IdStage::Connecting {
            let rejection = MessageKind::Reject { reason: TIMED_OUT, private_data: Vec::new() };
            return self.tell(handle, rejection, IdStage::Ended, devices);
        }
        // The id's stage allows at most one of these calls to send anything, so their errors mean nothing.
        let _ = self.reject(handle, Vec::new(), devices);
        let _ = self.disconnect(handle, devices);
    }

    /// Sends a message that needs no answer.
    fn tell(&mut self, handle: Handle, kind: MessageKind, stage: IdStage, devices: &mut Devices) {
        self.enter(handle, stage, devices);
        let id = self.id(handle);
        let (nic, path) = id.nic.zip(id.path()).expect("it has a route");
        let to = id.peer.as_ref().map(|&(peer, _)| peer);
        self.send(nic, message(path, handle, to, kind), devices);
    }

    /// Sends a message, and waits for its answer.
    fn ask(&mut self, handle: Handle, kind: MessageKind, stage: IdStage, devices: &mut Devices) {
        self.tell(handle, kind, stage, devices);
        devices.agenda.after(RESEND_INTERVAL * (RESENDS + 1), Task::EndWait(handle));
    }

    fn send(&mut self, nic: NicIndex, packet: Packet, devices: &mut Devices) {
        if let Some(lost) = devices.send(nic, packet) {
            self.resend_later(nic, lost, devices);
        }
    }

    /// A real manager repeats a message until it is answered. Repeating just those that were lost does the same.
    pub(crate) fn resend_later(&mut self, nic: NicIndex, mut packet: Packet, devices: &mut Devices) {
        let Body::Manager(message) = &mut packet.body else { unreachable!("it is a manager's") };
        if message.resends < RESENDS && !devices.nics[nic].is_removed {
            message.resends += 1;
            let handle = devices.new_handle();
            self.lost.insert(handle, (nic, packet));
            devices.agenda.after(RESEND_INTERVAL, Task::Resend(handle));
        }
    }

    pub(crate) fn resend(&mut self, handle: Handle, devices: &mut Devices) {
        let (nic, packet) = self.lost.remove(&handle).expect("it was put there with its task");
        // A client that has given up asks no more.
        let is_request = matches!(
            &packet.body,
            Body::Manager(message) if matches!(message.kind, MessageKind::Request { .. })
        );
        if !is_request || self.ids.get(&packet.sender).is_some_and(|id| id.stage == IdStage::Connecting) {
            self.send(nic, packet, devices);
        }
    }

    pub(crate) fn receive(&mut self, way: Way, packet: Packet, devices: &mut Devices) {
        use IdStage::*;
        let Body::Manager(received) = &packet.body else { unreachable!("it is a manager's") };
        let answer = |kind| message(packet.path.reversed(), 0, Some(packet.sender), kind);
        let rejection = |reason| answer(MessageKind::Reject { reason, private_data: Vec::new() });
        if let MessageKind::Request { space, server, .. } = received.kind {
            let listener = self.listener(devices.nics[way.to].host, space, server);
            return match listener {
                Some(listener) if listener.unread.len() < listener.backlog => {
                    self.on_request(listener.handle, way.to, packet, devices)
                }
                Some(_) => self.resend_later(way.from, packet, devices),
                None if space == sys::rdma_port_space::RDMA_PS_UDP => {
                    self.send(way.to, rejection(NO_DATAGRAM_SERVICE), devices)
                }
                None => self.send(way.to, rejection(NO_LISTENER), devices),
            };
        }
        // A client that gives up before it has an answer does not know the server's id.
        let id = match received.to {
            Some(handle) => self.ids.get(&handle),
            None => {
                self.ids.values().find(|id| id.peer.as_ref().is_some_and(|&(peer, _)| peer == packet.sender))
            }
        };
        let handle = id.map_or(0, |id| id.handle);
        let stage = id.map_or(Removed, |id| id.stage);
        let is_datagram = id.is_some_and(|id| id.is_datagram());
        let (stage, code, status, detail) = match (received.kind.clone(), stage) {
            (MessageKind::Accept(offer), Connecting) if is_datagram => (
                Ended,
                RDMA_CM_EVENT_ESTABLISHED,
                0,
                EventData::Destination {
                    address: packet.path.source,
                    traffic_class: packet.path.traffic_class,
                    offer,
                },
            ),
            (MessageKind::Accept(offer), Connecting) => {
                self.id(handle).peer = Some((packet.sender, offer.clone()));
                (Answered, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, EventData::Offer(offer))
            }
            (MessageKind::Accept(_), _) => return self.send(way.to, rejection(NO_SUCH_ID), devices),
            (MessageKind::Confirm, Accepted) => (Established, RDMA_CM_EVENT_ESTABLISHED, 0, EventData::None),
            // A server does not hear that the client of a lookup has gone.
            (MessageKind::Reject { .. }, Requested) if is_datagram => return,
            (
                MessageKind::Reject { reason, private_data },
                Connecting | Answered | Requested | Accepted | Established,
            ) => {
                let code = if is_datagram { RDMA_CM_EVENT_UNREACHABLE } else { RDMA_CM_EVENT_REJECTED };
                (Ended, code, reason, EventData::Offer(Offer { private_data, ..Offer::default() }))
            }
            (MessageKind::Disconnect, Accepted | Established) => {
                (PeerLeft, RDMA_CM_EVENT_DISCONNECTED, 0, EventData::None)
            }
            (MessageKind::Disconnect, _) => {
                return self.send(way.to, answer(MessageKind::Disconnected), devices);
            }
            (MessageKind::Disconnected, Disconnecting) => {
                (Ended, RDMA_CM_EVENT_DISCONNECTED, 0, EventData::None)
            }
            _ => return,
        };
        self.enter(handle, stage, devices);
        self.raise(handle, code, status, detail);
    }

    fn on_request(&mut self, listener: Handle, nic: NicIndex, packet: Packet, devices: &mut Devices) {
        let Body::Manager(message) = packet.body else { unreachable!("it is a manager's") };
        let MessageKind::Request { space, client, server, options, offer } = message.kind else {
            unreachable!("it is a request")
        };
        let events = self.id(listener).events.clone();
        let handle = self.create(devices.nics[nic].host, space, events, devices);
        self.id(listener).unread.insert(handle);
        let id = self.id(handle);
        id.stage = IdStage::Requested;
        id.listener = Some(listener);
        id.nic = Some(nic);
        id.local = Some(server);
        id.remote = Some(client);
        id.options = options;
        id.retries = offer.retries;
        id.peer = Some((packet.sender, offer.clone()));
        self.raise(handle, RDMA_CM_EVENT_CONNECT_REQUEST, 0, EventData::Offer(offer));
    }

    /// The attributes for the edge of an id's queue pair to `state`.
    pub(crate) fn attributes(
        &mut self,
        handle: Handle,
        state: u32,
        devices: &Devices,
    ) -> Result<(sys::ibv_qp_attr, Mask), Errno> {
        let id = self.id(handle);
        let mut edge = sys::ibv_qp_attr { qp_state: state, port_num: 1, ..sys::zeroed() };
        if state == IBV_QPS_INIT {
            return Ok((
                edge,
                Mask::IBV_QP_STATE | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
            ));
        }
        id.expect(&[IdStage::Answered, IdStage::Requested, IdStage::Accepted, IdStage::Established])?;
        let (_, peer) = id.peer.as_ref().expect("it has a peer");
        let (nic, path) = id.nic.zip(id.path()).expect("it has a route");
        let mask = match state {
            IBV_QPS_RTR => {
                edge.ah_attr = address_vector(path.destination, path.traffic_class);
                let own = devices.nics[nic].addresses.iter().position(|&address| address == path.source);
                edge.ah_attr.grh.sgid_index = own.expect("it is bound to that NIC") as u8;
                edge.path_mtu = IBV_MTU_4096;
                edge.dest_qp_num = peer.queue_pair;
                edge.rq_psn = peer.sequence;
                edge.max_dest_rd_atomic = peer.initiator_depth;
                let route =
                    Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
                route | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER
            }
            IBV_QPS_RTS => {
                edge.sq_psn = id.sequence;
                edge.timeout = id.options.ack_timeout;
                edge.retry_cnt = id.retries.min(7);
                edge.rnr_retry = peer.rnr_retries.min(7);
                edge.max_rd_atomic = peer.responder_depth;
                let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
                retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC
            }
            _ => return Err(Errno::EINVAL),
        };
        Ok((edge, mask | Mask::IBV_QP_STATE))
    }
}

fn message(path: Path, sender: Handle, to: Option<Handle>, kind: MessageKind) -> Packet {
    Packet { path, sender, body: Body::Manager(Box::new(Message { to, kind, resends: 0 })) }
}
