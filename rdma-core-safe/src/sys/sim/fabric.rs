//! A network's lock, and the thread that runs its tasks while nobody polls.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::world::World;

/// One network. Every object on it holds this, and its thread ends when the last has gone.
pub(crate) struct Fabric(Arc<Shared>);

struct Shared {
    state: Mutex<Guarded>,
    alarm: Condvar,
}

/// What the network's lock guards.
struct Guarded {
    world: World,
    thread: ThreadState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ThreadState {
    /// It will look at the agenda before it sleeps.
    Awake,
    Asleep {
        until: Option<Instant>,
    },
    Dismissed,
}

impl Fabric {
    pub(crate) fn new(seed: u64) -> io::Result<Arc<Self>> {
        let state = Guarded { world: World::new(seed), thread: ThreadState::Awake };
        let fabric = Arc::new(Self(Arc::new(Shared { state: Mutex::new(state), alarm: Condvar::new() })));
        let shared = fabric.0.clone();
        std::thread::Builder::new().name("rdma-sim".into()).spawn(move || shared.run())?;
        Ok(fabric)
    }

    pub(crate) fn lock(&self) -> WorldGuard<'_> {
        WorldGuard { state: self.0.state.lock(), alarm: &self.0.alarm }
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.0.state.lock().thread = ThreadState::Dismissed;
        self.0.alarm.notify_one();
    }
}

impl Shared {
    fn run(&self) {
        let mut state = self.state.lock();
        while state.thread != ThreadState::Dismissed {
            state.thread = ThreadState::Awake;
            if state.world.run_briefly() {
                // The program's threads get their turn during a long transfer.
                MutexGuard::bump(&mut state);
                continue;
            }
            let until = state.world.devices.agenda.earliest();
            state.thread = ThreadState::Asleep { until };
            match until {
                Some(time) => drop(self.alarm.wait_until(&mut state, time)),
                None => self.alarm.wait(&mut state),
            }
        }
    }
}

/// The locked world. Unlocking wakes the thread if a task has become due sooner than it would wake.
pub(crate) struct WorldGuard<'a> {
    state: MutexGuard<'a, Guarded>,
    alarm: &'a Condvar,
}

impl Deref for WorldGuard<'_> {
    type Target = World;

    fn deref(&self) -> &World {
        &self.state.world
    }
}

impl DerefMut for WorldGuard<'_> {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.state.world
    }
}

impl Drop for WorldGuard<'_> {
    fn drop(&mut self) {
        if let ThreadState::Asleep { until } = self.state.thread
            && let Some(earliest) = self.devices.agenda.earliest()
            && until.is_none_or(|until| earliest < until)
        {
            self.state.thread = ThreadState::Awake;
            self.alarm.notify_one();
        }
    }
}
