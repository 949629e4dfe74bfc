//! Memory that is registered with every NIC.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use super::descriptor::{Descriptor, Keys, MOST_REGISTRATIONS};
use super::nics::{Nic, Nics};
use crate::{Access, Error, ErrorKind, Region, Result, Span};

/// A [`Region`]'s memory, registered with every NIC of its [`Rails`](super::Rails), or a slice of that. Clones share it.
///
/// Once the last clone, slice and transfer have gone, its keys are removed and its descriptors open nothing. That drop is slow.
#[derive(Clone)]
pub struct Memory {
    pub(super) registered: Arc<Registered>,
    pub(super) descriptor: Descriptor,
}

pub(super) struct Registered {
    /// In the order of the keys.
    regions: Vec<Region>,
    keys: Arc<Keys>,
    pub(super) nics: Arc<Nics>,
}

impl Memory {
    pub(super) fn register(nics: &Arc<Nics>, span: Span<'_>) -> Result<Self> {
        /// Parts start at multiples of this where they can, as huge pages and a GPU's pages do.
        const ALIGNMENT: usize = 2 << 20;
        let region = span.region();
        let range = span.range();
        if range.is_empty() {
            return Err(Error::from_static(
                ErrorKind::InvalidInput,
                "cannot register 0 bytes; give it at least one",
            ));
        }
        let limits = nics.list.iter().map(|nic| nic.resources.context().attributes().max_region_len);
        let limit = limits.min().and_then(|limit| limit.try_into().ok());
        let part_len = match limit {
            Some(limit @ ALIGNMENT..) if limit < range.len() => limit - limit % ALIGNMENT,
            limit => limit.unwrap_or(usize::MAX),
        };
        let count = range.len().div_ceil(part_len).saturating_mul(nics.list.len());
        if count > MOST_REGISTRATIONS {
            let message = format_args!(
                "cannot register {} bytes in parts of {part_len}: that takes {count} keys, but the limit is {MOST_REGISTRATIONS}",
                range.len()
            );
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let register = |nic: &Nic, start: usize| {
            let part = region.span(start..range.end.min(start.saturating_add(part_len)))?;
            // Transfers land in any order anyway, and only a completion tells that one has.
            part.register_at_fresh_address(nic.resources.domain(), region.access() | Access::RELAXED_ORDERING)
        };
        let mut lists = Vec::new();
        for nic in nics.list.iter() {
            let parts = range.clone().step_by(part_len).map(|start| register(nic, start));
            match parts.collect::<Result<Vec<_>>>() {
                Err(error) if error.kind() != ErrorKind::DeviceRemoved => return Err(error),
                list => lists.push(list),
            }
        }
        // A NIC that has been removed never has a rail again, so another's keys can fill its place.
        let spare = lists.iter().find(|list| list.is_ok()).unwrap_or(&lists[0]).clone()?;
        let regions =
            Vec::from_iter(lists.into_iter().flat_map(|list| list.unwrap_or_else(|_| spare.clone())));
        let keys = Arc::new(Keys {
            incarnation: nics.incarnation,
            access: region.access() & (Access::REMOTE_READ | Access::REMOTE_WRITE),
            nics: nics.list.len(),
            regions: regions.iter().map(Region::remote).collect(),
        });
        nics.registered.lock().insert(keys.clone());
        let descriptor = Descriptor { keys: keys.clone(), range: 0..range.len() as u64 };
        Ok(Self { registered: Registered { regions, keys, nics: nics.clone() }.into(), descriptor })
    }

    /// The description to give to a peer, which can then do what the region's [`access`](Region::access) allows.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor.clone()
    }

    /// A part of it, such as one layer of a cache.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let widen = |bound: Bound<&usize>| bound.map(|&at| at as u64);
        let descriptor = self.descriptor.slice((widen(range.start_bound()), widen(range.end_bound())))?;
        Ok(Self { registered: self.registered.clone(), descriptor })
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.descriptor.len() as usize
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.descriptor.is_empty()
    }

    /// Where it starts in what was registered.
    pub(super) fn start(&self) -> usize {
        self.descriptor.range.start as usize
    }

    pub(super) fn parts_on(&self, nic: usize) -> &[Region] {
        let count = self.registered.keys.parts_on(nic).len();
        &self.registered.regions[nic * count..][..count]
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.nics.registered.lock().remove(&self.keys);
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Memory").field(&self.descriptor).finish()
    }
}
