//! Telling a forked child from the process that made an object.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use nix::errno::Errno;

use crate::error::destroyed;

/// How many forks lie between this process and the one that first used the library.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made, for a destructor that must do nothing after a `fork`.
///
/// A child shares its parent's descriptors and mapped queues, so whatever it did with an inherited
/// handle would happen to the parent's object. Dropping one therefore has no effect, and any other
/// use is a mistake. Layers above this library use this type to keep the same rule.
///
/// ```
/// let maker = rdma_core_safe::Process::current();
/// assert!(maker.is_current());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        static REGISTERED: Once = Once::new();
        // SAFETY: the handler only changes an atomic, which a child of any process may do.
        REGISTERED.call_once(|| _ = unsafe { nix::libc::pthread_atfork(None, None, Some(in_child)) });
        Self(FORKS.load(Relaxed))
    }

    /// Whether this is the calling process, and not an ancestor. It makes no system call.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    /// Runs the call that destroys one of this process's objects, and tells whether that is gone.
    pub(crate) fn destroys(self, object: &str, call: impl FnOnce() -> Result<(), Errno>) -> bool {
        self.is_current() && destroyed(object, call())
    }
}
