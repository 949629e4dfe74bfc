//! What one rail has in hand, how fast it is, and sharing work among rails.

use std::collections::VecDeque;
use std::ops::Range;
use std::task::Waker;
use std::time::{Duration, Instant};

use super::control::Control;
use super::options::STALL_TICKS;
use super::plan::{Ends, LONGEST_SLICE};
use super::wire::{FRAME_WINDOW, Frame, LONGEST_FRAME, violation};
use crate::{Error, Result};

/// A shorter slice costs more in completions than it gains in balance.
const SHORTEST_SLICE: usize = 32 << 10;
/// How many whole slices a rail holds. They outlast a round trip and a wake-up, and bound what a cancel waits for.
const WINDOW: usize = 4;
/// The most slices that it holds, with those that wait only for their proof.
const MOST_SLICES: usize = 64;

#[derive(Clone)]
pub(super) enum Stage {
    /// The peer has not been heard on it. It gets no slices, since the peer may not know of it and so could not fence it.
    Greeting,
    Live,
    /// Its task is fencing it.
    Failed(Error),
    /// It stays until the peer has fenced it too, if it has slices.
    Fenced,
}

pub(super) struct Slice {
    pub(super) transfer: u64,
    pub(super) range: Range<usize>,
    /// A WRITE has landed only once so many frames have been answered, the last of which followed it. Its completion says at
    /// most that the peer's NIC has it, and the news of it would reach the peer's memory through another NIC.
    pub(super) proof: u64,
}

pub(super) struct Rail {
    pub(super) id: u64,
    pub(super) ends: Ends,
    pub(super) stage: Stage,
    pub(super) waker: Waker,
    /// Oldest first. The first `posted` have been given to the connection, and the first `completed` have come back.
    pub(super) slices: VecDeque<Slice>,
    pub(super) posted: usize,
    pub(super) completed: usize,
    /// The bytes of those that have not come back.
    load: usize,
    pace: Pace,
    /// Of our frames that want an answer: how many must be sent, even if empty, how many have been, and how many have one.
    frames_needed: u64,
    pub(super) frames_sent: u64,
    frames_answered: u64,
    answers_owed: u8,
    /// Whether its task still waits to post a frame.
    pub(super) is_sending: bool,
    /// The ticks since it last made progress or began to wait.
    silence: u32,
    /// Whether the peer waits to hear that we have fenced it, and whether it has done so itself.
    pub(super) owes_fenced: bool,
    pub(super) is_fenced_by_peer: bool,
}

/// A rail's recent bytes and the time that it was busy with them.
struct Pace {
    bytes: f64,
    seconds: f64,
    /// What has completed since `since`, and is too little to tell a rate from a round trip.
    uncounted: usize,
    since: Instant,
}

impl Rail {
    pub(super) fn new(id: u64, ends: Ends, speaks_first: bool, waker: Waker) -> Self {
        Self {
            id,
            ends,
            stage: Stage::Greeting,
            waker,
            slices: VecDeque::new(),
            posted: 0,
            completed: 0,
            load: 0,
            // It counts as slow until its first slices have outweighed this.
            pace: Pace { bytes: 1.0, seconds: 1e-6, uncounted: 0, since: Instant::now() },
            frames_needed: speaks_first.into(),
            frames_sent: 0,
            frames_answered: 0,
            answers_owed: 0,
            is_sending: false,
            silence: 0,
            owes_fenced: false,
            is_fenced_by_peer: false,
        }
    }

    pub(super) fn is_live(&self) -> bool {
        matches!(self.stage, Stage::Live)
    }

    /// Gives the cause, if it has failed.
    pub(super) fn check(&self) -> Result<()> {
        if let Stage::Failed(cause) = &self.stage { Err(cause.clone()) } else { Ok(()) }
    }

    fn is_waiting(&self) -> bool {
        self.load > 0 || self.frames_answered < self.frames_sent.max(self.frames_needed)
    }

    /// Comes before it is given work, so that the time for which it was idle does not count towards a stall.
    fn begin_to_wait(&mut self) {
        if !self.is_waiting() {
            self.silence = 0;
        }
    }

    fn need_frame(&mut self) {
        self.begin_to_wait();
        self.frames_needed = self.frames_sent + 1;
    }

    /// A frame wakes both ends. So the slices of the `current` transfer, which has more to come, share one among many.
    pub(super) fn ask_for_proof(&mut self, current: Option<u64>) {
        let mut unasked = self.slices.iter().filter(|slice| slice.proof > self.frames_sent).enumerate();
        if unasked.any(|(count, slice)| Some(slice.transfer) != current || count >= MOST_SLICES / 2) {
            self.need_frame();
        }
    }

    /// Returns whether it has stalled. An idle one is probed, so that it is not first found dead by a transfer.
    pub(super) fn tick(&mut self, greeting_ticks: u32) -> bool {
        self.silence = self.silence.saturating_add(1);
        self.ask_for_proof(None);
        match self.stage {
            Stage::Greeting => self.silence > greeting_ticks,
            Stage::Live if self.is_waiting() => self.silence > STALL_TICKS,
            Stage::Live if self.silence >= STALL_TICKS => {
                self.need_frame();
                false
            }
            _ => false,
        }
    }

    pub(super) fn assign(&mut self, transfer: u64, range: Range<usize>) {
        self.begin_to_wait();
        if self.load == 0 {
            self.pace.uncounted = 0;
            self.pace.since = Instant::now();
        }
        self.load += range.len();
        self.slices.push_back(Slice { transfer, range, proof: 0 });
    }

    pub(super) fn on_completed(&mut self) {
        let len = self.slices[self.completed].range.len();
        self.completed += 1;
        self.silence = 0;
        self.load -= len;
        self.pace.uncounted += len;
    }

    /// Takes out each slice that is known to have landed.
    pub(super) fn take_landed(&mut self, mut on_landed: impl FnMut(Slice)) {
        while let Some(slice) =
            self.slices.pop_front_if(|slice| self.completed > 0 && slice.proof <= self.frames_answered)
        {
            self.completed -= 1;
            self.posted -= 1;
            on_landed(slice);
        }
        let pace = &mut self.pace;
        if pace.uncounted >= SHORTEST_SLICE {
            const KEPT: f64 = 7.0 / 8.0;
            let now = Instant::now();
            pace.bytes = pace.bytes * KEPT + pace.uncounted as f64;
            pace.seconds = pace.seconds * KEPT + (now - pace.since).as_secs_f64().max(1e-9);
            pace.uncounted = 0;
            pace.since = now;
        }
    }

    /// In bytes a second.
    fn rate(&self) -> f64 {
        self.pace.bytes / self.pace.seconds
    }

    fn may_ask(&self, control: &Control) -> bool {
        let has_reason = self.frames_sent < self.frames_needed || control.has_bytes_for(self.id);
        has_reason && self.frames_sent - self.frames_answered < FRAME_WINDOW
    }

    /// Whether its task has something to post.
    pub(super) fn has_work(&self, control: &Control) -> bool {
        self.posted < self.slices.len()
            || !self.is_sending && (self.answers_owed > 0 || self.may_ask(control))
    }

    /// Puts its next frame in `out`, and returns whether there is one.
    pub(super) fn next_frame(&mut self, control: &mut Control, out: &mut Vec<u8>) -> bool {
        let wants_answer = self.may_ask(control);
        if !wants_answer && self.answers_owed == 0 {
            return false;
        }
        if wants_answer {
            self.begin_to_wait();
        }
        self.frames_sent += u64::from(wants_answer);
        let answers = std::mem::take(&mut self.answers_owed);
        let mut frame = Frame { wants_answer, answers, received: control.received, offset: 0 };
        out.clear();
        if wants_answer && control.has_bytes_for(self.id) {
            let (offset, bytes) = control.take(LONGEST_FRAME - Frame::LEN);
            frame.offset = offset;
            frame.encode(out);
            out.extend(bytes);
        } else {
            frame.encode(out);
        }
        true
    }

    pub(super) fn on_frame(&mut self, frame: &Frame) -> Result<()> {
        self.frames_answered += u64::from(frame.answers);
        self.answers_owed += u8::from(frame.wants_answer);
        if self.frames_answered > self.frames_sent || u64::from(self.answers_owed) > FRAME_WINDOW {
            return Err(violation("it miscounts the frames of a rail"));
        }
        if frame.answers > 0 || !self.is_live() {
            self.silence = 0;
        }
        self.stage = Stage::Live;
        Ok(())
    }
}

/// Chooses the rail with the least work outstanding, and how much of the `backlog` it should take now.
///
/// Work is measured in time. A slow rail gets shorter slices, and none gets more than lets all finish together, so the
/// end of a transfer does not wait for one of them.
pub(super) fn share(
    rails: &mut [Rail],
    backlog: usize,
    stall_timeout: Duration,
) -> Option<(&mut Rail, usize)> {
    let mut fastest = 0.0;
    let mut rates = 0.0;
    let mut work = backlog;
    for rail in rails.iter().filter(|rail| rail.is_live()) {
        fastest = rail.rate().max(fastest);
        rates += rail.rate();
        work += rail.load;
    }
    let whole_slice = |rail: &Rail| {
        // Short slices lower a rail's rate too. The root lets one that has only seemed slow win its share back.
        let len = LONGEST_SLICE as f64 * (rail.rate() / fastest).sqrt();
        // On a slow link, a whole window must take far less time than would count as a stall.
        let most = rail.rate() * stall_timeout.as_secs_f64() / (4 * WINDOW) as f64;
        (len.min(most).round() as usize).max(SHORTEST_SLICE)
    };
    let has_room =
        |rail: &Rail| rail.load <= (WINDOW - 1) * whole_slice(rail) && rail.slices.len() < MOST_SLICES;
    let order = |rail: &Rail| (rail.load as f64 / rail.rate(), -rail.rate());
    let candidates = rails.iter_mut().filter(|rail| rail.is_live() && has_room(rail));
    let rail = candidates.min_by(|a, b| order(a).partial_cmp(&order(b)).expect("rates are positive"))?;
    let due = work as f64 * rail.rate() / rates - rail.load as f64;
    let len = (due.ceil() as usize).clamp(SHORTEST_SLICE, whole_slice(rail));
    (due > 0.0).then_some((rail, len))
}
