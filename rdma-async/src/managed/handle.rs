//! What keeps a managed connection open.

use std::ops::Deref;
use std::sync::Arc;

use super::session::Session;

/// Shared by a connection's clones, loans and leases. Dropping the last one closes the session.
#[derive(Clone)]
pub(super) struct Handle(Arc<Closer>);

struct Closer(Arc<Session>);

impl Handle {
    pub(super) fn new(session: Arc<Session>) -> Self {
        Self(Arc::new(Closer(session)))
    }
}

impl Deref for Handle {
    type Target = Session;

    #[inline]
    fn deref(&self) -> &Session {
        &self.0.0
    }
}

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.linger();
    }
}
