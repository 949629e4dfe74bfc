//! From a queue-pair number to its pair, in constant time and without hashing.

use rdma_core_safe::QueuePairNumber;

const LEAF: usize = 256;

/// A two-level table. Devices hand out numbers densely, and a leaf goes with its last entry.
#[derive(Default)]
pub(super) struct Routes(Vec<Option<Box<[Option<u32>; LEAF]>>>);

impl Routes {
    #[inline]
    pub(super) fn get(&self, number: QueuePairNumber) -> Option<usize> {
        let number = number.get() as usize;
        self.0.get(number / LEAF)?.as_ref()?[number % LEAF].map(|pair| pair as usize)
    }

    pub(super) fn insert(&mut self, number: QueuePairNumber, pair: usize) {
        let number = number.get() as usize;
        if self.0.len() <= number / LEAF {
            self.0.resize(number / LEAF + 1, None);
        }
        self.0[number / LEAF].get_or_insert_with(|| Box::new([None; LEAF]))[number % LEAF] =
            Some(pair as u32);
    }

    /// Removes the route, unless a new queue pair has already taken the number.
    pub(super) fn remove(&mut self, number: QueuePairNumber, pair: usize) {
        if self.get(number) == Some(pair) {
            let number = number.get() as usize;
            self.0[number / LEAF].take_if(|leaf| {
                leaf[number % LEAF] = None;
                leaf.iter().all(Option::is_none)
            });
        }
    }
}
