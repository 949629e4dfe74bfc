//! Checked values for the fields of addresses and queue-pair attributes.

use std::fmt;
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};

macro_rules! bounded {
    ($(#[$meta:meta])* $name:ident($int:ty), $max:literal, $what:literal, $format:literal) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub(crate) $int);

        impl $name {
            #[doc = concat!("Checks that `value` is at most ", stringify!($max), ".")]
            pub fn new(value: $int) -> Result<Self> {
                if value > $max {
                    return Err(Error::limit(&$what, value.into(), $max));
                }
                Ok(Self(value))
            }

            /// The number.
            pub const fn get(self) -> $int {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

bounded! {
    /// The number of a queue pair on its device.
    #[doc(alias = "qpn", alias = "qp_num")]
    QueuePairNumber(u32), 0xff_ffff, "the queue-pair number", "{:#x}"
}
bounded! {
    /// A packet sequence number.
    #[doc(alias = "psn")]
    SequenceNumber(u32), 0xff_ffff, "the packet sequence number", "{:#x}"
}
bounded! {
    /// An InfiniBand service level, or the priority on RoCE.
    #[doc(alias = "sl")]
    ServiceLevel(u8), 15, "the service level", "{}"
}
bounded! {
    /// The flow label of the global routing header.
    FlowLabel(u32), 0xf_ffff, "the flow label", "{:#x}"
}
bounded! {
    /// How often a request is retried before it fails.
    ///
    /// As an RNR retry count, 7 means for ever. Soft-RoCE reads a transport retry count of 7 that
    /// way too, and then never notices a dead peer.
    #[doc(alias = "retry_cnt", alias = "rnr_retry")]
    RetryCount(u8), 7, "the retry count", "{}"
}

impl RetryCount {
    /// No retry.
    pub const NONE: Self = Self(0);
    /// Seven, which as an RNR retry count means for ever.
    pub const MAX: Self = Self(7);
}

/// An InfiniBand local identifier. It is 0 on RoCE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct Lid(pub u16);

/// The key that a datagram must carry to be accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[doc(alias = "qkey", alias = "Q_Key")]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(transparent))]
pub struct QueueKey(pub u32);

/// The key of an InfiniBand partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "pkey", alias = "P_Key")]
pub struct PartitionKey(pub u16);

/// The largest payload of one packet.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "ibv_mtu")]
pub struct Mtu(u8);

impl Mtu {
    /// The smallest: 256 bytes. A message of that size is one packet on any path.
    pub const MIN: Self = Self(1);

    /// Checks that `bytes` is 256, 512, 1024, 2048 or 4096.
    pub fn new(bytes: usize) -> Result<Self> {
        (1..=5).map(Self).find(|mtu| mtu.bytes() == bytes).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format_args!("{bytes} is not an MTU; use 256, 512, 1024, 2048 or 4096"),
            )
        })
    }

    /// The size in bytes.
    pub const fn bytes(self) -> usize {
        128 << self.0
    }

    pub(crate) fn from_code(code: u32) -> Option<Self> {
        (1..=5).contains(&code).then_some(Self(code as u8))
    }

    pub(crate) fn code(self) -> u32 {
        self.0.into()
    }
}

impl fmt::Debug for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mtu").field(&self.bytes()).finish()
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.bytes(), f)
    }
}

/// How long a sender waits for an acknowledgement before it retries: 4.096 µs times a power of two.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias = "timeout")]
pub struct AckTimeout(pub(crate) u8);

impl fmt::Debug for AckTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AckTimeout").field(&self.duration()).finish()
    }
}

impl AckTimeout {
    /// Never retry, and never fail.
    pub const NEVER: Self = Self(0);

    /// Rounds `duration` up to the next timeout that the wire can express. The longest is 2.4 hours.
    pub fn new(duration: Duration) -> Result<Self> {
        (1..=31)
            .map(Self)
            .find(|timeout| timeout.duration() >= Some(duration))
            .ok_or_else(|| Error::limit(&"the ack timeout in seconds", duration.as_secs(), 8796))
    }

    /// The timeout, or `None` for [`NEVER`](Self::NEVER).
    pub fn duration(self) -> Option<Duration> {
        (self.0 != 0).then(|| Duration::from_nanos(4096 << self.0))
    }
}

/// How long a peer must wait before it retries a message for which no receive was posted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias = "min_rnr_timer")]
pub struct RnrTimer(pub(crate) u8);

impl fmt::Debug for RnrTimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RnrTimer").field(&self.duration()).finish()
    }
}

impl RnrTimer {
    /// Rounds `duration` up to the next delay that the wire can express, from 10 µs to 655.36 ms.
    pub fn new(duration: Duration) -> Result<Self> {
        (1..=32).map(|code| Self(code % 32)).find(|timer| timer.duration() >= duration).ok_or_else(|| {
            let micros = duration.as_micros().try_into().unwrap_or(u64::MAX);
            Error::limit(&"the RNR timer in microseconds", micros, 655_360)
        })
    }

    /// The delay.
    pub fn duration(self) -> Duration {
        // The codes count 1, 2, 3, 4, 6, 8, 12, 16 … tens of microseconds; 0 is the longest.
        let tens = match self.0 {
            0 => 1 << 16,
            1 => 1,
            code => (2 + u64::from(code % 2)) << (code / 2 - 1),
        };
        Duration::from_micros(10 * tens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timer_codes_match_the_specification() {
        for (code, micros) in [(1, 10), (5, 60), (12, 640), (13, 960), (31, 491_520), (0, 655_360)] {
            assert_eq!(RnrTimer::new(Duration::from_micros(micros)).unwrap(), RnrTimer(code));
        }
        assert_eq!(RnrTimer::new(Duration::ZERO).unwrap(), RnrTimer(1));
        assert_eq!(RnrTimer::new(Duration::from_micros(641)).unwrap(), RnrTimer(13));
        assert!(RnrTimer::new(Duration::from_secs(1)).is_err());
    }

    #[test]
    fn ack_timeouts_round_up_and_never_become_infinite() {
        assert_eq!(AckTimeout::new(Duration::ZERO).unwrap(), AckTimeout(1));
        assert_eq!(AckTimeout::new(Duration::from_millis(67)).unwrap(), AckTimeout(14));
        assert_eq!(AckTimeout::new(Duration::from_millis(68)).unwrap(), AckTimeout(15));
        assert!(AckTimeout::new(Duration::MAX).is_err());
    }

    #[test]
    fn values_out_of_range_name_the_limit() {
        let error = ServiceLevel::new(16).unwrap_err();
        assert_eq!(error.to_string(), "the service level is 16, but the limit is 15");
        assert!(RetryCount::new(8).is_err());
        assert!(SequenceNumber::new(1 << 24).is_err());
        assert!(FlowLabel::new(1 << 20).is_err());
        assert!(Mtu::new(1500).is_err());
    }
}
