//! Delivering what has been promised before the process exits.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use rdma_core_safe::internal::Process;
use slab::Slab;

/// A connection on which a call can say Ok before the peer has the data.
pub(crate) trait Debtor: Send + Sync {
    /// Ends once the peer has all such data, or never will.
    fn settle(self: Arc<Self>) -> BoxFuture<'static, ()>;
}

static DEBTORS: Mutex<Slab<Weak<dyn Debtor>>> = Mutex::new(Slab::new());

/// How many such waits in a row the exit makes for one poll of its debtors. That takes locks, which the exiting thread holds for
/// good if a signal handler has interrupted it. One long wait would also run out while the process is stopped.
const WAITS: u32 = 50;
const WAIT: Duration = Duration::from_millis(100);

/// The process that has the hook. A forked child inherits that, but none of the debts.
static HOOKED: OnceLock<Process> = OnceLock::new();

/// Makes the exit wait for a debtor, until this is dropped.
pub(crate) struct Registration(Option<usize>);

impl Registration {
    pub(crate) fn new(debtor: Weak<dyn Debtor>) -> Self {
        let process = HOOKED.get_or_init(|| {
            Process::at_exit(on_exit);
            Process::current()
        });
        Self(process.is_current().then(|| DEBTORS.lock().insert(debtor)))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(key) = self.0.filter(|_| is_hooked()) {
            DEBTORS.lock().remove(key);
        }
    }
}

fn is_hooked() -> bool {
    HOOKED.get().is_some_and(|process| process.is_current())
}

extern "C" fn on_exit() {
    if !is_hooked() || DEBTORS.try_lock().is_some_and(|debtors| debtors.is_empty()) {
        return;
    }
    let (has_polled, polls) = mpsc::channel();
    // The exiting thread has lost its thread-local values by now. If no thread can be had, the process just exits.
    let _ = thread::Builder::new().spawn(move || settle(&has_polled));
    let next_poll =
        || (0..WAITS).map(|_| polls.recv_timeout(WAIT)).find(|poll| *poll != Err(RecvTimeoutError::Timeout));
    while next_poll() == Some(Ok(())) {}
}

/// The exiting thread may be the very one that should run a reactor, so this polls and counts on no wake-up.
fn settle(has_polled: &mpsc::Sender<()>) {
    let debtors = Vec::from_iter(DEBTORS.lock().iter().map(|(_, debtor)| debtor.clone()));
    let mut debts = Vec::from_iter(debtors.iter().filter_map(Weak::upgrade).map(Debtor::settle));
    loop {
        debts.retain_mut(|debt| debt.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        if debts.is_empty() || has_polled.send(()).is_err() {
            return;
        }
        thread::sleep(Duration::from_millis(1));
    }
}
