//! Counts of what a connection, socket or listener has done.

use rdma_core_safe::Operation;

/// A number of operations, and their bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Traffic {
    /// How many there were.
    pub operations: u64,
    /// The sum of their lengths.
    pub bytes: u64,
}

impl Traffic {
    #[inline]
    pub(crate) fn add(&mut self, len: usize) {
        self.add_many(1, len as u64);
    }

    #[inline]
    fn add_many(&mut self, operations: u64, bytes: u64) {
        self.operations = self.operations.wrapping_add(operations);
        self.bytes = self.bytes.wrapping_add(bytes);
    }
}

/// What a connection or socket has done since it was made, and what it is doing now.
///
/// A raw operation counts once it is posted, and a managed one once it is started. The peer's WRITEs and READs pass by the CPU, and show only in
/// the [port's counters](crate::verbs::Port::counters).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Stats {
    /// Messages or datagrams to the peer.
    pub sent: Traffic,
    /// Messages or datagrams from the peer.
    pub received: Traffic,
    /// WRITEs to the peer's memory.
    pub written: Traffic,
    /// READs of the peer's memory.
    pub read: Traffic,
    /// Atomics on the peer's memory.
    pub atomics: u64,
    /// Requests that failed or were refused. For a managed connection, 1 if it has failed.
    pub errors: u64,
    /// Datagrams that arrived and were discarded, being damaged, too long or beyond the limit on unread ones. For a
    /// connection, the immediates of dropped counters that went unread beyond their limit.
    pub dropped: u64,
    /// Requests that the device or the peer is working on.
    pub in_flight: usize,
    /// Requests that wait for room.
    pub waiting: usize,
    /// Messages that have arrived and have not been taken.
    pub unread: usize,
    /// The registered memory of its pool, which it may share with others.
    pub registered_bytes: usize,
}

impl Stats {
    /// Counts requests that have been posted.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn count(&mut self, operation: Operation, count: usize, bytes: usize) {
        if operation == Operation::Write {
            self.written.add_many(count as u64, bytes as u64);
        } else if operation == Operation::Send {
            self.sent.add_many(count as u64, bytes as u64);
        } else {
            self.count_other(operation, count, bytes);
        }
    }

    #[inline(never)]
    fn count_other(&mut self, operation: Operation, count: usize, bytes: usize) {
        match operation {
            Operation::Read => self.read.add_many(count as u64, bytes as u64),
            Operation::CompareAndSwap | Operation::FetchAndAdd | Operation::AtomicWrite => {
                self.atomics += count as u64
            }
            _ => {}
        }
    }

    /// Adds what `other` has done, but not what it is doing.
    pub(crate) fn add_history(&mut self, other: &Self) {
        let Self { sent, received, written, read, .. } = self;
        for (ours, theirs) in [sent, received, written, read].into_iter().zip([
            other.sent,
            other.received,
            other.written,
            other.read,
        ]) {
            ours.add_many(theirs.operations, theirs.bytes);
        }
        self.atomics += other.atomics;
        self.errors += other.errors;
        self.dropped += other.dropped;
    }
}

/// What a listener has done since it was bound. A request that is in none of the later counts was rejected by
/// the program or for its protocol, or its client left.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct ListenerStats {
    /// The requests that have arrived.
    pub requests: u64,
    /// Those that became connections.
    pub accepted: u64,
    /// Those that could not be accepted, as for lack of locked memory.
    pub errors: u64,
    /// Those that were rejected because 1,024 others were waiting.
    pub dropped: u64,
    /// Those that wait for the program now.
    pub waiting: usize,
}
