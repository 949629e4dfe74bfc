//! Running an engine: its lock, and the wakers that stand in for a task.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rdma_core_safe::Access;

use super::engine::{Engine, Opening};
use super::jobs::Serial;
use super::memory::{EAGER_LEN, Real};
use super::options::Options;
use super::protocol::{HEADER_LEN, Hello};
use super::shell::{Io, Shell};
use crate::Connection;
use crate::driver::Spin;
use crate::upkeep::Upkeep;
use crate::wake::{Wakeups, callback};

/// How long a woken reader has to come for its message; see `sleepers.rs`.
const READER_PATIENCE: Duration = Duration::from_millis(2);

pub(crate) struct Session {
    state: Mutex<(Engine<Real>, Io)>,
    pub(super) this: Weak<Self>,
    pub(super) raw: Connection,
    /// Its two addresses, for traces.
    pub(super) name: String,
    pub(super) options: Options,
    pub(super) peer: Hello,
    /// The longest message to send in a frame.
    pub(super) small_len: usize,
    /// The size of a receive.
    pub(super) frame_len: usize,
    pub(super) upkeep: Arc<Upkeep>,
    /// The upkeep's count of steps at the last shortage.
    pub(super) steps_seen: AtomicU64,
    pub(super) revocations: Serial,
    pub(super) lendings: super::loan::Lendings,
    pub(super) on_completion: Waker,
    pub(super) on_timer: Waker,
    on_unclaimed: Waker,
}

impl Session {
    /// `opening` is this end's part on a transport where the client must speak first.
    pub(super) fn start(
        raw: Connection,
        options: &Options,
        (own, peer): (Hello, Hello),
        opening: Opening,
    ) -> Arc<Self> {
        let settings = options.settings((own, peer), raw.resources().context().quirks(), opening);
        let [local, remote] =
            [raw.local_addr(), raw.peer_addr()].map(|end| end.map_or("?".into(), |end| end.to_string()));
        let session = Arc::new_cyclic(|this| Self {
            state: Mutex::new((Engine::new(settings, Instant::now()), Io::default())),
            this: this.clone(),
            name: format!("{local} to {remote}"),
            options: options.clone(),
            peer,
            small_len: settings.small_len(),
            frame_len: HEADER_LEN + own.small_len as usize,
            upkeep: raw.resources().upkeep().clone(),
            steps_seen: AtomicU64::new(0),
            revocations: Serial::default(),
            lendings: Default::default(),
            raw,
            on_completion: callback(this.clone(), |session| {
                session.update(|engine, shell| shell.step(engine))
            }),
            on_timer: callback(this.clone(), Self::on_timer),
            on_unclaimed: callback(this.clone(), Self::on_unclaimed),
        });
        tracing::debug!(
            connection = session.name,
            queue_pair = session.raw.number().get(),
            bulk = settings.is_bulk(),
            "managed connection open"
        );
        session.update(|engine, shell| {
            engine.tick(shell);
            shell.step(engine);
        });
        session
    }

    /// The size of the buffer to use for `len` bytes. With few sizes, a pool is soon warm for all of them.
    #[inline]
    pub(super) fn capacity_for(&self, len: usize) -> usize {
        if len <= self.frame_len {
            let bits = len.max(64).next_power_of_two().ilog2().next_multiple_of(2);
            if 2 << bits > self.frame_len { self.frame_len } else { 1 << bits }
        } else if len <= EAGER_LEN {
            len.next_power_of_two()
        } else {
            len
        }
    }

    /// Whether a stream's long write can go as a message that the peer READs.
    #[inline]
    pub(super) fn can_fetch_long_writes(&self) -> bool {
        self.peer.max_message_len as usize > EAGER_LEN
            && self.options.raw.access.contains(Access::REMOTE_READ)
    }

    /// Changes the engine, and then does all that follows from that. Wake-ups and jobs come after the unlock.
    #[inline]
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut Engine<Real>, &mut Shell<'_>) -> R) -> R {
        let mut wakeups = Wakeups::default();
        let mut state = self.state.lock();
        let (engine, io) = &mut *state;
        let shell = &mut Shell { session: self, io, wakeups: &mut wakeups };
        let result = change(engine, shell);
        engine.flush(shell);
        shell.ring();
        if shell.io.sleepers.has_news() {
            self.tell(engine, shell);
        }
        result
    }

    fn tell(&self, engine: &Engine<Real>, Shell { io, wakeups, .. }: &mut Shell<'_>) {
        if io.sleepers.tell(wakeups, || engine.end_of_messages().is_some()) && io.sleepers.look.is_none() {
            io.sleepers.look = Some(
                self.raw.resources().clock().alarm(Instant::now() + READER_PATIENCE, &self.on_unclaimed),
            );
        }
    }

    /// As `update`, for a destructor. In a forked child it does nothing.
    pub(super) fn update_on_drop(&self, change: impl FnOnce(&mut Engine<Real>, &mut Shell<'_>)) {
        if self.is_ours() {
            self.update(change);
        }
    }

    fn is_ours(&self) -> bool {
        self.raw.queue.driver().is_ours()
    }

    /// The body of a future's `poll`. If `check` finds nothing, it keeps the waker that it is given, and leaves
    /// any old one in its place. It is given none while the future spins.
    ///
    /// Cloning and dropping a waker run the program's code, so neither happens under the lock. A future that
    /// `may_be_ready` is first checked with none, to spare the clone.
    #[inline]
    pub(super) fn poll<R>(
        &self,
        (spin, may_be_ready): (&mut Spin, bool),
        context: &mut Context<'_>,
        mut check: impl FnMut(&mut Engine<Real>, &mut Shell<'_>, &mut Option<Waker>) -> Option<R>,
    ) -> Poll<R> {
        let driver = self.raw.queue.driver();
        let spins = driver.is_spinning(spin);
        let mut waker = (!spins && !may_be_ready).then(|| context.waker().clone());
        loop {
            let has_waker = waker.is_some();
            if let Some(found) = self.update(|engine, shell| check(engine, shell, &mut waker)) {
                *spin = Spin::default();
                return Poll::Ready(found);
            }
            if spins {
                driver.spin(spin, context.waker());
            }
            if spins || has_waker {
                return Poll::Pending;
            }
            waker = Some(context.waker().clone());
        }
    }

    /// Runs on async-io's thread.
    fn on_timer(self: &Arc<Self>) {
        // The peer must not be judged silent because another reactor is stalled.
        self.raw.queue.driver().with(|locked| locked.drain());
        self.update(|engine, shell| {
            shell.io.alarm = None;
            engine.tick(shell);
        });
    }

    fn on_unclaimed(self: &Arc<Self>) {
        self.update(|engine, shell| {
            shell.io.sleepers.look = None;
            if engine.has_message() {
                shell.io.sleepers.look_again(shell.wakeups);
            }
        });
    }

    /// Closes in the background, for a session whose last handle is going.
    pub(super) fn linger(self: &Arc<Self>) {
        if !self.is_ours() {
            return std::mem::forget(self.clone());
        }
        self.update(|engine, shell| {
            shell.io.lingering = engine.failure().is_none().then(|| self.clone());
            engine.close(shell);
        });
    }
}
