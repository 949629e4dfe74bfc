//! The syntax of the values on all the programs' command lines.

use std::time::Duration;

use rdma_core_safe::Mtu;

/// A whole number, in decimal or after `0x`.
pub(crate) fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let text = text.trim().to_ascii_lowercase();
    let parsed = text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
    let most = u64::MAX >> (64 - 8 * size_of::<T>());
    let value = parsed.ok().and_then(|value| T::try_from(value).ok());
    value.ok_or_else(|| format!("expected a whole number, at most {most}"))
}

pub(crate) fn positive<T: TryFrom<u64> + Default + PartialEq>(text: &str) -> Result<T, String> {
    Some(number(text)?).filter(|value| *value != T::default()).ok_or_else(|| "it must be at least 1".into())
}

/// A number of bytes, with an optional binary unit. No RDMA message is longer than 2 GiB.
pub(crate) fn size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_lowercase();
    let units = [("k", 10), ("m", 20), ("g", 30)];
    let scaled = units.iter().find_map(|&(unit, shift)| {
        let (digits, rest) = text.split_once(unit)?;
        ["", "b", "ib"].contains(&rest).then_some((digits, shift))
    });
    let plain = text.strip_suffix('b').filter(|_| !text.starts_with("0x")).unwrap_or(&text);
    let (digits, shift) = scaled.unwrap_or((plain, 0));
    let count: u64 = number(digits).map_err(|_| "expected a size such as 64, 4K or 1M")?;
    let bytes = count.checked_mul(1 << shift).filter(|&bytes| bytes <= 1 << 31);
    bytes.map(|bytes| bytes as usize).ok_or_else(|| "the largest size is 2G".into())
}

pub(crate) fn mtu(text: &str) -> Result<Mtu, String> {
    Mtu::new(size(text)?).map_err(|error| error.to_string())
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let seconds = text.strip_suffix(['s', 'S']).unwrap_or(text).parse().ok();
    let seconds = seconds.filter(|seconds| (0.001..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "expected seconds, from 0.001 to 1000000".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{damage, fuzz};

    #[test]
    fn sizes_take_ordinary_spellings() {
        for text in ["4096", "4096B", "4K", "4k", "4KB", "4 KiB", "0x1000"] {
            assert_eq!(size(text), Ok(4096), "{text}");
        }
        assert_eq!([size("0"), size("0x1b"), size("1M"), size("2g")], [0, 27, 1 << 20, 1 << 31].map(Ok));
        for text in ["", "K", "-1", "1.5K", "4KK", "4T", "3G", "18446744073709551615K"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn numbers_and_times_out_of_range_name_the_limit() {
        assert!(number::<u16>("65536").unwrap_err().contains("65535"));
        assert!(positive::<u32>("0").unwrap_err().contains("at least 1"));
        assert_eq!(seconds("0.5s"), Ok(Duration::from_millis(500)));
        for text in ["0", "-1", "nan", "inf", "1e30"] {
            assert!(seconds(text).is_err(), "{text}");
        }
    }

    #[test]
    fn damaged_values_are_refused_or_in_range() {
        fuzz(|random| {
            let unit = random.choice(["", "K", "MiB", "g", "s", "e9"]).unwrap();
            let mut bytes = format!("{}{unit}", random.u64(..) >> random.u32(..64)).into_bytes();
            damage(random, &mut bytes);
            let text = String::from_utf8_lossy(&bytes);
            assert!(size(&text).unwrap_or(0) <= 1 << 31, "{text}");
            assert_ne!(positive::<u8>(&text), Ok(0), "{text}");
            assert_ne!(seconds(&text), Ok(Duration::ZERO), "{text}");
        });
    }
}
