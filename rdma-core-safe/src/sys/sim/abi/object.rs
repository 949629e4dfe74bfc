//! The C structs that the library holds, each behind a tag that leads to its state in a world.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use nix::errno::Errno;

use crate::sys::ibv_context;
use crate::sys::sim::events::{DeviceEvent, Events, Reporter};
use crate::sys::sim::fabric::WorldGuard;
use crate::sys::sim::{Fabric, Handle, NicIndex};

/// The alignment puts it just before its struct, whatever that is.
#[repr(C, align(16))]
pub(super) struct Tag {
    pub(super) fabric: Arc<Fabric>,
    pub(super) handle: Handle,
    /// It means nothing for a connection-manager id.
    pub(super) nic: NicIndex,
    /// The context that it belongs to, or null.
    pub(super) context: *mut ibv_context,
    /// Its events that have been read and not acknowledged. Destroying it waits for those.
    unacknowledged: AtomicU32,
}

#[repr(C)]
struct Object<Raw> {
    tag: Tag,
    raw: Raw,
}

impl Tag {
    pub(super) fn new(fabric: Arc<Fabric>, handle: Handle, nic: NicIndex) -> Self {
        Self { fabric, handle, nic, context: ptr::null_mut(), unacknowledged: 0.into() }
    }

    /// The tag of a new object in the same context.
    pub(super) fn sibling(&self, handle: Handle) -> Self {
        Self { context: self.context, ..Self::new(self.fabric.clone(), handle, self.nic) }
    }

    /// Makes the object, and returns its C struct.
    pub(super) fn attach<Raw>(self, raw: Raw) -> *mut Raw {
        const { assert!(align_of::<Raw>() <= align_of::<Tag>()) };
        Box::into_raw(Box::new(Object { tag: self, raw })).wrapping_byte_add(size_of::<Tag>()).cast()
    }

    /// Locks the world for a call that a real device would need the kernel for, and that destroys something.
    pub(super) fn destroying(&self) -> Result<WorldGuard<'_>, Errno> {
        // SAFETY: a context outlives its objects. As in libibverbs, a command fails without this descriptor.
        if unsafe { (*self.context).cmd_fd } < 0 { Err(Errno::EBADF) } else { Ok(self.fabric.lock()) }
    }

    /// The same for any other such call, which a removed device refuses.
    pub(super) fn command(&self) -> Result<WorldGuard<'_>, Errno> {
        let world = self.destroying()?;
        if world.devices.nics[self.nic].is_removed { Err(Errno::EIO) } else { Ok(world) }
    }

    /// Where its context hears of events.
    pub(super) fn device_events<'a>(&self, world: &'a WorldGuard<'_>) -> &'a Arc<Events<DeviceEvent>> {
        // SAFETY: a context outlives its objects.
        &world.devices.nics[self.nic].contexts[&unsafe { tag(self.context) }.handle]
    }

    /// How a new object in the same context reports events.
    pub(super) fn reporter<Raw>(&self, world: &WorldGuard<'_>, object: *mut Raw) -> Reporter {
        Reporter { events: self.device_events(world).clone(), object: object.expose_provenance() }
    }

    /// Notes that one of its events has been read. The world's lock must have been held since that was taken.
    pub(super) fn await_acknowledgement(&self) {
        self.unacknowledged.fetch_add(1, Relaxed);
    }
}

/// # Safety
///
/// `object` is from [`Tag::attach`], and is not freed during `'a`.
pub(super) unsafe fn tag<'a, Raw>(object: *mut Raw) -> &'a Tag {
    // SAFETY: the caller's promise.
    unsafe { &*object.cast::<Tag>().sub(1) }
}

/// Makes a new context its own tag's context.
///
/// # Safety
///
/// `context` is from [`Tag::attach`], and nothing else refers to it.
pub(super) unsafe fn own_context(context: *mut ibv_context) {
    // SAFETY: the caller's promise.
    unsafe { (*context.cast::<Tag>().sub(1)).context = context }
}

/// # Safety
///
/// `object` is from [`Tag::attach`], and has that many events that were read and not acknowledged.
pub(super) unsafe fn acknowledge<Raw>(object: *mut Raw, count: u32) {
    // SAFETY: those events keep it alive until this, which is the last use.
    unsafe { (*object.cast::<Tag>().sub(1)).unacknowledged.fetch_sub(count, Release) };
}

/// Frees an object once its events are acknowledged. The caller must not hold the world's lock, which the last
/// object takes to dismiss the fabric's thread.
///
/// # Safety
///
/// `object` is from [`Tag::attach`] with this type, has no unread events, and is not used again.
pub(super) unsafe fn free<Raw>(object: *mut Raw) {
    // SAFETY: the caller's promise. The library acknowledges an event at once, so the wait is short.
    unsafe {
        while tag(object).unacknowledged.load(Acquire) != 0 {
            std::thread::yield_now();
        }
        drop(Box::from_raw(object.cast::<Tag>().sub(1).cast::<Object<Raw>>()));
    }
}
