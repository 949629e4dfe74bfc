//! Telling a forked child from the process that made an object.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use nix::errno::Errno;

use crate::error::{Error, ErrorKind, Result, destroyed};

/// How many forks lie between this process and the one that first used the library.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process in which something was made, for a destructor that must do nothing after a `fork`.
///
/// A child shares its parent's descriptors and mapped queues, so whatever it did with an inherited
/// handle would happen to the parent's object. Dropping one therefore has no effect, and any other
/// use is [`InvalidState`](ErrorKind::InvalidState). Layers above this library use this type to keep the same rule.
///
/// ```
/// let maker = rdma_core_safe::internal::Process::current();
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
        // Most processes are no fork's child, and then `self` need not even be loaded.
        let forks = FORKS.load(Relaxed);
        forks == 0 || self.0 == forks
    }

    /// Fails unless this is the calling process. Call it before taking a lock, which may have been held at the fork.
    #[inline]
    pub fn check(self) -> Result<()> {
        #[cold]
        #[inline(never)]
        fn inherited() -> Error {
            let message = "cannot use what a forked child has inherited, since that is its parent's; open the device again";
            Error::from_static(ErrorKind::InvalidState, message)
        }
        if self.is_current() { Ok(()) } else { Err(inherited()) }
    }

    /// Has `exit` call `hook`, as returning from `main` does. A forked child inherits the hook.
    pub fn at_exit(hook: extern "C" fn()) {
        // SAFETY: the hook is a safe function. The call fails only if no memory is left for it.
        unsafe { nix::libc::atexit(hook) };
    }

    /// Runs the call that destroys one of this process's objects, and tells whether that is gone.
    pub(crate) fn destroys(self, object: &str, call: impl FnOnce() -> Result<(), Errno>) -> bool {
        self.is_current() && destroyed(object, call())
    }
}
