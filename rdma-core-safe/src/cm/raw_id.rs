//! The ownership of librdmacm's id, and the locks that let threads share it.
//!
//! Two things write to an id: a call on it, and the reading of an event that ends a resolution. So each use holds the
//! id's own lock, and while such an event is awaited, the lock of its channel's events too. An id that has begun to join a
//! group takes both too, since the event of a failed join reads it. Resolving a route takes only its own, and writes no field.

use std::ffi::c_int;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::errno::Errno;
use nix::libc::{sockaddr, sockaddr_storage};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::channel::{EventChannel, Handshake, State};
use crate::device::{Gid, names};
use crate::error::{DeviceName, Error, Result, destroyed};
use crate::sys;

pub(super) struct RawId {
    raw: NonNull<sys::rdma_cm_id>,
    key: usize,
    has_joined: AtomicBool,
    /// Held for every use of `raw`, so that a call which waits holds up no other id.
    calls: Mutex<()>,
    groups: Mutex<Vec<SockaddrStorage>>,
    channel: EventChannel,
}

// SAFETY: `with` and `start_resolving` keep each use of the id apart from the others, and from the events that write to it.
unsafe impl Send for RawId {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawId {}

impl RawId {
    /// # Safety
    ///
    /// `raw` is a live id of `channel` that nothing else owns.
    pub(super) unsafe fn adopt(raw: *mut sys::rdma_cm_id, channel: &EventChannel, state: &mut State) -> Self {
        state.last_key += 1;
        // SAFETY: the caller's promise.
        let raw = unsafe {
            (*raw).context = ptr::without_provenance_mut(state.last_key);
            NonNull::new_unchecked(raw)
        };
        Self {
            raw,
            key: state.last_key,
            has_joined: false.into(),
            calls: Mutex::new(()),
            groups: Mutex::default(),
            channel: channel.clone(),
        }
    }

    pub(super) fn key(&self) -> usize {
        self.key
    }

    pub(super) fn channel(&self) -> &EventChannel {
        &self.channel
    }

    pub(super) fn as_ptr(&self) -> *mut sys::rdma_cm_id {
        self.raw.as_ptr()
    }

    pub(super) fn check_process(&self) -> Result<()> {
        self.channel.process().check()
    }

    /// How far it has got. This holds the lock of the channel's state, so make no call meanwhile.
    pub(super) fn handshake(&self) -> MappedMutexGuard<'_, Handshake> {
        MutexGuard::map(self.channel.lock(), |state| state.id(self.key))
    }

    /// Runs `work` while no other call and no event writes to the id.
    pub(super) fn with<R>(&self, work: impl FnOnce(*mut sys::rdma_cm_id) -> R) -> R {
        let _calls = self.calls.lock();
        let is_resolving = self.handshake().is_resolving;
        let _events = (is_resolving || self.has_joined.load(Relaxed)).then(|| self.channel.lock_events());
        work(self.as_ptr())
    }

    pub(super) fn read<R>(&self, read: impl FnOnce(&Fields) -> R) -> R {
        // SAFETY: the id is alive, and nothing writes to it meanwhile.
        self.with(|raw| read(unsafe { Fields::of(raw) }))
    }

    pub(super) fn call(&self, call: impl FnOnce(*mut sys::rdma_cm_id) -> c_int) -> Result<(), Errno> {
        self.with(|raw| sys::minus_one(|| call(raw)))
    }

    /// Makes a call whose event will write to the id. It is out of order while an earlier one's event is unread.
    pub(super) fn start_resolving(
        &self,
        call: impl FnOnce(*mut sys::rdma_cm_id) -> c_int,
    ) -> Result<(), Errno> {
        let _calls = self.calls.lock();
        if std::mem::replace(&mut self.handshake().is_resolving, true) {
            return Err(Errno::EINVAL);
        }
        sys::minus_one(|| call(self.as_ptr())).inspect_err(|_| self.handshake().is_resolving = false)
    }

    /// Call this before each join. The lock of its calls then shows it to the join, and to every later call.
    pub(super) fn prepare_to_join(&self) {
        self.has_joined.store(true, Relaxed);
    }

    /// Notes a group that it has joined.
    pub(super) fn leave_when_dropped(&self, group: SockaddrStorage) {
        self.groups.lock().push(group);
    }
}

impl Drop for RawId {
    fn drop(&mut self) {
        if !self.channel.process().is_current() {
            return std::mem::forget(self.channel.clone());
        }
        // Reading a resolving id's event asks the kernel about it, by a handle that the next id gets once this one has gone.
        let is_resolving = self.handshake().is_resolving;
        let _events = (is_resolving || !self.groups.get_mut().is_empty()).then(|| self.channel.lock_events());
        for group in self.groups.get_mut() {
            // SAFETY: the id has joined it. Even a failed call frees what the group's unread events point
            // to, so this is done only here, where destroying the id discards them before any can be read.
            unsafe { sys::rdma_leave_multicast(self.raw.as_ptr(), pointer(group)) };
        }
        // SAFETY: we own the id. No event of it that asks the kernel is being read, and the call waits for any other.
        let result = sys::minus_one(|| unsafe { sys::rdma_destroy_id(self.raw.as_ptr()) });
        if !destroyed("connection-manager id", result) {
            std::mem::forget(self.channel.clone());
        }
        let mut state = self.channel.lock();
        state.ids.remove(&self.key);
        let device_removed = state.device_removed;
        drop(state);
        if device_removed {
            // librdmacm keeps a removed device open, which blocks its removal, until it lists them.
            // SAFETY: the list is freed once, and only if there is one.
            unsafe {
                if let Some(list) = NonNull::new(sys::rdma_get_devices(ptr::null_mut())) {
                    sys::rdma_free_devices(list.as_ptr());
                }
            }
        }
    }
}

/// A live id, while nothing writes to it.
#[repr(transparent)]
pub(super) struct Fields(sys::rdma_cm_id);

impl Fields {
    /// # Safety
    ///
    /// The id is alive for `'a`, and nothing writes to it meanwhile.
    pub(super) unsafe fn of<'a>(raw: *const sys::rdma_cm_id) -> &'a Self {
        // SAFETY: the caller's promise, and the type is transparent.
        unsafe { &*raw.cast() }
    }

    fn device(&self) -> Option<&sys::ibv_device> {
        // SAFETY: the id keeps librdmacm's own context alive, and that its device. Neither pointer ever changes.
        NonNull::new(self.0.verbs).map(|verbs| unsafe { &*(*verbs.as_ptr()).device })
    }

    pub(super) fn device_name(&self) -> Option<String> {
        self.device().map(names::current)
    }

    pub(super) fn place(&self) -> Option<(DeviceName, u8)> {
        Some((names::listed(self.device()?), self.0.port_num))
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.device()
            .is_some_and(|device| device.transport_type == sys::ibv_transport_type::IBV_TRANSPORT_IWARP)
    }

    pub(super) fn source_gid(&self) -> Gid {
        // SAFETY: the union has one member, which is plain data.
        Gid::from_raw(unsafe { self.0.route.addr.addr.ibaddr.sgid })
    }

    pub(super) fn local_addr(&self) -> Option<SocketAddr> {
        socket_addr(&self.0.route.addr.src_addr_union)
    }

    pub(super) fn peer_addr(&self) -> Option<SocketAddr> {
        socket_addr(&self.0.route.addr.dst_addr_union)
    }

    /// Gives `error` the id's device and peer, as far as it has them.
    pub(super) fn locate(&self, error: Error) -> Error {
        let error = error.on(self.device_name().map_or(DeviceName::NONE, |name| DeviceName::new(&name)));
        match self.peer_addr() {
            Some(peer) => error.with_peer(peer),
            None => error,
        }
    }
}

fn socket_addr(storage: &sockaddr_storage) -> Option<SocketAddr> {
    // SAFETY: the storage has room for an address of any family, and librdmacm starts it as zeros.
    let storage = unsafe { SockaddrStorage::from_raw(ptr::from_ref(storage).cast(), None) }?;
    storage.as_sockaddr_in().map(|&v4| v4.into()).or_else(|| storage.as_sockaddr_in6().map(|&v6| v6.into()))
}

/// librdmacm's calls take a mutable pointer, but only read the address.
pub(super) fn pointer(address: &SockaddrStorage) -> *mut sockaddr {
    address.as_ptr().cast_mut()
}
