//! The connection manager: its ids, their events, and their ends.

mod addresses;
mod handshake;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use nix::errno::Errno;

use super::agenda::Task;
use super::devices::Devices;
use super::message::{IdOptions, Offer};
use super::packet::{Packet, Path};
use super::{Handle, NicIndex};
use crate::sys::rdma_cm_event_type::*;
use crate::sys::rdma_port_space::RDMA_PS_UDP;

/// Linux's for a route on RoCE, which is about half a second.
const DEFAULT_ACK_TIMEOUT: u8 = 17;

#[derive(Default)]
pub(super) struct Manager {
    ids: BTreeMap<Handle, Id>,
    /// The ids that are bound to each port number of each host and port space.
    ports: BTreeMap<(usize, u32, u16), Vec<Handle>>,
    /// The latest port number that was chosen for an id.
    last_port: Option<u16>,
    /// The messages that were lost and will be sent again, each with its NIC.
    lost: BTreeMap<Handle, (NicIndex, Packet)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum IdStage {
    Idle,
    Bound,
    Listening,
    /// It waits for its peer's address to come within reach.
    Resolving,
    AddressResolved,
    RouteResolved,
    /// A client that has sent its request.
    Connecting,
    /// A client that has its answer.
    Answered,
    /// A server that has a request.
    Requested,
    /// A server that has sent its answer.
    Accepted,
    Established,
    Disconnecting,
    /// Its peer has disconnected, and waits for it to do the same.
    PeerLeft,
    Ended,
    Removed,
}

pub(super) struct Id {
    handle: Handle,
    host: usize,
    stage: IdStage,
    pub(super) space: u32,
    events: Arc<dyn EventSink>,
    /// The address of its C object. A request's id gets that when its event is read.
    pub(super) object: Option<usize>,
    /// The listener of a request whose event has not been read.
    listener: Option<Handle>,
    /// Such requests, if it is that listener.
    unread: BTreeSet<Handle>,
    pub(super) nic: Option<NicIndex>,
    pub(super) local: Option<SocketAddr>,
    pub(super) remote: Option<SocketAddr>,
    pub(super) options: IdOptions,
    backlog: usize,
    /// Its first sequence number.
    sequence: u32,
    /// Its peer's id, and what that has said.
    peer: Option<(Handle, Offer)>,
    /// The retry count that the client has chosen for both ends.
    retries: u8,
}

/// Where an id reports its events.
pub(super) trait EventSink: Send + Sync {
    fn push(&self, event: Event);
    /// Discards the unread events of an id that is destroyed.
    fn discard(&self, id: Handle);
}

pub(super) struct Event {
    pub(super) id: Handle,
    pub(super) code: u32,
    pub(super) status: i32,
    pub(super) detail: EventData,
}

pub(super) enum EventData {
    None,
    Offer(Offer),
    /// A datagram service or a multicast group.
    Destination {
        address: IpAddr,
        traffic_class: u8,
        offer: Offer,
    },
}

impl Id {
    fn is_datagram(&self) -> bool {
        self.space == RDMA_PS_UDP
    }

    fn expect(&self, stages: &[IdStage]) -> Result<(), Errno> {
        match self.stage {
            IdStage::Removed => Err(Errno::ENODEV),
            stage if stages.contains(&stage) => Ok(()),
            _ => Err(Errno::EINVAL),
        }
    }

    fn path(&self) -> Option<Path> {
        let traffic_class = self.options.type_of_service;
        Some(Path { source: self.local?.ip(), destination: self.remote?.ip(), traffic_class })
    }
}

impl Manager {
    pub(super) fn id(&mut self, handle: Handle) -> &mut Id {
        self.ids.get_mut(&handle).expect("an id's events and deadlines end with it")
    }

    pub(super) fn create(
        &mut self,
        host: usize,
        space: u32,
        events: Arc<dyn EventSink>,
        devices: &mut Devices,
    ) -> Handle {
        let handle = devices.new_handle();
        let options = IdOptions {
            type_of_service: 0,
            ack_timeout: DEFAULT_ACK_TIMEOUT,
            reuses_address: false,
            is_only_v6: false,
        };
        let id = Id {
            handle,
            host,
            stage: IdStage::Idle,
            space,
            events,
            object: None,
            listener: None,
            unread: BTreeSet::new(),
            nic: None,
            local: None,
            remote: None,
            options,
            backlog: 0,
            sequence: devices.random.u32(..1 << 24),
            peer: None,
            retries: 0,
        };
        self.ids.insert(handle, id);
        handle
    }

    /// Destroys an id, with its unread events and the requests that those would have brought.
    pub(super) fn destroy(&mut self, handle: Handle, devices: &mut Devices) {
        self.leave(handle, devices);
        let id = self.ids.remove(&handle).expect("it was just seen");
        id.events.discard(handle);
        for request in id.unread {
            self.destroy(request, devices);
        }
    }

    /// Notes that an id's event has been read. If that brought a request, it returns the listener.
    pub(super) fn take_listener(&mut self, handle: Handle) -> Option<Handle> {
        let listener = self.id(handle).listener.take()?;
        self.id(listener).unread.remove(&handle);
        Some(listener)
    }

    /// Tells an id's peer that it is going, and frees its port.
    fn leave(&mut self, handle: Handle, devices: &mut Devices) {
        self.say_goodbye(handle, devices);
        self.release_port(handle);
        self.enter(handle, IdStage::Removed, devices);
    }

    /// Changes an id's stage, which ends its wait for whatever it awaited.
    fn enter(&mut self, handle: Handle, stage: IdStage, devices: &mut Devices) {
        self.id(handle).stage = stage;
        devices.agenda.set(Task::EndWait(handle), None);
    }

    fn raise(&self, id: Handle, code: u32, status: i32, detail: EventData) {
        self.ids[&id].events.push(Event { id, code, status, detail });
    }

    /// Tells an id the outcome of its wait, which is a failure unless it waits for an address that it can reach.
    pub(super) fn end_wait(&mut self, handle: Handle, devices: &mut Devices) {
        let timed_out = -(Errno::ETIMEDOUT as i32);
        let (stage, code, status) = match self.ids[&handle].stage {
            IdStage::Resolving if self.reaches_peer(handle, devices) => {
                (IdStage::AddressResolved, RDMA_CM_EVENT_ADDR_RESOLVED, 0)
            }
            IdStage::Resolving => (IdStage::Bound, RDMA_CM_EVENT_ADDR_ERROR, timed_out),
            IdStage::Disconnecting => (IdStage::Ended, RDMA_CM_EVENT_DISCONNECTED, timed_out),
            _ => (IdStage::Ended, RDMA_CM_EVENT_UNREACHABLE, timed_out),
        };
        self.enter(handle, stage, devices);
        self.raise(handle, code, status, EventData::None);
    }

    pub(super) fn remove_nic(&mut self, nic: NicIndex, devices: &mut Devices) {
        self.remove_where(|id| id.nic == Some(nic), devices);
    }

    /// Ends the ids of a host that no NIC has taken with it, such as a listener on a wildcard.
    pub(super) fn kill(&mut self, host: usize, devices: &mut Devices) {
        self.remove_where(|id| id.host == host, devices);
    }

    fn remove_where(&mut self, is_gone: impl Fn(&Id) -> bool, devices: &mut Devices) {
        let gone = self.ids.values().filter(|id| id.stage != IdStage::Removed && is_gone(id));
        for handle in Vec::from_iter(gone.map(|id| id.handle)) {
            self.leave(handle, devices);
            self.raise(handle, RDMA_CM_EVENT_DEVICE_REMOVAL, 0, EventData::None);
        }
    }
}
