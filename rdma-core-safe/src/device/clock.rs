//! A device's clock, and the conversion of its ticks to time.

use std::time::{Duration, SystemTime};

use nix::errno::Errno;

use super::context::Context;
use crate::error::{Error, Result};
use crate::sys::{self, extended as raw};

/// A reading of a device's [`Clock`], in its ticks. It wraps around, so it has no order of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "completion_ts")]
pub struct Timestamp(pub u64);

/// The clock by which a device [stamps completions](crate::CompletionQueueBuilder::timestamps).
///
/// ```
/// match rdma_core_safe::Context::open()?.clock() {
///     Ok(clock) => {
///         let start = clock.now()?;
///         println!("reading the clock takes {:?}", clock.between(start, clock.now()?));
///     }
///     Err(error) => assert_eq!(error.kind(), rdma_core_safe::ErrorKind::Unsupported),
/// }
/// # Ok::<(), rdma_core_safe::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Clock(Context);

impl Context {
    /// The device's clock, or [`Unsupported`](crate::ErrorKind::Unsupported) if it has none.
    pub fn clock(&self) -> Result<Clock> {
        let device = self.extended_attributes();
        if device.clock_khz == 0 || device.timestamp_mask == 0 {
            return Err(self.lacks("use completion timestamps"));
        }
        Ok(Clock(self.clone()))
    }
}

impl Clock {
    /// Reads the clock. Some devices stamp completions, but give [`Unsupported`](crate::ErrorKind::Unsupported) here.
    #[doc(alias = "ibv_query_rt_values_ex")]
    pub fn now(&self) -> Result<Timestamp> {
        let context = &self.0;
        let step = "read the clock";
        let query = context.extended_verbs().query_rt_values.ok_or_else(|| context.lacks(step))?;
        let mut values: raw::ibv_values_ex = sys::zeroed();
        values.comp_mask = raw::IBV_VALUES_MASK_RAW_CLOCK;
        // SAFETY: the context is open, and `values` is valid for the call.
        sys::returned(unsafe { query(context.raw(), &mut values) })
            .map_err(|errno| context.refused(step, errno))?;
        if values.comp_mask & raw::IBV_VALUES_MASK_RAW_CLOCK == 0 {
            return Err(context.lacks(step));
        }
        // Providers put the whole count of ticks in the field for nanoseconds.
        Ok(Timestamp(values.raw_clock.tv_nsec as u64 & context.extended_attributes().timestamp_mask))
    }

    /// The time from `earlier` to `later`, if the clock has gone round less than once between them.
    pub fn between(&self, earlier: Timestamp, later: Timestamp) -> Duration {
        let device = self.0.extended_attributes();
        duration(later.0.wrapping_sub(earlier.0) & device.timestamp_mask, device.clock_khz)
    }

    /// The time of day at a past timestamp.
    ///
    /// This reads both clocks, which drift apart, so convert a timestamp soon. To convert many, convert one and
    /// add the time [`between`](Self::between) it and each other.
    pub fn system_time(&self, past: Timestamp) -> Result<SystemTime> {
        let age = self.between(past, self.now()?);
        SystemTime::now().checked_sub(age).ok_or_else(|| Error::os("convert a timestamp", Errno::EOVERFLOW))
    }
}

fn duration(ticks: u64, khz: u64) -> Duration {
    const NANOSECONDS: u128 = 1_000_000_000;
    let total = u128::from(ticks) * 1_000_000 / u128::from(khz);
    // A tick is at most a millisecond, so the seconds fit.
    Duration::new((total / NANOSECONDS) as u64, (total % NANOSECONDS) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_convert_exactly_and_without_overflow() {
        assert_eq!(duration(156_250_000, 156_250), Duration::from_secs(1));
        assert_eq!(duration(5, 156_250), Duration::from_nanos(32));
        assert_eq!(duration(u64::MAX, 1_000_000), Duration::from_nanos(u64::MAX));
        assert_eq!(duration(u64::MAX, 1), Duration::from_millis(u64::MAX));
    }
}
