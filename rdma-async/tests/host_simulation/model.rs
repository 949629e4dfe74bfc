//! What one end's program has been told, and what its peer may therefore see.
//!
//! Each byte that a step moves is noise, which depends on the place, combined with the step's tag. So any byte says
//! which step it came from, and one in the wrong place names a step that cannot have put it there.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::sync::LazyLock;

use test_support::connections::pattern;

use crate::plan::{ARENA_LEN, Action, Handling, Memory, Plan, Settings, Step};

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(ARENA_LEN, 0));

/// The tag of an arena that nobody has written to.
pub const UNTOUCHED: u8 = 0;
/// The tag of memory that the library has said it has finished with.
pub const POISON: u8 = 255;

pub fn tag_of(index: usize) -> u8 {
    u8::try_from(index + 1).ok().filter(|&tag| tag != POISON).expect("a program has at most 254 steps")
}

pub fn contents(tag: u8, range: Range<usize>) -> Vec<u8> {
    NOISE[range].iter().map(|noise| noise ^ tag).collect()
}

/// Divides bytes from `start` on into stretches that have one tag each.
fn stretches(bytes: &[u8], start: usize) -> Vec<(Range<usize>, u8)> {
    let (mut found, mut at) = (Vec::new(), 0);
    let noise = &NOISE[start..];
    while at < bytes.len() {
        let (from, tag) = (at, bytes[at] ^ noise[at]);
        at += bytes[at..].iter().zip(&noise[at..]).take_while(|(byte, noise)| *byte ^ *noise == tag).count();
        found.push((start + from..start + at, tag));
    }
    found
}

/// What the program has been told about a step.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// Nothing yet, or its future has gone.
    Unknown,
    Done,
    /// It has reached at most this part of the arena. No message or immediate of it arrives.
    Withdrawn(Range<usize>),
    Failed,
}

/// A stretch of the arena, as it was seen once step `at` had taken effect.
#[derive(Debug)]
struct Sighting {
    at: usize,
    range: Range<usize>,
    tag: u8,
}

pub struct Model<'a> {
    steps: &'a [Step],
    outcomes: Vec<Outcome>,
    /// Whether each step's message or immediate has been received.
    received: Vec<bool>,
    sightings: Vec<Sighting>,
    /// What was done before this step is known to have been delivered.
    delivered: usize,
    own: Settings,
    window: usize,
    small_len: usize,
    prefetch: usize,
    pub events: BTreeSet<&'static str>,
}

impl<'a> Model<'a> {
    pub fn new(plan: &'a Plan, end: usize) -> Self {
        let steps = &plan.ends[end].program;
        let [own, peer] = [end, 1 - end].map(|end| plan.ends[end].settings);
        Self {
            steps,
            outcomes: vec![Outcome::Unknown; steps.len()],
            received: vec![false; steps.len()],
            sightings: Vec::new(),
            delivered: 0,
            own,
            window: own.window.min(peer.window),
            small_len: own.small_len.min(peer.small_len),
            prefetch: own.prefetch.min(peer.prefetch),
            events: BTreeSet::new(),
        }
    }

    /// Whether the step needs memory to be registered, which a limit may refuse. That is a local key for a foreign span.
    pub fn may_fail_alone(&self, index: usize) -> bool {
        matches!(self.steps[index].memory, Memory::ForeignSpan) && self.own.lock_limit.is_some()
    }

    /// Whether all of the step must have taken effect before any later one does.
    fn is_certain(&self, index: usize) -> bool {
        let is_given_up =
            matches!(self.steps[index].handling, Handling::DropAfter(_) | Handling::CancelAfter(_));
        match self.outcomes[index] {
            Outcome::Done => true,
            Outcome::Unknown => self.received[index] || !(is_given_up || self.may_fail_alone(index)),
            Outcome::Withdrawn(_) | Outcome::Failed => false,
        }
    }

    fn is_withdrawn(&self, index: usize) -> bool {
        matches!(self.outcomes[index], Outcome::Withdrawn(_))
    }

    pub fn settle(&mut self, index: usize, outcome: Outcome) {
        self.outcomes[index] = outcome;
        self.check_queues();
        self.check_windows();
    }

    /// The peer has taken the message or immediate of a step.
    pub fn receive(&mut self, index: usize, belongs: fn(&Step) -> bool) {
        assert!(self.steps.get(index).is_some_and(belongs), "step {index} sent no such thing");
        let later =
            (index..self.steps.len()).find(|&later| self.received[later] && belongs(&self.steps[later]));
        assert_eq!(later, None, "step {index} arrived after that one");
        self.received[index] = true;
        self.check_queues();
    }

    /// A drain or a close has succeeded.
    pub fn deliver(&mut self, before: usize) {
        self.delivered = self.delivered.max(before);
    }

    /// The places that the last few WRITEs before step `index` went to, or that one itself.
    pub fn last_written(&self, index: usize) -> Vec<Range<usize>> {
        let since_last_proof = (0..=index).rev().take_while(|&step| step == index || !self.received[step]);
        let writes = since_last_proof.map(|step| &self.steps[step]).filter(|step| step.is_write());
        writes.take(3).map(|step| step.range.clone()).collect()
    }

    /// The arena held `bytes` at `start`, at some time after step `at` had taken effect.
    pub fn see(&mut self, at: usize, start: usize, bytes: &[u8]) {
        for (range, tag) in stretches(bytes, start) {
            let sighting = Sighting { at, range, tag };
            self.check_sighting(&sighting);
            self.sightings.push(sighting);
        }
    }

    /// A READ has fetched `bytes`.
    pub fn read(&mut self, index: usize, bytes: &[u8]) {
        let (range, first) = (&self.steps[index].range, self.sightings.len());
        assert_eq!(bytes.len(), range.len(), "the length of READ {index}");
        self.see(index, range.start, bytes);
        for sighting in &self.sightings[first..] {
            assert!(sighting.tag < tag_of(index), "a READ saw a later WRITE: {sighting:?}");
            if sighting.tag != UNTOUCHED {
                self.events.insert("a READ saw a WRITE");
            }
        }
    }

    /// An atomic has added 1 to `earlier`.
    pub fn added(&self, index: usize, earlier: u64) {
        let adds = (0..index).filter(|&step| self.steps[step].action == Action::Add);
        let least = adds.clone().filter(|&step| self.is_certain(step)).count() as u64;
        let most = adds.filter(|&step| !self.is_withdrawn(step)).count() as u64;
        assert!(
            (least..=most).contains(&earlier),
            "atomic {index} found {earlier}, and not {least} to {most}"
        );
    }

    fn check_sighting(&self, sighting: &Sighting) {
        let Sighting { at, ref range, tag } = *sighting;
        if let Some(writer) = usize::from(tag).checked_sub(1) {
            assert!(
                self.steps.get(writer).is_some_and(Step::is_write),
                "no WRITE has that tag: {sighting:?}"
            );
            let reach = match &self.outcomes[writer] {
                Outcome::Withdrawn(reach) => reach,
                _ => &self.steps[writer].range,
            };
            let is_within = reach.start <= range.start && range.end <= reach.end;
            assert!(is_within, "WRITE {writer} may reach only {reach:?}: {sighting:?}");
        }
        for later in usize::from(tag)..=at {
            let step = &self.steps[later];
            let overlaps = step.range.start.max(range.start) < step.range.end.min(range.end);
            let is_missing = step.is_write() && overlaps && self.is_certain(later);
            assert!(!is_missing, "WRITE {later} should have landed on top: {sighting:?}");
        }
    }

    /// Neither queue has skipped what is certain, or had what was withdrawn.
    fn check_queues(&self) {
        for belongs in [Step::is_message, Step::has_notice] {
            let mut passed_by = None;
            for index in (0..self.steps.len()).rev().filter(|&index| belongs(&self.steps[index])) {
                if self.received[index] {
                    assert!(!self.is_withdrawn(index), "step {index} was withdrawn, and has arrived");
                    passed_by = Some(index);
                } else if self.is_certain(index) {
                    assert_eq!(passed_by, None, "that step arrived without step {index}");
                }
            }
        }
    }

    /// A send finishes only once the peer has room, so those that are done and unread fit its windows.
    fn check_windows(&mut self) {
        let is_unread = |&index: &usize| {
            self.steps[index].action == Action::Send
                && self.outcomes[index] == Outcome::Done
                && !self.received[index]
        };
        let mut lens = Vec::from_iter(
            (0..self.steps.len()).filter(is_unread).map(|index| self.steps[index].range.len()),
        );
        assert!(lens.len() <= self.window, "{} messages are unread", lens.len());
        if lens.len() == self.window {
            self.events.insert("a window was full");
        }
        lens.retain(|&len| len > self.small_len);
        // The last one may overfill the window.
        lens.pop();
        assert!(
            lens.iter().sum::<usize>() < self.prefetch.max(1),
            "long messages of {lens:?} and one more are unread"
        );
    }

    /// Checks all again with the final outcomes, once the peer has read all that it can.
    pub fn finish(&mut self, arena: &[u8]) {
        let last_done = (0..self.delivered).rfind(|&index| self.outcomes[index] == Outcome::Done);
        if let Some(last) = last_done {
            self.see(last, 0, arena);
        }
        self.sightings.iter().for_each(|sighting| self.check_sighting(sighting));
        for (index, step) in self.steps[..self.delivered].iter().enumerate() {
            let (outcome, is_received) = (&self.outcomes[index], self.received[index]);
            let is_due = (step.is_message() || step.has_notice()) && *outcome == Outcome::Done;
            assert!(is_received || !is_due, "step {index} was Ok, and never arrived");
            if step.is_message()
                && matches!((step.handling, outcome), (Handling::DropAfter(_), Outcome::Unknown))
            {
                self.events.insert(if is_received {
                    "a dropped message arrived"
                } else {
                    "a dropped message did not arrive"
                });
            }
        }
    }
}

impl fmt::Display for Model<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Step { action, range, memory, has_immediate, handling, .. }) in
            self.steps.iter().enumerate()
        {
            let immediate = if *has_immediate { " with an immediate" } else { "" };
            let received = if self.received[index] { ", received" } else { "" };
            let outcome = &self.outcomes[index];
            writeln!(
                f,
                "{index:5}: {action:?} {range:?} {memory:?}{immediate}, {handling:?}: {outcome:?}{received}"
            )?;
        }
        Ok(())
    }
}
