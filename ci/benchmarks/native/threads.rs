//! Running one workload on two threads at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// This thread and a second one, which sleeps between runs and ends when this is dropped.
pub struct Pair<W> {
    own: Runner<W>,
    counts: Sender<u64>,
    spans: Receiver<(Instant, Instant)>,
}

impl<W: FnMut(u64) + 'static> Pair<W> {
    pub fn new(prepare: fn() -> W) -> Self {
        let own = Runner { operations: prepare(), arrivals: Arc::default() };
        let ((counts, orders), (reports, spans)) = (channel(), channel());
        let (arrivals, (ready, prepared)) = (own.arrivals.clone(), channel());
        thread::spawn(move || {
            let mut other = Runner { operations: prepare(), arrivals };
            ready.send(()).unwrap();
            orders.iter().for_each(|count| reports.send(other.run(count)).unwrap());
        });
        prepared.recv().expect("the second thread failed");
        Self { own, counts, spans }
    }

    /// Does `count` operations on each thread, and returns the time from the first start to the last end.
    ///
    /// That is time on the wall, so threads that take turns or wait for each other show no gain.
    pub fn run(&mut self, count: u64) -> Duration {
        self.counts.send(count).unwrap();
        let (own, other) = (self.own.run(count), self.spans.recv().expect("the second thread failed"));
        own.1.max(other.1) - own.0.min(other.0)
    }
}

struct Runner<W> {
    operations: W,
    /// How often either thread has come to the start. It is odd while one waits for the other.
    arrivals: Arc<AtomicU64>,
}

impl<W: FnMut(u64)> Runner<W> {
    fn run(&mut self, count: u64) -> (Instant, Instant) {
        // Waking a thread takes about as long as a sample, so both spin until both are awake.
        let both = (self.arrivals.fetch_add(1, Relaxed) + 1).next_multiple_of(2);
        while self.arrivals.load(Relaxed) < both {
            hint::spin_loop();
        }
        let start = Instant::now();
        (self.operations)(count);
        (start, Instant::now())
    }
}
