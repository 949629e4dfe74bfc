//! Receiver credits. Each stands for a receive that is posted, so no frame ever meets an RNR.

use rdma_core_safe::Result;

use super::reader::violation;

/// What a credit may be spent on. The classes are apart so that none can block another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Message,
    /// A WRITE with an immediate.
    Notice,
    /// Freed as soon as the frame has been read. With the bulk extension, every frame but `Credits` costs one.
    Control,
}

#[derive(Debug)]
pub(crate) struct Credits {
    /// The same in both directions.
    windows: [u16; 3],
    /// What we may spend.
    available: [u16; 3],
    /// What the peer may spend.
    granted: [u16; 3],
    /// What we have freed and not yet returned.
    freed: [u16; 3],
}

impl Credits {
    /// Receives for frames that only return credits, and cost none. Each returns at least half a
    /// window, which cannot be spent again before that frame is read: so two for each class.
    const SPARE: usize = 6;

    pub(crate) fn new(windows: [u16; 3]) -> Self {
        Self { windows, available: windows, granted: windows, freed: [0; 3] }
    }

    /// The receives that an end with these windows keeps posted.
    pub(crate) fn receives(windows: [u16; 3]) -> usize {
        windows.into_iter().map(usize::from).sum::<usize>() + Self::SPARE
    }

    #[inline]
    pub(crate) fn can_spend(&self, class: Class) -> bool {
        self.available[class as usize] != 0
    }

    #[inline]
    pub(crate) fn spend(&mut self, class: Class) -> bool {
        let spent = self.can_spend(class);
        self.available[class as usize] -= u16::from(spent);
        spent
    }

    /// Takes back a credit that was spent on something that never left.
    pub(crate) fn refund(&mut self, class: Class) {
        let index = class as usize;
        self.available[index] = (self.available[index] + 1).min(self.windows[index]);
    }

    /// Adds what the peer returned.
    #[inline]
    pub(crate) fn earn(&mut self, returned: [u16; 3]) -> Result<()> {
        for ((available, window), returned) in self.available.iter_mut().zip(self.windows).zip(returned) {
            if returned > window - *available {
                return Err(violation("it returned more credits than we had spent"));
            }
            *available += returned;
        }
        Ok(())
    }

    /// Counts something that the peer sent.
    #[inline]
    pub(crate) fn charge(&mut self, class: Class) -> Result<()> {
        let granted = &mut self.granted[class as usize];
        *granted = granted.checked_sub(1).ok_or_else(|| violation("it sent without a credit"))?;
        Ok(())
    }

    /// Frees the credit of something that was charged, and has now been consumed.
    #[inline]
    pub(crate) fn free(&mut self, class: Class) {
        self.freed[class as usize] += 1;
    }

    /// Whether enough is freed to be worth a frame of its own.
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.freed.iter().zip(self.windows).any(|(&freed, window)| 2 * freed >= window)
    }

    /// What the next frame returns.
    #[inline]
    pub(crate) fn take_freed(&mut self) -> [u16; 3] {
        self.granted.iter_mut().zip(self.freed).for_each(|(granted, freed)| *granted += freed);
        std::mem::take(&mut self.freed)
    }
}
