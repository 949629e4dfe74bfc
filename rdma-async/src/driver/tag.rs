//! What a request's tag says of it, when its completion comes back.

/// A [`Kind`] in the top 2 bits, a pair's index in the next 30, and a number in the low 32.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Tag(pub(super) u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// A send whose completion a future awaits. The number is its entry's key.
    Transfer,
    /// A send whose completion nobody awaits.
    Detached,
    /// A receive. The number is the program's own tag, if it gave one.
    Receive,
    /// A marker. It carries nothing of the program's, so nothing is lost if it fails.
    Marker,
}

impl Tag {
    /// A shared receive belongs to no pair until it completes.
    pub(super) const SHARED_RECEIVE: Self = Self::new(Kind::Receive, (1 << 30) - 1, 0);

    #[inline]
    pub(super) const fn new(kind: Kind, pair: usize, number: u32) -> Self {
        Self((kind as u64) << 62 | (pair as u64) << 32 | number as u64)
    }

    #[inline]
    pub(super) fn kind(self) -> Kind {
        match self.0 >> 62 {
            0 => Kind::Transfer,
            1 => Kind::Detached,
            2 => Kind::Receive,
            _ => Kind::Marker,
        }
    }

    #[inline]
    pub(super) fn is_transfer(self) -> bool {
        self.0 >> 62 == Kind::Transfer as u64
    }

    #[inline]
    pub(super) fn pair(self) -> usize {
        (self.0 << 2 >> 34) as usize
    }

    #[inline]
    pub(super) fn number(self) -> u32 {
        self.0 as u32
    }
}
