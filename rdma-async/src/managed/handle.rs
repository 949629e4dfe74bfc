//! What keeps a managed connection open.

use std::ops::Deref;
use std::sync::Arc;

use super::options::Options;
use super::session::{Core, Session};
use crate::driver::Io;
use crate::wake::detach;

/// Shared by a connection's clones, loans, leases and counters. Dropping the last one closes it in the background.
#[derive(Clone)]
pub(super) struct Handle(Arc<Closer>);

struct Closer {
    core: Arc<Core>,
    options: Options,
}

impl Handle {
    pub(super) fn new(core: Arc<Core>, options: Options) -> Self {
        Self(Arc::new(Closer { core, options }))
    }

    pub(super) fn options(&self) -> &Options {
        &self.0.options
    }

    /// As [`Core::update`], for a destructor. In a forked child it does nothing.
    pub(super) fn update_on_drop(&self, change: impl FnOnce(&mut Session, &mut Io<'_>)) {
        if self.raw.queue.driver().is_ours() {
            self.update(change);
        }
    }
}

impl Deref for Handle {
    type Target = Core;

    #[inline]
    fn deref(&self) -> &Core {
        &self.0.core
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        let core = self.core.clone();
        if !core.raw.queue.driver().is_ours() {
            return std::mem::forget(core);
        }
        core.update(Session::abandon);
        detach(async move {
            if let Err(error) = core.news(|session| session.closed()).await {
                tracing::debug!("a connection that was dropped has not closed in good order: {error}");
            }
        });
    }
}
