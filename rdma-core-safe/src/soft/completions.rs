//! Completions that the software devices get wrong.

use crate::raw;
use crate::sys::ibv_wc_flags;
use crate::sys::ibv_wc_status::IBV_WC_SUCCESS;

/// Soft-RoCE marks an invalidated key with the kernel's flag for that, which in user space is the checksum's.
pub(crate) const KEY_INVALIDATED: u32 = ibv_wc_flags::IBV_WC_IP_CSUM_OK.0;

/// Gives such completions the flag that the specification names.
pub(crate) fn mend_invalidations(batch: &mut [raw::Completion]) {
    for completion in batch {
        if completion.0.wc_flags & KEY_INVALIDATED != 0 {
            completion.0.wc_flags =
                completion.0.wc_flags & !KEY_INVALIDATED | ibv_wc_flags::IBV_WC_WITH_INV.0;
        }
    }
}

/// Puts a send queue's completions back in order.
///
/// Soft-iWARP lends an unsignalled request's pages to TCP beyond later completions, and completes a SEND or WRITE while an
/// earlier READ still fills its buffer. So there every request is signalled, and a completion counts for its own request
/// alone. Its status waits here, at the request's position, until all before it have completed.
pub(crate) struct Statuses(Box<[Option<u32>]>);

impl Statuses {
    /// `slots` is a power of two, so that positions may wrap.
    pub(crate) fn new(slots: usize) -> Self {
        Self(vec![None; slots].into())
    }

    fn at(&mut self, position: u32) -> &mut Option<u32> {
        &mut self.0[position as usize % self.0.len()]
    }

    pub(crate) fn note(&mut self, position: u32, status: u32) {
        *self.at(position) = Some(status);
    }

    /// Once the request at `first` and its `followers` have all completed: their first failure, or else success.
    pub(crate) fn take(&mut self, first: u32, followers: u32) -> Option<u32> {
        // This goes from the back, since that is where a chain that is still under way lacks a status.
        let positions = (0..=followers).rev().map(|offset| first.wrapping_add(offset));
        let status = positions.clone().try_fold(IBV_WC_SUCCESS, |later, position| {
            let status = (*self.at(position))?;
            Some(if status == IBV_WC_SUCCESS { later } else { status })
        })?;
        for position in positions {
            *self.at(position) = None;
        }
        Some(status)
    }
}
