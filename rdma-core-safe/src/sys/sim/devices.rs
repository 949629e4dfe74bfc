//! The hosts, their NICs and the links between those, with the objects that queue pairs work on.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use nix::errno::Errno;

use super::agenda::Agenda;
use super::completions::CompletionQueue;
use super::events::{DeviceEvent, Events};
use super::link::{Lane, Way};
use super::memory::Domain;
use super::packet::{Packet, Path};
use super::receives::SharedQueue;
use super::{Handle, NicIndex};
use crate::sys;

/// The most READs and atomics that a queue pair has outstanding, or serves.
pub(super) const MAX_READS: u8 = 16;
pub(super) const MAX_MESSAGE_LEN: u32 = 1 << 30;

/// Locked memory is counted in pages of this size, whatever the machine's are.
const PAGE_LEN: usize = 4096;

/// All of a world but its queue pairs and its connection manager, so that either can work on it.
pub(super) struct Devices {
    /// The source of every key and number.
    pub(super) random: fastrand::Rng,
    /// The source of undefined fields. It is apart, so that the amount of traffic changes no key or number.
    pub(super) garbage: fastrand::Rng,
    pub(super) agenda: Agenda,
    pub(super) hosts: Vec<LockedMemory>,
    pub(super) nics: Vec<Nic>,
    pub(super) lanes: BTreeMap<Way, Lane>,
    pub(super) domains: BTreeMap<Handle, Domain>,
    pub(super) completion_queues: BTreeMap<Handle, CompletionQueue>,
    pub(super) shared_queues: BTreeMap<Handle, SharedQueue>,
    pub(super) address_handles: BTreeMap<Handle, Path>,
    last_handle: Handle,
}

#[derive(Default)]
pub(super) struct LockedMemory {
    pub(super) locked: usize,
    pub(super) limit: Option<usize>,
}

pub(super) struct Nic {
    pub(super) name: String,
    pub(super) host: usize,
    pub(super) guid: u64,
    pub(super) interface: u32,
    /// Its GID table, which starts with a link-local address.
    pub(super) addresses: Vec<IpAddr>,
    pub(super) is_up: bool,
    pub(super) is_removed: bool,
    pub(super) max_region_len: usize,
    /// Where each open context hears of events.
    pub(super) contexts: BTreeMap<Handle, Arc<Events<DeviceEvent>>>,
    /// Its queue pairs, by their numbers.
    pub(super) queue_pairs: BTreeMap<u32, Handle>,
    /// Each multicast group with the number of a queue pair that is attached to it.
    pub(super) attachments: BTreeSet<(IpAddr, u32)>,
    last_number: u32,
}

impl Nic {
    /// A number is not used again until all others have been, so that one test's packets cannot reach another's.
    pub(super) fn number_queue_pair(&mut self, handle: Handle) -> u32 {
        loop {
            self.last_number = self.last_number.wrapping_add(1) & 0xff_ffff;
            let number = self.last_number;
            // The first two are the management queue pairs, and the last means multicast.
            if (2..0xff_ffff).contains(&number) && !self.queue_pairs.contains_key(&number) {
                self.queue_pairs.insert(number, handle);
                return number;
            }
        }
    }

    /// The path that an address vector describes, if it can be taken from this NIC.
    pub(super) fn path(&self, vector: &sys::ibv_ah_attr) -> Result<Path, Errno> {
        let source = *self.addresses.get(usize::from(vector.grh.sgid_index)).ok_or(Errno::EINVAL)?;
        // SAFETY: both members of the union are 16 plain bytes.
        let destination = Ipv6Addr::from(unsafe { vector.grh.dgid.raw }).to_canonical();
        if vector.is_global == 0 || vector.port_num != 1 || source.is_ipv4() != destination.is_ipv4() {
            return Err(Errno::EINVAL);
        }
        Ok(Path { source, destination, traffic_class: vector.grh.traffic_class })
    }

    pub(super) fn raise(&self, code: u32) {
        for events in self.contexts.values() {
            events.push(DeviceEvent { code, object: None });
        }
    }
}

impl Devices {
    pub(super) fn new(mut random: fastrand::Rng) -> Self {
        Self {
            garbage: random.fork(),
            random,
            agenda: Agenda::default(),
            hosts: Vec::new(),
            nics: Vec::new(),
            lanes: BTreeMap::new(),
            domains: BTreeMap::new(),
            completion_queues: BTreeMap::new(),
            shared_queues: BTreeMap::new(),
            address_handles: BTreeMap::new(),
            last_handle: 0,
        }
    }

    pub(super) fn new_handle(&mut self) -> Handle {
        self.last_handle = self.last_handle.checked_add(1).expect("a network makes fewer than 2^32 objects");
        self.last_handle
    }

    pub(super) fn add_host(&mut self) -> usize {
        self.hosts.push(LockedMemory::default());
        self.hosts.len() - 1
    }

    pub(super) fn add_nic(&mut self, host: usize, name: String, addresses: &[IpAddr]) -> Option<NicIndex> {
        if addresses.iter().any(|&address| self.nic_with(address).is_some()) {
            return None;
        }
        let guid = self.random.u64(..);
        let link_local = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(guid)).into();
        self.nics.push(Nic {
            name,
            host,
            guid,
            // The first interface is loopback.
            interface: self.nics.len() as u32 + 2,
            addresses: [&[link_local], addresses].concat(),
            is_up: true,
            is_removed: false,
            max_region_len: isize::MAX as usize,
            contexts: BTreeMap::new(),
            queue_pairs: BTreeMap::new(),
            attachments: BTreeSet::new(),
            last_number: self.random.u32(..),
        });
        Some(self.nics.len() - 1)
    }

    pub(super) fn present_nics(&self) -> impl Iterator<Item = (NicIndex, &Nic)> {
        self.nics.iter().enumerate().filter(|(_, nic)| !nic.is_removed)
    }

    pub(super) fn nics_of(&self, host: usize) -> impl Iterator<Item = (NicIndex, &Nic)> {
        self.present_nics().filter(move |(_, nic)| nic.host == host)
    }

    pub(super) fn nic_with(&self, address: IpAddr) -> Option<NicIndex> {
        self.present_nics().find(|(_, nic)| nic.addresses.contains(&address)).map(|(index, _)| index)
    }

    /// Whether a packet that is sent now would get onto its lane.
    pub(super) fn connects(&self, way: Way) -> bool {
        self.nics[way.from].is_up
            && self.nics[way.to].is_up
            && self.lanes.get(&way).is_none_or(|lane| !lane.is_cut)
    }

    /// Sends a packet to the NIC that has its destination. It comes back if it is lost at once.
    pub(super) fn send(&mut self, from: NicIndex, packet: Packet) -> Option<Packet> {
        match self.nic_with(packet.path.destination) {
            Some(to) => self.send_along(Way { from, to }, packet),
            None => Some(packet),
        }
    }

    pub(super) fn send_along(&mut self, way: Way, packet: Packet) -> Option<Packet> {
        if !self.connects(way) {
            return Some(packet);
        }
        self.change_lane(way, |lane| lane.push(packet));
        None
    }

    /// Changes a lane, and with it the time of its next step.
    pub(super) fn change_lane<R>(&mut self, way: Way, change: impl FnOnce(&mut Lane) -> R) -> R {
        let lane = self.lanes.entry(way).or_insert_with(Lane::new);
        let result = change(lane);
        self.agenda.set(super::agenda::Task::Carry(way), lane.next_step());
        result
    }

    /// Counts the pages of `len` bytes at `start` against the limit of a NIC's host, and returns their size.
    pub(super) fn lock_memory(&mut self, nic: NicIndex, start: usize, len: usize) -> Result<usize, Errno> {
        let size = (start % PAGE_LEN + len).next_multiple_of(PAGE_LEN);
        let host = &mut self.hosts[self.nics[nic].host];
        if host.limit.is_some_and(|limit| host.locked + size > limit) {
            return Err(Errno::ENOMEM);
        }
        host.locked += size;
        Ok(size)
    }

    pub(super) fn unlock_memory(&mut self, nic: NicIndex, size: usize) {
        self.hosts[self.nics[nic].host].locked -= size;
    }

    pub(super) fn domain(&mut self, handle: Handle) -> &mut Domain {
        self.domains.get_mut(&handle).expect("a domain outlives its objects")
    }

    pub(super) fn completion_queue(&mut self, handle: Handle) -> &mut CompletionQueue {
        self.completion_queues.get_mut(&handle).expect("a completion queue outlives its queue pairs")
    }

    pub(super) fn shared_queue(&mut self, handle: Handle) -> &mut SharedQueue {
        self.shared_queues.get_mut(&handle).expect("a shared receive queue outlives its queue pairs")
    }
}
