//! Further registrations that a region keeps for others, and that end with it or with whoever asked for them.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

struct Shared<T> {
    /// A place is emptied when its registration goes, and is then used again. Nothing is dropped under this lock, since
    /// deregistering is slow.
    places: Mutex<Vec<Option<T>>>,
    /// Held throughout a removal, so that `clear` can wait until that registration has let go of the memory.
    removal: Mutex<()>,
}

pub(super) struct Aliases<T>(OnceLock<Arc<Shared<T>>>);

/// Dropping it removes one registration, unless that has gone with its region.
#[derive(Debug)]
pub struct Alias<T>(Weak<Shared<T>>, usize);

impl<T> Default for Aliases<T> {
    fn default() -> Self {
        Self(OnceLock::new())
    }
}

impl<T: Clone> Aliases<T> {
    pub(super) fn add(&self, alias: T) -> Alias<T> {
        let shared =
            self.0.get_or_init(|| Arc::new(Shared { places: Mutex::default(), removal: Mutex::default() }));
        let mut places = shared.places.lock();
        let place = places.iter().position(Option::is_none).unwrap_or(places.len());
        if place == places.len() {
            places.push(None);
        }
        places[place] = Some(alias);
        Alias(Arc::downgrade(shared), place)
    }

    pub(super) fn find(&self, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        self.0.get()?.places.lock().iter().flatten().find(|alias| is_wanted(alias)).cloned()
    }

    pub(super) fn clear(&mut self) {
        if let Some(shared) = self.0.take() {
            let _removal = shared.removal.lock();
            let all = std::mem::take(&mut *shared.places.lock());
            drop(all);
        }
    }
}

impl<T> Alias<T> {
    /// Whether its registration is still there.
    pub fn is_live(&self) -> bool {
        self.0.strong_count() != 0
    }
}

impl<T> Drop for Alias<T> {
    fn drop(&mut self) {
        let Some(shared) = self.0.upgrade() else { return };
        let _removal = shared.removal.lock();
        let removed = shared.places.lock().get_mut(self.1).and_then(Option::take);
        drop(removed);
    }
}
