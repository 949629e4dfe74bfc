//! One direction of the link between two NICs.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::NicIndex;
use super::packet::{Flow, Packet};

/// Names a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Way {
    pub(crate) from: NicIndex,
    pub(crate) to: NicIndex,
}

/// Packets wait in their NIC until the wire is free, and are then on their way, in order.
pub(super) struct Lane {
    delay: Duration,
    /// In bits a second, and never 0.
    rate: Option<u64>,
    pub(super) is_held: bool,
    pub(super) is_cut: bool,
    /// The flows take turns, as a NIC's queue pairs do, so that a long transfer holds up no other.
    waiting: VecDeque<(Flow, VecDeque<Packet>)>,
    /// When the last packet to leave has left whole.
    wire_free_at: Instant,
    /// Each with the time at which it arrives.
    on_the_way: VecDeque<(Instant, Packet)>,
}

impl Lane {
    pub(super) fn new() -> Self {
        Self {
            delay: Duration::ZERO,
            rate: None,
            is_held: false,
            is_cut: false,
            waiting: VecDeque::new(),
            wire_free_at: Instant::now(),
            on_the_way: VecDeque::new(),
        }
    }

    pub(super) fn delay(&self) -> Duration {
        self.delay
    }

    /// A shorter delay applies to the packets on their way too, which would otherwise hold up all that follow.
    pub(super) fn set_delay(&mut self, delay: Duration) {
        self.delay = delay;
        let latest = self.wire_free_at.max(Instant::now()) + delay;
        for (time, _) in &mut self.on_the_way {
            *time = latest.min(*time);
        }
    }

    /// The packet that is leaving at the old rate has left now.
    pub(super) fn set_rate(&mut self, rate: Option<u64>) {
        let now = Instant::now();
        self.transmit(now);
        self.rate = rate;
        self.wire_free_at = now;
        self.set_delay(self.delay);
    }

    pub(super) fn push(&mut self, packet: Packet) {
        let now = Instant::now();
        if self.waiting.is_empty() {
            self.wire_free_at = self.wire_free_at.max(now);
        }
        match self.waiting.iter_mut().find(|(flow, _)| *flow == packet.flow()) {
            Some((_, packets)) => packets.push_back(packet),
            None => self.waiting.push_back((packet.flow(), [packet].into())),
        }
        self.transmit(now);
    }

    /// Puts on the wire what would have left by `now`. Being called late therefore costs the link no rate.
    fn transmit(&mut self, now: Instant) {
        while self.wire_free_at <= now
            && let Some((flow, mut packets)) = self.waiting.pop_front()
        {
            let packet = packets.pop_front().expect("an empty flow is not kept");
            if let Some(rate) = self.rate {
                self.wire_free_at += Duration::from_nanos((packet.wire_len() * 8_000_000_000).div_ceil(rate));
            }
            self.on_the_way.push_back((self.wire_free_at + self.delay, packet));
            if !packets.is_empty() {
                self.waiting.push_back((flow, packets));
            }
        }
    }

    pub(super) fn next_step(&self) -> Option<Instant> {
        let departure = self.waiting.front().map(|_| self.wire_free_at);
        let arrival = self.on_the_way.front().filter(|_| !self.is_held).map(|&(time, _)| time);
        departure.into_iter().chain(arrival).min()
    }

    /// The oldest packet, if it has reached the far end by `now`, held or not.
    pub(super) fn take_arrived(&mut self, now: Instant) -> Option<Packet> {
        self.transmit(now);
        self.on_the_way.pop_front_if(|(time, _)| *time <= now).map(|(_, packet)| packet)
    }

    /// Takes the step that is due, and returns the packet to deliver, if any.
    pub(super) fn step(&mut self, now: Instant) -> Option<Packet> {
        self.transmit(now);
        if self.is_held { None } else { self.take_arrived(now) }
    }

    pub(super) fn take_all(&mut self) -> Vec<Packet> {
        self.wire_free_at = Instant::now();
        let waiting = self.waiting.drain(..).flat_map(|(_, packets)| packets);
        self.on_the_way.drain(..).map(|(_, packet)| packet).chain(waiting).collect()
    }

    /// Forgets the packets of such flows that have not left their NIC.
    pub(super) fn withdraw(&mut self, is_withdrawn: impl Fn(Flow) -> bool) {
        self.waiting.retain(|&(flow, _)| !is_withdrawn(flow));
    }

    pub(super) fn packets_mut(&mut self) -> impl Iterator<Item = &mut Packet> {
        let waiting = self.waiting.iter_mut().flat_map(|(_, packets)| packets);
        self.on_the_way.iter_mut().map(|(_, packet)| packet).chain(waiting)
    }

    /// Whether such a packet is on it, and will come out by itself.
    pub(super) fn is_moving(&self, wanted: impl Fn(&Packet) -> bool) -> bool {
        let waiting = self.waiting.iter().flat_map(|(_, packets)| packets);
        !self.is_held && self.on_the_way.iter().map(|(_, packet)| packet).chain(waiting).any(wanted)
    }
}
