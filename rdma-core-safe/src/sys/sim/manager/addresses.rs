//! Binding, listening, and finding the NIC that reaches an address.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use nix::errno::Errno;

use super::{EventData, Id, IdStage, Manager};
use crate::sys::rdma_cm_event_type::*;
use crate::sys::sim::agenda::Task;
use crate::sys::sim::devices::Devices;
use crate::sys::sim::link::Way;
use crate::sys::sim::message::Offer;
use crate::sys::sim::packet::gid;
use crate::sys::sim::{Handle, NicIndex};

/// Linux's ports for an id that names none.
const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;

/// The most requests that wait for one listener.
const MAX_BACKLOG: usize = 1024;

impl Id {
    fn keeps_to_its_family(&self, address: IpAddr) -> bool {
        address.is_ipv4() || self.options.is_only_v6
    }

    /// Whether it listens for requests to this address.
    fn hears(&self, address: IpAddr) -> bool {
        let Some(own) = self.local.map(|local| local.ip()).filter(|_| self.stage == IdStage::Listening)
        else {
            return false;
        };
        let covers = own.is_ipv4() == address.is_ipv4() || !self.keeps_to_its_family(own);
        own == address || (own.is_unspecified() && covers)
    }
}

impl Manager {
    pub(crate) fn bind(
        &mut self,
        handle: Handle,
        mut address: SocketAddr,
        devices: &mut Devices,
    ) -> Result<(), Errno> {
        let id = &self.ids[&handle];
        id.expect(&[IdStage::Idle])?;
        let nic = devices.nic_with(address.ip()).filter(|&nic| devices.nics[nic].host == id.host);
        if nic.is_none() && !address.ip().is_unspecified() {
            return Err(Errno::EADDRNOTAVAIL);
        }
        if address.port() == 0 {
            // They are handed out in turn, so that a test which counts on a port that it has freed finds it free.
            let last = self.last_port.unwrap_or_else(|| devices.random.u16(EPHEMERAL));
            let mut ports = (last + 1..=*EPHEMERAL.end()).chain(*EPHEMERAL.start()..=last);
            let free = ports.find(|&port| !self.ports.contains_key(&(id.host, id.space, port)));
            address.set_port(free.ok_or(Errno::EADDRNOTAVAIL)?);
            self.last_port = Some(address.port());
        }
        self.check_port(id, address, id.options.reuses_address)?;
        self.ports.entry((id.host, id.space, address.port())).or_default().push(handle);
        let id = self.id(handle);
        id.nic = nic;
        id.local = Some(address);
        id.stage = IdStage::Bound;
        Ok(())
    }

    /// Checks an address against the other ids on its port, by Linux's rules.
    fn check_port(&self, id: &Id, address: SocketAddr, may_share: bool) -> Result<(), Errno> {
        let ours = address.ip();
        for other in
            self.bound_to(id.host, id.space, address.port()).filter(|other| other.handle != id.handle)
        {
            let theirs = other.local.expect("it is bound").ip();
            let is_shared = may_share && other.options.reuses_address && other.stage != IdStage::Listening;
            let is_apart = ours.is_ipv4() != theirs.is_ipv4()
                && id.keeps_to_its_family(ours)
                && other.keeps_to_its_family(theirs);
            if is_shared || is_apart {
                continue;
            }
            if ours.is_unspecified() || theirs.is_unspecified() {
                return Err(Errno::EADDRNOTAVAIL);
            }
            if ours == theirs {
                return Err(Errno::EADDRINUSE);
            }
        }
        Ok(())
    }

    fn bound_to(&self, host: usize, space: u32, port: u16) -> impl Iterator<Item = &Id> {
        self.ports.get(&(host, space, port)).into_iter().flatten().map(|handle| &self.ids[handle])
    }

    pub(super) fn release_port(&mut self, handle: Handle) {
        let id = &self.ids[&handle];
        let Some(key) = id.local.map(|local| (id.host, id.space, local.port())) else { return };
        let Some(owners) = self.ports.get_mut(&key) else { return };
        owners.retain(|&owner| owner != handle);
        if owners.is_empty() {
            self.ports.remove(&key);
        }
    }

    pub(crate) fn listen(
        &mut self,
        handle: Handle,
        backlog: usize,
        devices: &mut Devices,
    ) -> Result<(), Errno> {
        if self.id(handle).stage == IdStage::Idle {
            self.bind(handle, (Ipv4Addr::UNSPECIFIED, 0).into(), devices)?;
        }
        let id = &self.ids[&handle];
        id.expect(&[IdStage::Bound])?;
        self.check_port(id, id.local.expect("it is bound"), false)?;
        let id = self.id(handle);
        id.backlog = if backlog == 0 { MAX_BACKLOG } else { backlog.min(MAX_BACKLOG) };
        id.stage = IdStage::Listening;
        Ok(())
    }

    pub(super) fn listener(&self, host: usize, space: u32, address: SocketAddr) -> Option<&Id> {
        self.bound_to(host, space, address.port()).find(|id| id.hears(address.ip()))
    }

    /// The outcome is an event. An address that is out of reach gets until `timeout` to come within it.
    pub(crate) fn resolve_address(
        &mut self,
        handle: Handle,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
        devices: &mut Devices,
    ) -> Result<(), Errno> {
        let id = self.id(handle);
        id.expect(&[IdStage::Idle, IdStage::Bound])?;
        if id.local.or(source).is_some_and(|source| source.is_ipv4() != peer.is_ipv4()) {
            return Err(Errno::EINVAL);
        }
        if id.stage == IdStage::Idle {
            let any = if peer.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
            self.bind(handle, source.unwrap_or((any, 0).into()), devices)?;
        }
        let id = self.id(handle);
        id.remote = Some(peer);
        if id.nic.is_none() {
            let Some((nic, address)) = route(id.host, peer.ip(), devices) else {
                self.raise(handle, RDMA_CM_EVENT_ADDR_ERROR, -(Errno::ENETUNREACH as i32), EventData::None);
                return Ok(());
            };
            id.nic = Some(nic);
            id.local = id.local.map(|local| (address, local.port()).into());
        }
        id.stage = IdStage::Resolving;
        if self.reaches_peer(handle, devices) {
            self.end_wait(handle, devices);
        } else {
            devices.agenda.after(timeout, Task::EndWait(handle));
        }
        Ok(())
    }

    pub(super) fn reaches_peer(&self, handle: Handle, devices: &Devices) -> bool {
        let id = &self.ids[&handle];
        let (Some(from), Some(peer)) = (id.nic, id.remote) else { return false };
        let both_ways =
            |to| devices.connects(Way { from, to }) && devices.connects(Way { from: to, to: from });
        peer.ip().is_multicast() || devices.nic_with(peer.ip()).is_some_and(both_ways)
    }

    pub(crate) fn resolve_route(&mut self, handle: Handle) -> Result<(), Errno> {
        let id = self.id(handle);
        id.expect(&[IdStage::AddressResolved])?;
        id.stage = IdStage::RouteResolved;
        self.raise(handle, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, EventData::None);
        Ok(())
    }

    /// RoCE has nobody to ask, so this only says how to address the group.
    pub(crate) fn join(&mut self, handle: Handle, group: IpAddr) -> Result<(), Errno> {
        let id = self.id(handle);
        id.expect(&[IdStage::Bound, IdStage::AddressResolved])?;
        if !id.is_datagram() || !group.is_multicast() {
            return Err(Errno::EINVAL);
        }
        let offer = Offer { queue_pair: 0xff_ffff, ..Offer::default() };
        let group = EventData::Destination { address: group, traffic_class: 0, offer };
        self.raise(handle, RDMA_CM_EVENT_MULTICAST_JOIN, 0, group);
        Ok(())
    }
}

/// The address of a host from which `peer` is reached: the one that has the longest prefix in common with it.
fn route(host: usize, peer: IpAddr, devices: &Devices) -> Option<(NicIndex, IpAddr)> {
    let bits = |address| u128::from_be_bytes(gid(address));
    let is_link_local = |address| matches!(address, IpAddr::V6(address) if address.is_unicast_link_local());
    let up = devices.nics_of(host).filter(|(_, nic)| nic.is_up);
    up.flat_map(|(index, nic)| nic.addresses.iter().map(move |&address| (index, address)))
        .filter(|&(_, own)| own.is_ipv4() == peer.is_ipv4() && is_link_local(own) == is_link_local(peer))
        .min_by_key(|&(_, own)| (bits(own) ^ bits(peer)).checked_ilog2())
}
