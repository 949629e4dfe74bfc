//! What this process has mapped, as far as that explains why the kernel would not pin it.

use std::ops::Range;

/// An entry of `/proc/self/smaps`.
pub(super) struct Area {
    pub(super) range: Range<usize>,
    /// Such as `rw-p`.
    pub(super) permissions: String,
    pub(super) has_file: bool,
    /// Whether it maps a device's memory, which has no pages to pin.
    pub(super) is_of_device: bool,
    pub(super) page_len: usize,
}

/// The areas that overlap `range`, in order. It is slow, since the kernel counts the pages of each.
#[cold]
pub(super) fn overlapping(range: &Range<usize>) -> Option<Vec<Area>> {
    let text = std::fs::read("/proc/self/smaps").ok()?;
    let mut areas: Vec<Area> = Vec::new();
    for line in String::from_utf8_lossy(&text).lines() {
        let mut words = line.split_whitespace();
        match words.next()? {
            "KernelPageSize:" => areas.last_mut()?.page_len = words.next()?.parse::<usize>().ok()? << 10,
            "VmFlags:" => areas.last_mut()?.is_of_device = words.any(|flag| matches!(flag, "io" | "pf")),
            first if first.ends_with(':') => {}
            bounds => {
                let (low, high) = bounds.split_once('-')?;
                areas.push(Area {
                    range: usize::from_str_radix(low, 16).ok()?..usize::from_str_radix(high, 16).ok()?,
                    permissions: words.next()?.into(),
                    has_file: words.nth(2)? != "0",
                    is_of_device: false,
                    page_len: 0,
                });
            }
        }
    }
    areas.retain(|area| area.range.start < range.end && range.start < area.range.end);
    Some(areas)
}

/// `range`, widened to whole huge pages, if either of its ends is within one.
pub(super) fn in_whole_huge_pages(range: &Range<usize>) -> Option<Range<usize>> {
    let areas = overlapping(range)?;
    let widened = |first: usize, last: usize| {
        Some(
            range.start.checked_sub(range.start.checked_rem(first)?)?
                ..range.end.checked_next_multiple_of(last)?,
        )
    };
    let whole = widened(areas.first()?.page_len, areas.last()?.page_len)?;
    let base = super::mapping::page_len();
    (whole != widened(base, base)?).then_some(whole)
}
