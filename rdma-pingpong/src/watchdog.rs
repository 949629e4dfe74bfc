//! A thread that times out a stalled run and draws its progress, so that the run need do neither.

use std::fmt::{self, Display};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use async_io::Timer;
use futures::future::{self, AbortHandle, Abortable, Either};
use indicatif::{ProgressBar, ProgressStyle};
use rdma_async::Resources;
use rdma_core_safe::{Error, ErrorKind};

use crate::failure::{During, Failure, Result};

const TICK: Duration = Duration::from_millis(100);

/// The steps of a run.
#[derive(Clone, Copy)]
pub(crate) struct Schedule {
    /// What one step is called, such as "round trip".
    pub(crate) unit: &'static str,
    /// There is none if the run lasts for a time.
    pub(crate) count: Option<u64>,
    /// The longest time in which no step may finish.
    pub(crate) timeout: Duration,
}

/// How far a run has come. As text, it names the step that is under way.
pub(crate) struct Progress {
    finished: AtomicU64,
    schedule: Schedule,
    abort: AbortHandle,
}

impl Progress {
    #[inline]
    pub(crate) fn set_finished(&self, count: impl Into<u64>) {
        self.finished.store(count.into(), Relaxed);
    }

    /// Whether time is up. A run that spins must then return `Pending`.
    #[inline]
    pub(crate) fn has_stalled(&self) -> bool {
        self.abort.is_aborted()
    }

    /// It counts ticks instead of reading the clock, so time spent suspended is not held against the peer.
    fn watch(&self, ended: Receiver<()>) {
        let Schedule { unit, count, timeout } = self.schedule;
        let bar = progress_bar(unit, count);
        let tick = TICK.min(timeout);
        let mut seen = 0;
        let mut idle = Duration::ZERO;
        while ended.recv_timeout(tick) == Err(RecvTimeoutError::Timeout) {
            let finished = self.finished.load(Relaxed);
            idle = if finished == seen { idle + tick } else { Duration::ZERO };
            seen = finished;
            bar.set_position(finished);
            if idle >= timeout {
                self.abort.abort();
            }
        }
        bar.finish_and_clear();
    }
}

impl Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Schedule { unit, count, .. } = self.schedule;
        let step = self.finished.load(Relaxed) + 1;
        match count {
            Some(count) => write!(f, "{unit} {} of {count}", step.min(count)),
            None => write!(f, "{unit} {step}"),
        }
    }
}

/// It shows only if standard error is a terminal.
pub(crate) fn progress_bar(unit: &str, count: Option<u64>) -> ProgressBar {
    let template = match count {
        Some(_) => format!("{{wide_bar}} {{pos}}/{{len}} {unit}s, {{eta}} left {{msg}}"),
        None => format!("{{pos}} {unit}s in {{elapsed}}"),
    };
    let style = ProgressStyle::with_template(&template).expect("the template is valid");
    ProgressBar::new(count.unwrap_or(0)).with_style(style)
}

/// Runs `work` until it ends or one step exceeds the timeout, for which `suspects` are likely causes.
///
/// It sleeps on the completion queue of `resources`. Work that polls needs none.
pub(crate) fn supervise<T>(
    schedule: Schedule,
    suspects: &str,
    resources: Option<&Resources>,
    work: impl AsyncFnOnce(&Progress) -> Result<T, String>,
) -> Result<T> {
    let (abort, registration) = AbortHandle::new_pair();
    let progress = &Progress { finished: AtomicU64::new(0), schedule, abort };
    thread::scope(|scope| {
        let (_running, ended) = mpsc::channel();
        thread::Builder::new()
            .spawn_scoped(scope, move || progress.watch(ended))
            .during("starting the watchdog")?;
        let work = Abortable::new(work(progress), registration);
        let outcome = match resources {
            Some(resources) => resources.block_on(work),
            None => async_io::block_on(work),
        };
        match outcome {
            Ok(outcome) => outcome.during(progress),
            Err(_) => {
                Err(Failure::new(progress, format!("timed out after {:?}; {suspects}", schedule.timeout)))
            }
        }
    })
}

/// Bounds one step that is off the hot path.
pub(crate) async fn within<T>(
    timeout: Duration,
    awaited: &str,
    step: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    match future::select(pin!(step), Timer::after(timeout)).await {
        Either::Left((outcome, _)) => outcome,
        Either::Right(_) => Err(Error::new(
            ErrorKind::TimedOut,
            format_args!("timed out after {timeout:?} waiting for {awaited}"),
        )),
    }
}
