//! The state of one network: running its tasks, delivering its packets, and what a test can do to it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::agenda::Task;
use super::constants::*;
use super::devices::Devices;
use super::link::{Lane, Way};
use super::manager::Manager;
use super::packet::{Body, Flow, Packet};
use super::queue_pair::QueuePair;
use super::{Handle, NicIndex};

/// The most tasks that are run without a break. One task moves at most one packet.
const BURST: usize = 64;

pub(crate) struct World {
    pub(super) devices: Devices,
    pub(super) queue_pairs: BTreeMap<Handle, QueuePair>,
    pub(super) manager: Manager,
    /// It is apart from the devices' generator, so that how often a program polls changes no key or number.
    timing: fastrand::Rng,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let mut timing = fastrand::Rng::with_seed(seed);
        Self {
            devices: Devices::new(timing.fork()),
            queue_pairs: BTreeMap::new(),
            manager: Manager::default(),
            timing,
        }
    }

    /// A queue pair that exists, with what it works on.
    pub(super) fn queue_pair(&mut self, handle: Handle) -> (&mut QueuePair, &mut Devices) {
        (self.queue_pairs.get_mut(&handle).expect("its C object is alive"), &mut self.devices)
    }

    /// Runs some of the tasks that are due, and tells whether there may be more.
    pub(super) fn run_briefly(&mut self) -> bool {
        (0..BURST).all(|_| self.run_one(Instant::now()))
    }

    /// Does that for one call in four, as the seed decides. The other calls leave the work to the fabric's thread, so
    /// that a program meets both a completion that is early and one that it must sleep for.
    pub(super) fn run_now_and_then(&mut self) {
        if self.timing.u8(..4) == 0 {
            self.run_briefly();
        }
    }

    /// Runs all that was due when this was called.
    pub(super) fn catch_up(&mut self) {
        let now = Instant::now();
        while self.run_one(now) {}
    }

    fn run_one(&mut self, now: Instant) -> bool {
        let Some(task) = self.devices.agenda.take_due(now) else { return false };
        match task {
            Task::Carry(way) => {
                if let Some(packet) = self.devices.change_lane(way, |lane| lane.step(now)) {
                    self.deliver(way, packet);
                }
            }
            Task::Retry(handle) => {
                let (queue_pair, devices) = self.queue_pair(handle);
                queue_pair.retry(devices);
            }
            Task::Flush(handle) => {
                let (queue_pair, devices) = self.queue_pair(handle);
                queue_pair.flush(devices);
            }
            Task::LeaveSharedQueue(handle) => {
                let (queue_pair, devices) = self.queue_pair(handle);
                queue_pair.leave_shared_queue(devices);
            }
            Task::EndWait(handle) => self.manager.end_wait(handle, &mut self.devices),
            Task::Resend(handle) => self.manager.resend(handle, &mut self.devices),
        }
        true
    }

    fn deliver(&mut self, way: Way, mut packet: Packet) {
        let devices = &mut self.devices;
        if !devices.nics[way.to].is_up {
            return self.lose(way, packet);
        }
        if let Some(sender) = self.queue_pairs.get_mut(&packet.sender) {
            sender.on_arrival(&mut packet, devices);
        }
        let number = match &packet.body {
            Body::Request(request) => request.to,
            Body::Reply(reply) => reply.to,
            Body::Manager(_) => return self.manager.receive(way, packet, devices),
        };
        let Some(&handle) = devices.nics[way.to].queue_pairs.get(&number) else { return };
        let (queue_pair, devices) = self.queue_pair(handle);
        queue_pair.receive(packet, devices);
    }

    fn lose(&mut self, way: Way, packet: Packet) {
        match (&packet.body, self.queue_pairs.get_mut(&packet.sender)) {
            (Body::Manager(_), _) => self.manager.resend_later(way.from, packet, &mut self.devices),
            (Body::Request(request), Some(sender)) => {
                sender.on_packet_gone(request.position, &mut self.devices)
            }
            _ => {}
        }
    }

    pub(crate) fn set_delay(&mut self, way: Way, delay: Duration) {
        self.devices.change_lane(way, |lane| lane.set_delay(delay));
    }

    pub(crate) fn set_rate(&mut self, way: Way, rate: Option<u64>) {
        self.devices.change_lane(way, |lane| lane.set_rate(rate));
    }

    pub(crate) fn set_held(&mut self, ways: &[Way], is_held: bool) {
        for &way in ways {
            self.devices.change_lane(way, |lane| lane.is_held = is_held);
        }
        if !is_held {
            self.catch_up();
        }
    }

    /// Delivers the oldest packet that has reached the far end of a lane, and tells whether there was one.
    pub(crate) fn pass(&mut self, way: Way) -> bool {
        let packet = self.devices.change_lane(way, |lane| lane.take_arrived(Instant::now()));
        packet.map(|packet| self.deliver(way, packet)).is_some()
    }

    pub(crate) fn set_cut(&mut self, way: Way, is_cut: bool) {
        self.devices.change_lane(way, |lane| lane.is_cut = is_cut);
        if is_cut {
            self.lose_all(way);
        }
    }

    fn lose_all(&mut self, way: Way) {
        for packet in self.devices.change_lane(way, Lane::take_all) {
            self.lose(way, packet);
        }
    }

    pub(crate) fn set_max_region_len(&mut self, index: NicIndex, bytes: usize) {
        self.devices.nics[index].max_region_len = bytes;
    }

    pub(crate) fn set_port_up(&mut self, index: NicIndex, is_up: bool) {
        let nic = &mut self.devices.nics[index];
        if nic.is_up == is_up || nic.is_removed {
            return;
        }
        nic.is_up = is_up;
        nic.raise(if is_up { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR });
        let ways = self.devices.lanes.keys().filter(|way| !is_up && [way.from, way.to].contains(&index));
        for way in Vec::from_iter(ways.copied()) {
            self.lose_all(way);
        }
    }

    /// Removes a device as the kernel does, which first ends its connections.
    pub(crate) fn remove(&mut self, index: NicIndex) {
        if !self.devices.nics[index].is_removed {
            self.unplug(index, |flow| flow != Flow::Manager);
        }
    }

    /// Removes a host's devices with their ports down, so that no peer hears of it.
    pub(crate) fn kill(&mut self, host: usize) {
        for index in Vec::from_iter(self.devices.nics_of(host).map(|(index, _)| index)) {
            self.devices.nics[index].is_up = false;
            self.unplug(index, |_| true);
        }
        self.manager.kill(host, &mut self.devices);
    }

    /// Removes a device, with the packets of such flows that have not left it yet.
    fn unplug(&mut self, index: NicIndex, is_withdrawn: fn(Flow) -> bool) {
        self.manager.remove_nic(index, &mut self.devices);
        for (_, lane) in self.devices.lanes.iter_mut().filter(|(way, _)| way.from == index) {
            lane.withdraw(is_withdrawn);
        }
        let nic = &mut self.devices.nics[index];
        nic.is_up = false;
        nic.is_removed = true;
        nic.raise(IBV_EVENT_DEVICE_FATAL);
        for handle in std::mem::take(&mut nic.queue_pairs).into_values() {
            let (queue_pair, devices) = self.queue_pair(handle);
            queue_pair.fail(None, devices);
        }
    }
}
