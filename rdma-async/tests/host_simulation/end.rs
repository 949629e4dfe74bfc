//! One end with its device and its blocking pool, and the checks that follow each of its steps.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use rdma_core_safe::{Error, ErrorKind, Result};

use crate::engine::{Engine, Job, Opening, Outlook, Settings, Shortage};
use crate::host::{Fake, FakeHost, Request, Work};
use crate::program::{Program, TASKS, Task};
use crate::protocol::{Class, Credits, Frame, HEADER_LEN, MAX_UNFETCHED};

pub const BROKEN: Error = Error::from_static(ErrorKind::Disconnected, "the link has gone");
const SHORT: Error = Error::from_static(ErrorKind::OutOfResources, "memory is short");

pub enum Arrival {
    Frame(Vec<u8>, Option<u32>),
    Notice(u32),
}

pub enum Completion {
    Frame(Result<()>),
    Work(Work, Result<()>),
}

pub struct End {
    pub settings: Settings,
    pub engine: Engine<Fake>,
    pub host: FakeHost,
    pub program: Program,
    /// Each takes one of its receives.
    pub arrivals: VecDeque<Arrival>,
    pub completions: VecDeque<Completion>,
    /// The credits of each class that the wire shows it to have spent and not got back.
    pub spent: [u16; 3],
    /// The bytes of messages and streams that have reached it.
    pub taken_in: usize,
    /// The key of each lease that it has announced.
    pub lease_keys: HashMap<u32, u32>,
    pub has_offered_piece: bool,
    /// Whether its queue pair is in ERR, and whether its engine has been told.
    pub is_stopped: bool,
    pub has_heard: bool,
    /// While memory is short, until when.
    pub short_until: Instant,
    /// How seldom its reader gets a turn.
    pub slowness: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Run(Task),
    Transmit,
    Receive,
    Complete,
    Work,
    WorkInOrder,
    HearOfEnd,
    Tick,
}

impl End {
    pub fn actions(&self, peer: &Self, mut add: impl FnMut(Action)) {
        let host = &self.host;
        // As in the driver, the end of a connection is heard after all that had arrived or completed before it.
        let is_drained = self.arrivals.is_empty() && self.completions.is_empty();
        let others = [
            (Action::Transmit, !host.requests.is_empty() && (self.is_stopped || !peer.is_stopped)),
            (Action::Receive, !self.arrivals.is_empty()),
            (
                Action::Complete,
                self.completions.front().is_some_and(|next| {
                    self.arrivals.is_empty()
                        || matches!(next, Completion::Frame(Ok(())) | Completion::Work(_, Ok(())))
                }),
            ),
            (Action::Work, !host.jobs.is_empty()),
            (Action::WorkInOrder, !host.ordered_jobs.is_empty()),
            (Action::HearOfEnd, (self.is_stopped || peer.is_stopped) && !self.has_heard && is_drained),
            (Action::Tick, host.timer.is_some_and(|at| at <= host.now)),
        ];
        let tasks = TASKS.map(|task| (Action::Run(task), self.program.can_run(task, host)));
        others
            .into_iter()
            .chain(tasks)
            .filter(|(_, is_possible)| *is_possible)
            .for_each(|(action, _)| add(action));
    }

    /// Carries out the oldest request. Returns `false` if it has met the key of a lease that had expired.
    pub fn transmit(&mut self, peer: &mut Self) -> bool {
        let (mut result, mut is_in_time) = (if self.is_stopped { Err(BROKEN) } else { Ok(()) }, true);
        match self.host.requests.pop_front().unwrap() {
            Request::Frame { bytes, immediate, is_signalled } => {
                self.completions.extend(is_signalled.then(|| Completion::Frame(result.clone())));
                if result.is_ok() {
                    assert!(immediate.is_none() || self.settings.carries_immediates);
                    assert!(
                        bytes.len() <= HEADER_LEN + peer.settings.own.small_len as usize,
                        "a frame overflows its receive"
                    );
                    self.observe(&bytes, peer);
                    peer.arrivals.push_back(Arrival::Frame(bytes, immediate));
                }
            }
            Request::Work { mut work, range, immediate } => {
                match &mut work {
                    _ if result.is_err() => {}
                    Work::Fetch { .. }
                        if self.host.now < self.short_until && !self.settings.carries_immediates =>
                    {
                        self.host.seen.insert("fetch refused");
                        result = Err(SHORT);
                    }
                    Work::Fetch { buffer, offset, region } => {
                        let (key, skipped) = (region.key(), region.address() as usize);
                        let keys = peer.host.keys.borrow();
                        let (source, piece) =
                            keys.get(&key.0).expect("a piece's key has gone before it was fetched");
                        buffer[*offset..][range.clone()]
                            .copy_from_slice(&source.bytes[piece.clone()][skipped..][range.clone()]);
                        self.taken_in += range.len();
                    }
                    Work::Write(Some(key)) if !peer.host.leases.contains_key(&key.0) => {
                        assert!(
                            peer.settings.lease_term != Duration::MAX,
                            "a lease was released before its WRITE"
                        );
                        (result, is_in_time, self.is_stopped) = (Err(BROKEN), false, true);
                    }
                    Work::Write(_) => {
                        self.spent[Class::Notice as usize] += u16::from(immediate.is_some());
                        peer.arrivals.extend(immediate.map(Arrival::Notice));
                    }
                }
                self.completions.push_back(Completion::Work(work, result));
            }
        }
        assert!(
            peer.arrivals.len() <= Credits::receives(peer.settings.own.windows),
            "a frame found no receive"
        );
        is_in_time
    }

    /// Keeps the wire's own account of a frame that is leaving.
    fn observe(&mut self, bytes: &[u8], peer: &mut Self) {
        let is_bulk = self.settings.is_bulk();
        let (frame, returned) =
            Frame::decode(bytes, is_bulk).expect("the peer knows every frame that it is sent");
        assert!(
            self.settings.opening != Opening::Peers || self.taken_in != 0 || !peer.host.seen.is_empty(),
            "a server spoke first"
        );
        for (spent, returned) in peer.spent.iter_mut().zip(returned) {
            *spent = spent.checked_sub(returned).expect("a credit came back that was never spent");
        }
        self.spent[Class::Message as usize] += u16::from(frame.class() == Some(Class::Message));
        self.spent[Class::Notice as usize] += u16::from(matches!(frame, Frame::Notice(_)));
        self.spent[Class::Control as usize] +=
            u16::from(frame.class().is_some_and(|class| is_bulk || class == Class::Control));
        assert!(
            self.spent.iter().zip(self.windows()).all(|(&spent, window)| spent <= window),
            "a frame had no credit"
        );
        let name = match frame {
            Frame::Message => "Message",
            Frame::Large(_) => "Large",
            Frame::Start(_) => "Start",
            Frame::Part if self.has_offered_piece => "part after piece",
            Frame::Part => "Part",
            Frame::Piece(_) => "Piece",
            Frame::Abort => "Abort",
            Frame::Bytes => "Bytes",
            Frame::Progress { .. } => "Progress",
            Frame::Immediate(_) => "Immediate",
            Frame::Notice(_) => "Notice",
            Frame::Revoked { .. } => "Revoked",
            Frame::Refuse { .. } => "Refuse",
            Frame::Renewed { .. } => "Renewed",
            _ => "other",
        };
        self.host.seen.insert(name);
        match frame {
            Frame::Message | Frame::Part | Frame::Bytes => peer.taken_in += bytes.len() - HEADER_LEN,
            Frame::Lend { grant, .. } => drop(self.lease_keys.insert(grant.lease, grant.region.key().0)),
            Frame::Revoked { lease } => assert!(
                !self.host.leases.contains_key(&self.lease_keys[&lease]),
                "a key outlives its Revoked"
            ),
            _ => {}
        }
    }

    fn windows(&self) -> [u16; 3] {
        let [messages, notices, controls] = self.settings.own.windows_with(&self.settings.peer);
        [messages, notices, controls + if self.settings.is_bulk() { messages } else { 0 }]
    }

    pub fn receive(&mut self) {
        match self.arrivals.pop_front().unwrap() {
            Arrival::Notice(value) => self.engine.on_notice(&mut self.host, value),
            Arrival::Frame(bytes, immediate) => {
                if let Ok((Frame::Renew { lease, .. }, _)) = Frame::decode(&bytes, true) {
                    let expires = self.host.now.checked_add(self.settings.lease_term);
                    self.host.leases.entry(self.lease_keys[&lease]).and_modify(|old| *old = expires);
                }
                self.engine.on_frame(&mut self.host, &bytes, immediate);
            }
        }
    }

    pub fn work(&mut self, job: Job<Fake>) {
        let host = &mut self.host;
        if host.rng.u8(..16) == 0 {
            self.short_until = host.now + Duration::from_millis([50, 5000][host.rng.usize(..2)]);
        }
        let memory = if host.now < self.short_until {
            Err(Shortage { error: SHORT, outlook: Outlook::Stalled })
        } else {
            Ok(())
        };
        self.is_stopped |= matches!(job, Job::Disconnect(_));
        if let Job::Expose { range, .. } = &job {
            self.has_offered_piece = memory.is_err() && range.start != 0;
        }
        let done = host.work(job, memory, self.settings.lease_term);
        self.engine.on_done(host, done);
    }

    pub fn check(&self) {
        let (Settings { own, prefetch, .. }, host) = (self.settings, &self.host);
        let failure = self.engine.failure().map(|error| (error.kind(), error));
        assert!(
            matches!(failure, None | Some((ErrorKind::Closed | ErrorKind::Disconnected, _))),
            "{failure:?}"
        );

        // A stream's reader may have taken one more item, and not consumed it.
        let longest = own.max_message_len as usize;
        let most = usize::from(own.windows[0]) * own.small_len as usize
            + own.stream_window().max(prefetch).max(longest);
        assert!(
            self.taken_in - self.program.read <= most && host.pinned.get() <= most,
            "the peer makes us hold too much"
        );
        assert!(host.keys.borrow().len() <= MAX_UNFETCHED);

        for (key, expires) in &host.leases {
            let is_ending = |job: &Job<Fake>| matches!(job, Job::EndLease { loan, .. } if loan == key);
            let is_watched = expires.is_none_or(|at| host.timer.is_some_and(|timer| timer <= at));
            assert!(is_watched || host.ordered_jobs.iter().any(is_ending), "a key will outlive its lease");
        }
    }

    /// With everything at rest, checks that it can spend exactly the credits that the wire says it has.
    pub fn count_credits(&mut self) {
        let Self { engine, host, program, spent, settings, .. } = self;
        let windows = settings.own.windows_with(&settings.peer);
        assert!((0..2).all(|class| 2 * spent[class] < windows[class]), "credits are kept back");
        if !program.writes_stream {
            let messages = std::iter::from_fn(|| program.try_send_empty(engine, host).then_some(())).count();
            assert_eq!(messages, usize::from(windows[0] - spent[0]), "a message credit was lost");
        }
        let notices = std::iter::from_fn(|| engine.admit(true)).count();
        assert_eq!(notices, usize::from(windows[1] - spent[1]), "a notice credit was lost");
        engine.flush(host);
    }
}
