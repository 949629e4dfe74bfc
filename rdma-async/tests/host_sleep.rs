//! Checks the driver's real `Sleep` with loom, in every order in which tasks, the device and the watchers can run.
//!
//! The queue, the channel and the reactor are models. No thread blocks: each watcher looks a few times at any
//! moment, and at the end for as long as it has something to do. A task that still sleeps then is lost.

#[path = "../src/driver/sleep.rs"]
mod sleep;

use std::convert::Infallible;

use loom::sync::{Arc, Mutex};
use loom::thread;
use sleep::{Queue, Sleep};

/// What the kernel and the reactor know. Each access is one step.
#[derive(Default)]
struct Device {
    /// The tasks whose completions are in the queue.
    completions: Vec<usize>,
    is_armed: bool,
    events: u32,
    is_watched: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Task {
    #[default]
    Running,
    Asleep,
    Done,
}

/// What the driver's lock covers.
#[derive(Default)]
struct State {
    sleep: Sleep,
    tasks: [Task; 2],
}

#[derive(Clone, Copy, Default)]
struct Variant {
    /// tokio does not register while the channel is readable, where async-io reports it at once.
    is_tokio: bool,
    /// A thread is in `block_on` for a while.
    has_blocked_thread: bool,
    /// The deliberate fault.
    skips_poll_after_arming: bool,
}

struct Model {
    variant: Variant,
    device: Mutex<Device>,
    state: Mutex<State>,
}

struct Locked<'a> {
    model: &'a Model,
    tasks: &'a mut [Task; 2],
    has_just_armed: bool,
}

impl Queue for Locked<'_> {
    type Error = Infallible;

    fn has_sleepers(&self) -> bool {
        self.tasks.contains(&Task::Asleep)
    }

    fn arm(&mut self) -> Result<(), Infallible> {
        self.model.device.lock().unwrap().is_armed = true;
        self.has_just_armed = true;
        Ok(())
    }

    fn watch(&mut self) -> Result<bool, Infallible> {
        let mut device = self.model.device.lock().unwrap();
        assert!(!device.is_watched, "async-io would wake the earlier waker under its own lock");
        device.is_watched = !self.model.variant.is_tokio || device.events == 0;
        Ok(device.is_watched)
    }

    fn take_event(&mut self) -> Result<bool, Infallible> {
        Ok(std::mem::take(&mut self.model.device.lock().unwrap().events) != 0)
    }

    fn poll(&mut self) {
        if !(std::mem::take(&mut self.has_just_armed) && self.model.variant.skips_poll_after_arming) {
            let completions = std::mem::take(&mut self.model.device.lock().unwrap().completions);
            completions.into_iter().for_each(|task| self.tasks[task] = Task::Done);
        }
    }
}

impl Model {
    /// As the driver's lock, whose release restores the invariant.
    fn with(&self, work: impl FnOnce(&mut Sleep, &mut Locked<'_>)) {
        let State { sleep, tasks } = &mut *self.state.lock().unwrap();
        let locked = &mut Locked { model: self, tasks, has_just_armed: false };
        work(sleep, locked);
        let Ok(()) = sleep.before_unlock(locked);
    }

    /// The first task listens before it sleeps, as futures do. The second leaves that to the unlock.
    fn poll_task(&self, task: usize) {
        self.with(|sleep, locked| {
            locked.poll();
            if task == 0 && locked.tasks[task] != Task::Done {
                let Ok(()) = sleep.listen(locked);
            }
            if locked.tasks[task] != Task::Done {
                locked.tasks[task] = Task::Asleep;
            }
        });
    }

    fn complete(&self, task: usize) {
        let mut device = self.device.lock().unwrap();
        device.completions.push(task);
        device.events += u32::from(std::mem::take(&mut device.is_armed));
        assert!(device.events <= 1, "unread events would pile up in the kernel");
    }

    /// Tells whether the channel was readable.
    fn look(&self, by_reactor: bool) -> bool {
        let mut device = self.device.lock().unwrap();
        let is_readable = device.events != 0 && (!by_reactor || std::mem::take(&mut device.is_watched));
        drop(device);
        if is_readable {
            self.with(|sleep, locked| _ = sleep.on_readable(locked, by_reactor));
        }
        is_readable
    }
}

fn check(variant: Variant) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let model = Arc::new(Model { variant, device: Mutex::default(), state: Mutex::default() });
        let spawn = |work: fn(&Model)| {
            let model = model.clone();
            thread::spawn(move || work(&model))
        };
        let mut threads = vec![
            spawn(|model| (0..2).for_each(|task| model.complete(task))),
            spawn(|model| _ = model.look(true)),
        ];
        if variant.has_blocked_thread {
            threads.push(spawn(|model| {
                model.with(|sleep, _| sleep.add_blocked_thread());
                model.look(false);
                model.with(|sleep, _| sleep.remove_blocked_thread());
            }));
        }
        (0..2).for_each(|task| model.poll_task(task));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        while model.look(true) {}
        let tasks = model.state.lock().unwrap().tasks;
        assert_eq!(tasks, [Task::Done; 2], "a wake-up was lost");
    });
}

#[test]
fn no_task_sleeps_through_its_completion() {
    for (is_tokio, has_blocked_thread) in [(false, false), (true, false), (false, true), (true, true)] {
        check(Variant { is_tokio, has_blocked_thread, ..Variant::default() });
    }
}

#[test]
#[should_panic(expected = "a wake-up was lost")]
fn the_check_fails_without_the_poll_that_follows_arming() {
    check(Variant { skips_poll_after_arming: true, ..Variant::default() });
}
