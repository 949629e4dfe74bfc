//! What a run does, as plain data.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use rdma_async::managed::Options;
use rdma_async::{Resources, RetryCount};
use test_support::connections::{PATIENCE, ack_timeout};

use crate::{KIB, MIB};

/// The bytes of each end that its peer WRITEs and READs. A word for atomics follows them.
pub const ARENA_LEN: usize = 640 * KIB;

#[derive(Debug)]
pub struct Plan {
    pub seed: u64,
    pub ends: [End; 2],
    /// How often the link's delay, rate or holding changes.
    pub link_changes: usize,
}

#[derive(Debug)]
pub struct End {
    pub settings: Settings,
    /// It ends with [`Step::last`].
    pub program: Vec<Step>,
    /// The leases that it grants, one after another, beside its program.
    pub leases: Vec<Lease>,
    /// The longest pause, in microseconds, before it takes a message or an immediate.
    pub slowness: u64,
    pub leaving: Leaving,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub window: usize,
    pub small_len: usize,
    pub prefetch: usize,
    pub send_depth: usize,
    pub shared_receives: Option<usize>,
    pub pool_limit: Option<usize>,
    pub lock_limit: Option<usize>,
}

/// What an end does once it has finished its program, and read its peer's last message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leaving {
    Close,
    Drop,
    AwaitPeer,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub action: Action,
    /// The place in the peer's arena. A message has only its length.
    pub range: Range<usize>,
    pub memory: Memory,
    /// The immediate is the step's index.
    pub has_immediate: bool,
    pub handling: Handling,
    /// Microseconds before it starts.
    pub delay: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Send,
    /// Writes to the stream. A program has either these or `Send`s.
    Stream,
    Write,
    Read,
    /// The range in entries of this length, from the last to the first, so that none can be merged.
    WriteBatch(usize),
    ReadBatch(usize),
    Add,
    Drain,
    /// Cuts the link, and repairs it a moment later.
    Blink,
    /// Cuts the link for good.
    Cut,
    /// Closes the connection while both programs are still at work.
    Close,
}

/// Where the local bytes are. What is foreign belongs to another domain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Borrowed,
    Buffer,
    Shared,
    Chain,
    ForeignBuffer,
    Span,
    ForeignSpan,
}

/// What becomes of a future after its first poll. The times are in microseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Handling {
    Await,
    Unsignalled,
    Forget,
    DropAfter(u64),
    CancelAfter(u64),
}

#[derive(Clone, Copy, Debug)]
pub struct Lease {
    pub kind: LeaseKind,
    pub len: usize,
    /// How many times the borrower fills it.
    pub writes: u8,
    /// Microseconds until the owner recalls it, if it does.
    pub recall_after: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
pub enum LeaseKind {
    Buffer,
    Region,
    Requested,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A number of up to `bits` bits, of which each length is as likely.
fn spread(rng: &mut Rng, bits: u32) -> usize {
    let bits = rng.u32(..=bits);
    rng.usize(..1 << bits)
}

fn moment(rng: &mut Rng) -> u64 {
    if rng.bool() { 0 } else { spread(rng, 12) as u64 }
}

impl Plan {
    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let settings = [(); 2].map(|()| Settings::random(rng));
        let small_len = settings[0].small_len.min(settings[1].small_len);
        let mut ends = settings.map(|settings| End::random(rng, settings, small_len));
        if ends.iter().all(|end| end.leaving == Leaving::AwaitPeer) {
            ends[rng.usize(..2)].leaving = Leaving::Drop;
        }
        if rng.u8(..4) == 0 {
            let program = &mut ends[rng.usize(..2)].program;
            let fault = Step::new(pick(rng, &[Action::Blink, Action::Cut, Action::Close]), 0);
            program.insert(rng.usize(..program.len() - 1), Step { delay: moment(rng), ..fault });
        }
        if rng.u8(..16) == 0 {
            // Work goes on at about the time when a quiet connection gives its long receives back.
            for program in ends.each_mut().map(|end| &mut end.program) {
                let middle = program.len() / 2;
                program[middle].delay = rng.u64(1_240_000..1_270_000);
            }
        }
        Self { seed, ends, link_changes: pick(rng, &[0, 1, 8, 30]) }
    }

    pub fn has(&self, action: Action) -> bool {
        self.ends.iter().flat_map(|end| &end.program).any(|step| step.action == action)
    }

    /// Whether both programs can run to their ends.
    pub fn is_whole(&self) -> bool {
        !self.has(Action::Cut) && !self.has(Action::Close)
    }

    pub fn options(&self, end: usize) -> Options {
        let settings = self.ends[end].settings;
        // Only a shared queue may ever have no receive ready.
        let shares = self.ends.iter().any(|end| end.settings.shared_receives.is_some());
        let (ack_milliseconds, keep_alive) = match (self.has(Action::Cut), self.has(Action::Blink)) {
            (true, _) => (8, Some(Duration::from_millis(40))),
            (_, true) => (250, None),
            _ => (4000, None),
        };
        let resources = Resources::builder().pool_limit(settings.pool_limit.unwrap_or(usize::MAX));
        let raw = rdma_async::Options::new()
            .resources_from(resources)
            .send_depth(settings.send_depth)
            .send_segments(2)
            .timeout(2 * PATIENCE)
            .ack_timeout(ack_timeout(ack_milliseconds))
            .rnr_retries(RetryCount::new(if shares { 7 } else { 0 }).unwrap());
        let options = Options::new()
            .raw(|_| raw)
            .keep_alive(keep_alive)
            .window(settings.window)
            .small_message_len(settings.small_len)
            .prefetch(settings.prefetch);
        match settings.shared_receives {
            Some(depth) => options.shared_receive_queue(depth),
            None => options,
        }
    }
}

impl Settings {
    fn random(rng: &mut Rng) -> Self {
        Self {
            window: pick(rng, &[1, 2, 3, 16, 1024, 1024, 4096]),
            small_len: pick(rng, &[64, 1000, 4096, 4096, 4096, 4096, 9000, 9000]),
            prefetch: pick(rng, &[0, 5000, 100 * KIB, 4 * MIB, 4 * MIB, usize::MAX]),
            send_depth: pick(rng, &[1, 2, 5, 64, 64, 256]),
            shared_receives: pick(rng, &[None, None, None, None, Some(2), Some(16)]),
            pool_limit: pick(rng, &[None, None, None, Some(MIB)]),
            lock_limit: pick(rng, &[None, None, Some(2 * MIB), Some(8 * MIB)]),
        }
    }
}

impl End {
    /// A future that is forgotten may keep its memory for ever.
    pub fn forgets(&self) -> bool {
        self.program.iter().any(|step| step.handling == Handling::Forget)
    }

    /// `small_len` is the smaller of the two ends'.
    fn random(rng: &mut Rng, settings: Settings, small_len: usize) -> Self {
        // A step takes a few hundred small frames at most, or else a slow link would make the run last for seconds.
        let most_bits = small_len.ilog2() + 8;
        let message = pick(rng, &[Action::Send, Action::Send, Action::Send, Action::Stream]);
        // Some programs are bursts of small steps, which use up credits and windows.
        let (steps, bits) = pick(rng, &[(8, 20), (40, 20), (40, 20), (200, 13)]);
        let haste = pick(rng, &[2, 10, 255]);
        let mut program = Vec::new();
        for _ in 0..rng.usize(..steps) {
            let delay = if rng.u8(..haste) == 0 { moment(rng) } else { 0 };
            program.push(Step { delay, ..Step::random(rng, message, most_bits.min(bits), small_len) });
        }
        if rng.bool() {
            program.retain(|step| step.handling != Handling::Forget);
        }
        program.extend(Step::last(message));
        let leases = Vec::from_iter((0..pick(rng, &[0, 0, 1, 4])).map(|_| Lease {
            kind: pick(rng, &[LeaseKind::Buffer, LeaseKind::Region, LeaseKind::Requested]),
            len: 1 + spread(rng, most_bits.min(18)),
            writes: rng.u8(..12),
            recall_after: rng.bool().then(|| moment(rng)),
        }));
        let leaving = pick(rng, &[Leaving::Close, Leaving::Drop, Leaving::AwaitPeer]);
        Self { settings, program, leases, slowness: pick(rng, &[0, 0, 100, 1500]), leaving }
    }
}

impl Step {
    /// It borrows `len` bytes, and is awaited.
    pub fn new(action: Action, len: usize) -> Self {
        let (memory, handling) = (Memory::Borrowed, Handling::Await);
        Self { action, range: 0..len, memory, has_immediate: false, handling, delay: 0 }
    }

    /// The last immediate and the last message, at which the peer's readers stop.
    pub fn last(message: Action) -> [Self; 2] {
        [Self { has_immediate: true, ..Self::new(Action::Write, 0) }, Self::new(message, 1)]
    }

    fn random(rng: &mut Rng, message: Action, bits: u32, small_len: usize) -> Self {
        use {Action::*, Handling::*, Memory::*};

        let len = match rng.u8(..8) {
            // These lie on both sides of a change in how a message travels.
            0 => {
                pick(rng, &[1, small_len, small_len + 64, 16 * KIB, 256 * KIB]).min(1 << bits)
                    + rng.usize(..3)
                    - 1
            }
            1 => rng.usize(..1 << bits).min(ARENA_LEN),
            _ => spread(rng, bits).min(ARENA_LEN),
        };
        let entry_len = 1 + len / rng.usize(1..100);
        let other =
            pick(rng, &[WriteBatch(entry_len), WriteBatch(entry_len), ReadBatch(entry_len), Add, Drain]);
        let action = pick(rng, &[message, message, message, message, Write, Write, Read, other]);
        let memories: &[_] = match action {
            Send => &[Borrowed, Borrowed, Buffer, Shared, Chain, ForeignBuffer, Span, ForeignSpan],
            Write => &[Borrowed, Buffer, Shared, Chain, ForeignBuffer, Span],
            Read => &[Buffer, ForeignBuffer, Span],
            WriteBatch(_) | ReadBatch(_) => &[Span],
            _ => &[Borrowed],
        };
        let time = moment(rng);
        let handling = match pick(
            rng,
            &[Await, Await, Await, Unsignalled, Forget, DropAfter(time), CancelAfter(time)],
        ) {
            _ if matches!(action, Stream | Drain) => Await,
            Unsignalled if !matches!(action, Send | Write) => Await,
            handling => handling,
        };
        let len = if matches!(action, Send | Write) { len } else { len.max(1) };
        // Most ranges start near the front, so that they overlap.
        let start = if action == message { 0 } else { spread(rng, 19).min(ARENA_LEN - len) };
        let has_immediate = match action {
            // An empty message has nothing else to say which it is.
            Send if len == 0 => true,
            Send | Write | WriteBatch(_) | ReadBatch(_) => rng.u8(..3) == 0,
            _ => false,
        };
        Self {
            action,
            range: start..start + len,
            memory: pick(rng, memories),
            has_immediate,
            handling,
            delay: 0,
        }
    }

    pub fn is_message(&self) -> bool {
        matches!(self.action, Action::Send | Action::Stream)
    }

    pub fn is_write(&self) -> bool {
        matches!(self.action, Action::Write | Action::WriteBatch(_))
    }

    pub fn has_notice(&self) -> bool {
        self.has_immediate && !self.is_message()
    }
}
