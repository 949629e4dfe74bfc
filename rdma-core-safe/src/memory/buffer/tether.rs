//! Giving a buffer away, and learning when its new owner has dropped it.

use std::sync::{Arc, Weak};

use super::Buffer;

impl Buffer {
    /// Makes its memory go to the tether once it, and all its parts and views, have been dropped. What follows its
    /// selection reads as zeros from now on.
    pub(crate) fn tether(&mut self) -> Tether {
        self.0.clean = self.selection().end;
        Tether(self.make_part())
    }
}

/// Keeps a buffer's memory from its pool, and reaches none of its bytes.
#[derive(Debug)]
pub struct Tether(Arc<Buffer>);

impl Tether {
    /// Whether nothing else has the memory any more.
    pub fn is_free(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// The buffer, unless something else still has the memory.
    pub fn reclaim(self) -> Option<Buffer> {
        Arc::into_inner(self.0)
    }

    /// What follows the memory after this has been dropped.
    pub fn watch(&self) -> Watch {
        Watch(Arc::downgrade(&self.0))
    }
}

/// Tells whether a buffer's memory has yet to go back to its pool.
#[derive(Debug)]
pub struct Watch(Weak<Buffer>);

impl Watch {
    /// Whether anything still has it.
    pub fn is_live(&self) -> bool {
        self.0.strong_count() != 0
    }
}
