//! What keeps a managed connection open.

use std::ops::Deref;
use std::sync::Arc;

use super::options::Options;
use super::session::Core;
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
        let abandoned = core.try_update(|session, io| {
            let had_ended = session.failure().is_some();
            session.abandon(io);
            had_ended
        });
        let Ok(had_ended) = abandoned else {
            // A forked child destroys nothing of its parent's.
            return std::mem::forget(core);
        };
        detach(async move {
            if let Err(error) = core.news(|session| session.drained()).await
                && !had_ended
            {
                tracing::warn!("the last sends of a dropped connection may not have arrived: {error}");
            }
        });
    }
}
