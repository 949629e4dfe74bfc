//! Making room under the process's limit on locked memory, by freeing what its pools hold idle.

use std::ptr;
use std::sync::Weak;

use nix::errno::Errno;
use parking_lot::Mutex;

use super::Leftover;
use crate::process::Process;

/// Every open pool, with the process that made it.
static POOLS: Mutex<Vec<(Process, Weak<dyn Reclaim>)>> = Mutex::new(Vec::new());

/// A pool, which holds locked memory that nobody may be using.
pub(super) trait Reclaim: Send + Sync {
    /// Gives up every slab that is wholly idle. Dropping the result unlocks their memory.
    fn reclaim(&self) -> Leftover;
}

pub(super) fn add_pool(pool: Weak<dyn Reclaim>) {
    POOLS.lock().push((Process::current(), pool));
}

/// Once this returns, the pool is not asked for memory again.
pub(super) fn remove_pool(pool: &dyn Reclaim) {
    POOLS.lock().retain(|(_, listed)| !ptr::addr_eq(listed.as_ptr(), pool));
}

/// Runs a call that pins memory. If the process's limit refuses it, this gives back what every pool holds idle,
/// and tries again. The caller must hold no pool's lock.
pub(crate) fn with_locked_memory<T>(mut pin: impl FnMut() -> Result<T, Errno>) -> Result<T, Errno> {
    /// Keeps a second caller from finding nothing idle while the first is still unpinning it.
    static RECLAIMING: Mutex<()> = Mutex::new(());
    match pin() {
        Err(Errno::ENOMEM) => {
            let _alone = RECLAIMING.lock();
            // A pool leaves the list before it closes, so none of these can close while the list is locked.
            let pools = POOLS.lock();
            let ours = pools.iter().filter(|(maker, _)| maker.is_current());
            let idle = Vec::from_iter(ours.filter_map(|(_, pool)| Some(pool.upgrade()?.reclaim())));
            drop(pools);
            drop(idle);
            pin()
        }
        pinned => pinned,
    }
}
