//! Protection domains: their keys, and the only code that touches the program's memory.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use nix::errno::Errno;
use nix::libc;

use super::Handle;
use super::constants::*;
use super::packet::{Part, Remote};
use crate::sys::ibv_sge;

/// A key is an index in its high 24 bits, and a tag in its low 8.
const TAG_MASK: u32 = 0xff;
/// The bits in which a region's two keys differ, so that neither works in the other's place.
const LOCAL_BITS: u32 = 0x80;

const WRITING_RIGHTS: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

#[derive(Default)]
pub(super) struct Domain {
    /// Both are by the index of their keys.
    regions: BTreeMap<u32, Region>,
    windows: BTreeMap<u32, Window>,
    /// The keys that have ended. The latest is the next to be handed out, as on ConnectX.
    ended: Vec<u32>,
}

/// A range of the program's memory, with the address and the rights by which requests reach it.
///
/// **The invariant.** While an extent is in a domain, its bytes are mapped, and are writable if it has a right to
/// write. Registering has checked that, and its caller keeps it so until it has deregistered.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    /// The real address, whose provenance is exposed.
    pub(super) start: usize,
    pub(super) len: usize,
    pub(super) address: u64,
    pub(super) access: u32,
}

struct Region {
    key: u32,
    extent: Extent,
    /// What it counts against the limit on locked memory.
    locked: usize,
}

struct Window {
    key: u32,
    is_type_2: bool,
    binding: Option<BoundRange>,
}

struct BoundRange {
    region: u32,
    extent: Extent,
    /// The only queue pair through which a type 2 window works.
    queue_pair: Option<Handle>,
}

/// A request to bind a window.
#[derive(Clone, Copy)]
pub(super) struct Bind {
    pub(super) new_key: u32,
    pub(super) region_key: u32,
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) access: u32,
}

impl Extent {
    /// The real address of `len` bytes at `address`, if it holds them all and has these rights.
    fn locate(&self, address: u64, len: usize, rights: u32) -> Option<usize> {
        let offset = usize::try_from(address.checked_sub(self.address)?).ok()?;
        (offset.checked_add(len)? <= self.len && self.access & rights == rights).then(|| self.start + offset)
    }

    /// Makes the checks that the kernel makes, and faults the pages in as pinning would.
    pub(super) fn pin(&self) -> Result<(), Errno> {
        if self.access & (IBV_ACCESS_ON_DEMAND | IBV_ACCESS_ZERO_BASED) != 0 {
            return Err(Errno::EOPNOTSUPP);
        }
        // SAFETY: the call has no preconditions.
        let page_len = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let offset = self.start % page_len;
        let is_writable = self.access & IBV_ACCESS_LOCAL_WRITE != 0;
        if self.len == 0
            || self.start.checked_add(self.len).is_none_or(|end| end > isize::MAX as usize)
            || self.address % page_len as u64 != offset as u64
            || (self.access & WRITING_RIGHTS != 0 && !is_writable)
        {
            return Err(Errno::EINVAL);
        }
        let advice = if is_writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
        // SAFETY: this advice changes no byte and no mapping.
        let populate = |len| unsafe { libc::madvise((self.start - offset) as *mut c_void, len, advice) } == 0;
        // Linux before 5.14 refuses the advice even for no bytes. The caller's promise must do there.
        if populate(offset + self.len) || !populate(0) { Ok(()) } else { Err(Errno::EFAULT) }
    }
}

impl Domain {
    fn new_key(&mut self, random: &mut fastrand::Rng) -> u32 {
        let is_free = |key: &u32| {
            let index = key >> 8;
            index != 0 && !self.regions.contains_key(&index) && !self.windows.contains_key(&index)
        };
        let fresh = || std::iter::repeat_with(|| random.u32(..)).find(is_free).expect("it is endless");
        self.ended.pop().unwrap_or_else(fresh)
    }

    /// Returns the local and the remote key.
    ///
    /// # Safety
    ///
    /// The extent has been pinned, and its memory stays as it is mapped until it is deregistered.
    pub(super) unsafe fn register(
        &mut self,
        extent: Extent,
        locked: usize,
        random: &mut fastrand::Rng,
    ) -> (u32, u32) {
        let key = self.new_key(random);
        self.regions.insert(key >> 8, Region { key, extent, locked });
        (key ^ LOCAL_BITS, key)
    }

    /// Returns what the region had locked.
    pub(super) fn deregister(&mut self, key: u32) -> Result<usize, Errno> {
        if self.windows.values().flat_map(|window| &window.binding).any(|binding| binding.region == key) {
            return Err(Errno::EBUSY);
        }
        let region = self.regions.remove(&(key >> 8)).ok_or(Errno::EINVAL)?;
        self.ended.push(key);
        Ok(region.locked)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.regions.is_empty() && self.windows.is_empty()
    }

    pub(super) fn add_window(&mut self, is_type_2: bool, random: &mut fastrand::Rng) -> u32 {
        let key = self.new_key(random);
        self.windows.insert(key >> 8, Window { key, is_type_2, binding: None });
        key
    }

    pub(super) fn remove_window(&mut self, key: u32) {
        self.ended.extend(self.windows.remove(&(key >> 8)).map(|window| window.key));
    }

    /// The key that follows a window's.
    pub(super) fn next_key(key: u32) -> u32 {
        key & !TAG_MASK | key.wrapping_add(1) & TAG_MASK
    }

    pub(super) fn bind(&mut self, bind: Bind, queue_pair: Handle) -> Option<()> {
        let window = self.windows.get_mut(&(bind.new_key >> 8))?;
        if window.is_type_2 && window.binding.is_some() {
            return None;
        }
        window.binding = None;
        if bind.len != 0 {
            let region = self.regions.get(&(bind.region_key >> 8))?;
            let writes = if bind.access & WRITING_RIGHTS != 0 { IBV_ACCESS_LOCAL_WRITE } else { 0 };
            let start = region.extent.locate(bind.address, bind.len, IBV_ACCESS_MW_BIND | writes)?;
            window.binding = Some(BoundRange {
                region: region.key,
                extent: Extent { start, len: bind.len, address: bind.address, access: bind.access },
                queue_pair: window.is_type_2.then_some(queue_pair),
            });
        }
        window.key = bind.new_key;
        Some(())
    }

    /// Ends the key of a type 2 window, through the queue pair that has bound it.
    pub(super) fn invalidate(&mut self, key: u32, queue_pair: Handle) -> Option<()> {
        let window =
            self.windows.get_mut(&(key >> 8)).filter(|window| window.key == key && window.is_type_2)?;
        if window.binding.as_ref().is_some_and(|binding| binding.queue_pair != Some(queue_pair)) {
            return None;
        }
        window.binding = None;
        Some(())
    }

    /// The real address of a part of a peer's request, if its key opens the whole of that request.
    fn locate_remote(&self, remote: Remote, part: Part, right: u32, queue_pair: Handle) -> Option<usize> {
        // An empty request names no memory, so its key is not checked.
        if part.total == 0 {
            return Some(0);
        }
        let index = remote.key >> 8;
        let (key, extent) = match self.windows.get(&index) {
            Some(window) => {
                let binding = window.binding.as_ref()?;
                binding
                    .queue_pair
                    .is_none_or(|owner| owner == queue_pair)
                    .then_some((window.key, &binding.extent))?
            }
            None => self.regions.get(&index).map(|region| (region.key, &region.extent))?,
        };
        let start = extent.locate(remote.address, part.total, right).filter(|_| key == remote.key)?;
        (part.end() <= part.total).then_some(start + part.offset)
    }

    pub(super) fn may_read(&self, remote: Remote, part: Part, queue_pair: Handle) -> bool {
        self.locate_remote(remote, part, IBV_ACCESS_REMOTE_READ, queue_pair).is_some()
    }

    pub(super) fn read(&self, remote: Remote, part: Part, queue_pair: Handle) -> Option<Vec<u8>> {
        let start = self.locate_remote(remote, part, IBV_ACCESS_REMOTE_READ, queue_pair)?;
        let mut bytes = vec![0; part.len];
        // SAFETY: the part is within an extent.
        unsafe { load(start, &mut bytes) };
        Some(bytes)
    }

    pub(super) fn write(&self, remote: Remote, part: Part, bytes: &[u8], queue_pair: Handle) -> Option<()> {
        let start = self.locate_remote(remote, part, IBV_ACCESS_REMOTE_WRITE, queue_pair)?;
        // SAFETY: the part is within an extent that may be written.
        unsafe { store(start, &bytes[..part.len]) };
        Some(())
    }

    /// Changes an aligned word atomically, and returns what it held.
    pub(super) fn update(&self, remote: Remote, queue_pair: Handle, new: impl Fn(u64) -> u64) -> Option<u64> {
        let word = Part { offset: 0, len: 8, total: 8 };
        let start = self.locate_remote(remote, word, IBV_ACCESS_REMOTE_ATOMIC, queue_pair)?;
        // SAFETY: the word is aligned, and within an extent that may be written. Safe code reaches memory that a
        // peer may write only by atomics.
        let word = start.is_multiple_of(8).then(|| unsafe { AtomicU64::from_ptr(start as *mut u64) })?;
        Some(word.update(SeqCst, SeqCst, new))
    }

    /// Calls `each` with the real address of each piece of `len` bytes at `offset` in a list of segments, and that
    /// piece's place among those bytes. It stops with `None` at a segment that its key does not open.
    fn visit(
        &self,
        segments: &[ibv_sge],
        (mut offset, len): (usize, usize),
        rights: u32,
        mut each: impl FnMut(usize, std::ops::Range<usize>),
    ) -> Option<()> {
        let mut done = 0;
        for segment in segments {
            let skipped = offset.min(segment.length as usize);
            let piece = (segment.length as usize - skipped).min(len - done);
            offset -= skipped;
            if piece != 0 {
                let key = segment.lkey ^ LOCAL_BITS;
                let region = self.regions.get(&(key >> 8)).filter(|region| region.key == key)?;
                let start = region.extent.locate(segment.addr, segment.length as usize, rights)?;
                each(start + skipped, done..done + piece);
                done += piece;
            }
        }
        (done == len).then_some(())
    }

    /// Whether their keys open a part of these segments. It touches no memory.
    pub(super) fn opens(&self, segments: &[ibv_sge], part: Part) -> bool {
        self.visit(segments, (part.offset, part.len), 0, |_, _| ()).is_some()
    }

    pub(super) fn gather(&self, segments: &[ibv_sge], part: Part) -> Option<Vec<u8>> {
        let mut bytes = vec![0; part.len];
        // SAFETY: each piece is within an extent.
        self.visit(segments, (part.offset, part.len), 0, |start, place| unsafe {
            load(start, &mut bytes[place])
        })?;
        Some(bytes)
    }

    pub(super) fn scatter(&self, segments: &[ibv_sge], offset: usize, bytes: &[u8]) -> Option<()> {
        // SAFETY: each piece is within an extent that may be written.
        let each = |start, place| unsafe { store(start, &bytes[place]) };
        self.visit(segments, (offset, bytes.len()), IBV_ACCESS_LOCAL_WRITE, each)
    }
}

/// # Safety
///
/// As many bytes are mapped at `start` as `bytes` has.
unsafe fn load(start: usize, bytes: &mut [u8]) {
    // SAFETY: the caller's promise.
    unsafe { copy(bytes.as_mut_ptr().cast(), start as *const c_void, bytes.len()) };
    fence(Acquire);
}

/// The last word appears last, as from a NIC, since a program may poll it to learn that the rest is there.
///
/// # Safety
///
/// As for [`load`], and they are writable.
unsafe fn store(start: usize, bytes: &[u8]) {
    let last_word = (start + bytes.len()).saturating_sub(1) / 8 * 8;
    let (first, last) = bytes.split_at(last_word.saturating_sub(start));
    for (start, bytes) in [(start, first), (start + first.len(), last)] {
        fence(Release);
        // SAFETY: the caller's promise.
        unsafe { copy(start as *mut c_void, bytes.as_ptr().cast(), bytes.len()) }
    }
}

/// A program may copy from exposed memory while a device writes it. So the device's copy must be as foreign to the
/// compiler as DMA is: it is C's `memcpy`, through a pointer that the compiler cannot see through. AddressSanitizer
/// still checks it.
///
/// # Safety
///
/// Both ranges are mapped, and `to` is writable.
unsafe fn copy(to: *mut c_void, from: *const c_void, len: usize) {
    static MEMCPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memcpy;
    if len != 0 {
        // SAFETY: the caller's promise. One of the ranges is always a packet's own, so they do not overlap.
        unsafe { (&raw const MEMCPY).read_volatile()(to, from, len) };
    }
}
