//! Registrations of memory that the program owns.

use std::any::Any;
use std::collections::HashSet;
use std::ffi::c_void;
use std::ops::{Range, RangeBounds};
use std::sync::{Arc, Weak};
use std::{fmt, mem};

use parking_lot::Mutex;

use super::Leftover;
use super::access::Access;
use super::aliases::{Alias, Aliases};
use super::backing::Backing;
use super::range::within_len;
use super::registration::{LocalKey, MemoryRegion};
use super::remote::RemoteRegion;
use super::rights::Claim;
use crate::device::ProtectionDomain;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::sys;

/// A registration of the program's own memory, which it keeps alive. Clones share it.
///
/// Any [`span`](Self::span) of it is the local side of a SEND, WRITE, READ or receive, with no copy and no
/// further registration. Many requests may use it at once, and so may peers, if it was given remote
/// rights. (One of a [deferred](ProtectionDomain::deferred) domain must be registered elsewhere first.)
/// So it never yields a reference, and the library never touches it with the CPU while it moves
/// data. It can be a GPU's memory.
///
/// Peers know it by a *fresh address*, which no earlier registration has had. So once it is gone its descriptor opens
/// nothing, though the device may give its key to the next.
///
/// ```
/// # use rdma_core_safe::{transport::Rc, *};
/// # let context = Context::open()?;
/// # let domain = ProtectionDomain::new(&context)?;
/// # let completions = CompletionQueue::new(&context)?;
/// # let queue_pair = QueuePair::<Rc>::builder(&domain, &completions).build()?;
/// # let queue_pair = queue_pair.modify(Transition::reset_to_init(&context.default_port()?, Access::REMOTE))?;
/// # let itself = queue_pair.endpoint()?;
/// # let queue_pair = queue_pair.modify(Transition::init_to_rtr(&itself))?.modify(Transition::rtr_to_rts())?;
/// let source = Region::from_vec(&domain, b"the program's own".to_vec(), Access::empty())?;
/// let target = Region::from_vec(&domain, vec![0; 3], Access::REMOTE_WRITE)?;
///
/// queue_pair.post_send(Request::write(source.span(14..)?, target.remote()), 0)?;
/// let mut done = Vec::new();
/// completions.wait(&mut done, None)?;
/// done[0].result()?;
/// assert_eq!(target.into_owner::<Vec<u8>>()?, b"own");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_mr", alias = "MR")]
pub struct Region(Arc<Inner>);

struct Inner {
    /// The address, length and key by which requests name the region. They are copied from the registration, so
    /// that the data path follows no pointer.
    address: u64,
    len: usize,
    key: LocalKey,
    domain: usize,
    access: Access,
    registration: MemoryRegion,
    /// Where it starts in its backing.
    offset: usize,
    window_keys: Mutex<WindowKeys>,
    aliases: Aliases<Region>,
    /// `None` only once the owner has been taken.
    backing: Option<Arc<Backing>>,
}

/// The keys that windows on a region have had at one address.
#[derive(Default)]
struct WindowKeys {
    used: HashSet<u32>,
    /// The registration that has that address, unless it is the region's own.
    successor: Option<Weak<Inner>>,
}

/// A range of a [`Region`], for one request. Making one costs only a check of its bounds.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub(crate) region: &'a Region,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

impl<'a> Span<'a> {
    /// Its place in its region.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    /// Registers just this range again, so that a peer can be given a key that reaches nothing else. Dropping the
    /// result removes the key.
    ///
    /// For a dma-buf the kernel maps the whole of it each time, however short the range is.
    pub fn register_at_fresh_address(&self, domain: &ProtectionDomain, access: Access) -> Result<Region> {
        Region::register(domain, self.region.backing().clone(), self.region.place(self.range()), access)
    }

    /// Registers just this range again, for the response to a READ of ours. It makes no claim on the domain, since
    /// no queue pair's rights are meant to keep that response out.
    pub(super) fn register_as_sink(&self, access: Access) -> Result<Region> {
        let backing = self.region.backing().clone();
        let place = self.region.place(self.range());
        let (registration, access) = backing.register(self.region.domain(), place.clone(), access)?;
        Ok(Region::new(registration, access, backing, place.start))
    }

    /// The region that it is a range of.
    #[inline]
    pub fn region(&self) -> &'a Region {
        self.region
    }
}

impl<'a> From<&'a Region> for Span<'a> {
    #[inline]
    fn from(region: &'a Region) -> Self {
        Self { region, offset: 0, len: region.len() }
    }
}

impl Region {
    pub(super) fn register(
        domain: &ProtectionDomain,
        backing: Arc<Backing>,
        place: Range<usize>,
        access: Access,
    ) -> Result<Self> {
        let claim = Claim::grant(domain, access)?;
        let (registration, access) = backing.register(domain, place.clone(), access)?;
        Ok(Self::new(registration.with_claim(claim), access, backing, place.start))
    }

    fn new(registration: MemoryRegion, access: Access, backing: Arc<Backing>, offset: usize) -> Self {
        Self(Arc::new(Inner {
            address: registration.remote().address,
            len: registration.remote().len as usize,
            key: registration.local_key(),
            domain: registration.domain().id(),
            access,
            registration,
            offset,
            window_keys: Mutex::default(),
            aliases: Aliases::default(),
            backing: Some(backing),
        }))
    }

    /// Registers the same memory again: with another device or domain, or with other rights.
    ///
    /// The memory lives until the last of these regions has gone. To use heap memory on Soft-iWARP too, make its first region there.
    pub fn register_with(&self, domain: &ProtectionDomain, access: Access) -> Result<Self> {
        Span::from(self).register_at_fresh_address(domain, access)
    }

    /// Registers it in another domain, for that domain's requests to read, until the result is dropped.
    /// That does not keep the region alive, and does not stand in the way of [`into_owner`](Self::into_owner).
    pub(crate) fn make_alias(&self, domain: &ProtectionDomain) -> Result<Alias<Self>> {
        let access = self.access() & Access::ON_DEMAND | Access::RELAXED_ORDERING;
        Ok(self.0.aliases.add(self.register_with(domain, access)?))
    }

    /// The registration that [`make_alias`](Self::make_alias) has made in `domain`, if it is still there.
    pub(crate) fn alias_in(&self, domain: &ProtectionDomain) -> Option<Self> {
        self.0.aliases.find(|alias| alias.0.domain == domain.id())
    }

    /// A registration of its memory at whose address no window has had `key`, which then counts as used.
    ///
    /// A window's key has only 8 bits that change, and a new window may get an old one's other bits. So the memory
    /// moves to a fresh address whenever a key would come up again.
    pub(super) fn for_window_key(&self, key: u32) -> Result<Self> {
        /// This bounds the memory that the keys take.
        const MOST_KEYS: usize = 1 << 16;
        let keys = &mut *self.0.window_keys.lock();
        let current = keys.successor.as_ref().map_or(Some(self.0.clone()), Weak::upgrade);
        if let Some(current) = current.filter(|_| keys.used.len() < MOST_KEYS && keys.used.insert(key)) {
            return Ok(Self(current));
        }
        let successor = self.register_with(self.domain(), self.access().difference(Access::OF_PEERS))?;
        *keys = WindowKeys { used: [key].into(), successor: Some(Arc::downgrade(&successor.0)) };
        Ok(successor)
    }

    /// A range of it, or an error if that is out of bounds.
    #[inline]
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span<'_>> {
        let Range { start, end } = within_len(range, self.len())?;
        Ok(Span { region: self, offset: start, len: end - start })
    }

    /// The description to give to a peer, which can do only what [`access`](Self::access) allows.
    /// A [slice](RemoteRegion::slice) of it has the same key, so it holds back only an honest peer.
    pub fn remote(&self) -> RemoteRegion {
        self.0.registration.remote()
    }

    /// What the local device and peers may do to it.
    #[inline]
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// The number of bytes.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "it never is")]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Its protection domain.
    pub fn domain(&self) -> &ProtectionDomain {
        self.0.registration.domain()
    }

    /// Copies bytes out, from `offset`. For a region that is shared, or that an `unsafe` call made, this is
    /// [`Unsupported`](ErrorKind::Unsupported).
    ///
    /// A concurrent write may be seen in part, but each aligned 8 bytes are read at once.
    pub fn read_at(&self, out: &mut [u8], offset: usize) -> Result<()> {
        self.backing().cells(false)?.read_at(out, self.start_of(offset, out.len())?);
        Ok(())
    }

    /// Copies bytes in, at `offset`, after all earlier writes. For a region that is shared, or that an `unsafe` call made, this is
    /// [`Unsupported`](ErrorKind::Unsupported).
    ///
    /// A concurrent read may see a part of them, but each aligned 8 bytes are written at once.
    pub fn write_at(&self, bytes: &[u8], offset: usize) -> Result<()> {
        self.backing().cells(true)?.write_at(bytes, self.start_of(offset, bytes.len())?);
        Ok(())
    }

    /// Removes the keys, and then gives back the vector, boxed slice or owner that it was made from.
    ///
    /// # Errors
    ///
    /// [`InvalidState`](ErrorKind::InvalidState) while a clone, a request, a window or another registration of
    /// the memory is left, and [`InvalidInput`](ErrorKind::InvalidInput) if the owner is not a `T`.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn into_owner<T: Any>(mut self) -> Result<T, Failed<Self>> {
        let busy = || {
            let message = "cannot take a region's memory while clones, requests, windows or other registrations have it";
            Error::from_static(ErrorKind::InvalidState, message)
        };
        let taken = Arc::get_mut(&mut self.0).ok_or_else(busy).and_then(|inner| {
            inner.aliases.clear();
            if !inner.backing.as_mut().and_then(Arc::get_mut).ok_or_else(busy)?.is_owned_by::<T>() {
                let message =
                    format!("cannot take a region's owner: it is not a {}", std::any::type_name::<T>());
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
            inner.registration.release()?;
            inner.backing.take().and_then(Arc::into_inner).and_then(Backing::into_owner).ok_or_else(busy)
        });
        taken.map_err(|error| Failed::new(error, self))
    }

    /// Removes the keys, as dropping the last clone does, but reports a failure. Other registrations of the memory
    /// stay. It fails with [`InvalidState`](ErrorKind::InvalidState) while a clone or a request is left.
    pub fn deregister(mut self) -> Result<(), Failed<Self>> {
        let busy = Error::from_static(
            ErrorKind::InvalidState,
            "cannot deregister a region while a clone or a request has it",
        );
        let released = Arc::get_mut(&mut self.0).ok_or(busy).and_then(|inner| inner.registration.release());
        released.map_err(|error| Failed::new(error, self))
    }

    /// The key, for the [`raw`](crate::raw) path. Under it, the first byte has the address of [`remote`](Self::remote).
    #[inline]
    pub fn local_key(&self) -> LocalKey {
        self.0.key
    }

    /// The `ibv_mr` pointer, valid while this handle lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.registration.as_raw()
    }

    fn backing(&self) -> &Arc<Backing> {
        self.0.backing.as_ref().expect("a live region has its memory")
    }

    /// Where a range of it lies in its backing.
    fn place(&self, range: Range<usize>) -> Range<usize> {
        self.0.offset + range.start..self.0.offset + range.end
    }

    /// Where `len` bytes at `offset` start in its backing, if they are within it.
    fn start_of(&self, offset: usize, len: usize) -> Result<usize> {
        Ok(self.place(within_len(offset..offset.saturating_add(len), self.len())?).start)
    }

    /// Makes a segment of it name its bytes by their real address, for a provider that copies to that with the CPU.
    pub(crate) fn point_for_cpu(&self, segment: &mut sys::ibv_sge) -> Result<()> {
        const OUT_OF_REACH: Error = Error::from_static(
            ErrorKind::Unsupported,
            "cannot receive into a region that may be out of the CPU's reach: this device copies small messages with \
             the CPU; use WRITEs, or on mlx5 set MLX5_SCATTER_TO_CQE=0",
        );
        let Inner { registration, offset, access, address, .. } = &*self.0;
        // SAFETY: the registration is of this backing, and was made from this offset with this access.
        let (start, key) =
            unsafe { self.backing().for_cpu(registration, *offset, *access) }.ok_or(OUT_OF_REACH)??;
        segment.addr = start.expose_provenance() as u64 + (segment.addr - address);
        segment.lkey = key.0;
        Ok(())
    }

    /// A range that is within it, as a segment for a queue of `domain`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn segment(
        &self,
        offset: usize,
        len: u32,
        domain: usize,
        is_written: bool,
    ) -> Result<sys::ibv_sge> {
        if self.0.domain != domain {
            return Err(Error::invalid(
                "cannot post a region of another protection domain; use `register_with`",
            ));
        }
        if is_written && !self.0.access.contains(Access::LOCAL_WRITE) {
            return Err(Error::invalid("cannot read or receive into a region that lacks LOCAL_WRITE"));
        }
        Ok(sys::ibv_sge { addr: self.0.address + offset as u64, length: len, lkey: self.0.key.0 })
    }

    /// Drops it, but returns the slow part of that if it is the last clone, as
    /// [`Buffer::recycle`](crate::Buffer::recycle) does.
    pub(crate) fn recycle(self) -> Option<Leftover> {
        Arc::into_inner(self.0).map(Leftover::new)
    }
}

/// Two regions are equal if one is a clone of the other.
impl PartialEq for Region {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Region {}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("remote", &self.remote()).field("access", &self.access()).finish()
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.registration.release_or_leak() {
            mem::forget(self.backing.take());
        }
    }
}
