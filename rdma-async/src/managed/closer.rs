//! What keeps a managed connection open.

use std::ops::Deref;
use std::sync::Arc;

use super::options::Options;
use super::session::{Core, Session};
use crate::wake::detach;

/// Shared by a connection's clones, loans, leases and counters. Dropping the last one closes it in the background.
pub(super) struct Closer {
    pub(super) core: Arc<Core>,
    pub(super) options: Options,
}

impl Deref for Closer {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        &self.core
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let core = self.core.clone();
        if core.try_update(Session::abandon).is_err() {
            // A forked child destroys nothing of its parent's.
            return std::mem::forget(core);
        }
        detach(async move {
            if let Err(error) = core.news(|session| session.closed()).await {
                tracing::debug!("a connection that was dropped has not closed in good order: {error}");
            }
        });
    }
}
