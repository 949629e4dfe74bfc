//! Two ends and the clock: choosing the settings and each step, and judging a run that has ended.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rdma_core_safe::{Access, Error, ErrorKind};

use crate::end::{Action, BROKEN, Completion, End};
use crate::engine::{Engine, Opening, Settings};
use crate::host::FakeHost;
use crate::program::{Fate, Program, Task};
use crate::protocol::Hello;

pub struct World {
    rng: Rng,
    ends: [End; 2],
    start: Instant,
    /// After how many more steps the link is cut.
    cut_after: Option<u32>,
    /// Whether something has happened that excuses a failure.
    is_faulty: bool,
    has_counted: bool,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut rng, start) = (Rng::with_seed(seed), Instant::now());
        let is_iwarp = rng.u8(..5) == 0;
        // A few runs are large enough to fill a stream's window and backlog, and to have their READs divided.
        let (longest, frames) = match rng.u16(..1000) {
            0..3 => (1_500_000, 30_000..=60_000),
            3..20 => (150_000, 2000..=4096),
            _ => (2000, 64..=200),
        };
        let hellos = [(); 2].map(|()| Hello {
            small_len: rng.u32(frames.clone()),
            max_message_len: longest as u32,
            windows: [rng.u16(1..6), rng.u16(1..4), rng.u16(1..4)],
            max_leases: rng.u16(1..4),
            // The first release runs on no iWARP device.
            byte_window: Some([0, rng.u32(..2 * longest as u32)][rng.usize(..2)])
                .filter(|_| is_iwarp || rng.u8(..8) != 0),
        });
        let streams = [(); 2].map(|()| rng.u8(..3) == 0);
        let ends = [0, 1].map(|side| {
            let (own, peer) = (hellos[side], hellos[1 - side]);
            let is_bulk = own.byte_window.and(peer.byte_window).is_some();
            let settings = Settings {
                own,
                peer,
                prefetch: own.byte_window.map_or(rng.usize(..2 * longest), |window| window as usize),
                access: if is_bulk && rng.u8(..8) == 0 { Access::REMOTE_WRITE } else { Access::REMOTE },
                max_requested_bytes: 200,
                max_requested_access: Access::REMOTE,
                lease_term: [Duration::from_millis(rng.u64(1..3000)), Duration::MAX][rng.usize(..2)],
                // A ping carries credits, and so could hide a deadlock. Most runs have none.
                keep_alive: (rng.u8(..4) == 0).then_some(Duration::from_secs(30)),
                timeout: Duration::MAX,
                send_depth: rng.usize(1..5),
                eager_len: rng.usize(..longest / 2),
                carries_immediates: !is_iwarp,
                completes_on_delivery: !is_iwarp,
                opening: if is_iwarp { [Opening::Ours, Opening::Peers][side] } else { Opening::Either },
            };
            let (mut engine, mut host) = (Engine::new(settings, start), FakeHost::new(rng.fork(), start));
            engine.tick(&mut host);
            engine.flush(&mut host);
            End {
                settings,
                engine,
                host,
                program: Program::new(rng.fork(), settings, (streams[side], streams[1 - side]), longest),
                arrivals: VecDeque::new(),
                completions: VecDeque::new(),
                spent: [0; 3],
                taken_in: 0,
                lease_keys: HashMap::new(),
                has_offered_piece: false,
                is_stopped: false,
                has_heard: false,
                short_until: start,
                slowness: [1, 1, 8, 64][rng.usize(..4)],
            }
        });
        Self {
            cut_after: (rng.u8(..8) == 0).then(|| rng.u32(..1000)),
            rng,
            ends,
            start,
            is_faulty: false,
            has_counted: false,
        }
    }

    /// Returns the kinds of event that it has seen.
    pub fn run(mut self) -> BTreeSet<&'static str> {
        let mut actions = Vec::new();
        for _ in 0..5_000_000 {
            actions.clear();
            for (side, end) in self.ends.iter().enumerate() {
                end.actions(&self.ends[1 - side], |action| actions.push((side, action)));
            }
            let Some(&(side, action)) = self.rng.choice(&actions) else {
                if self.ends.iter().all(|end| end.program.has_ended()) {
                    return self.judge();
                }
                self.rest();
                continue;
            };
            // A slow reader lets the others run first. Only when all else waits does it get every turn.
            if actions.len() == 1
                || !matches!(action, Action::Run(Task::Read))
                || self.rng.u32(..self.ends[side].slowness) == 0
            {
                self.step(side, action);
            }
        }
        panic!("the run does not end");
    }

    /// Nothing can happen now. Lets the programs close if their work is done, and otherwise waits for a timer.
    fn rest(&mut self) {
        // Half the runs let the short timers run out first, so that the credits can be counted.
        let is_patient = self.ends[0].slowness == 1;
        let is_quiet = |end: &End| end.host.timer.is_none_or(|at| at > end.host.now + Duration::from_secs(5));
        let is_done = |end: &End| {
            end.program.has_finished_scripts()
                && end.engine.load()[1..] == [0, 0]
                && (!is_patient || is_quiet(end))
        };
        let has_ended = self.ends.iter().any(|end| end.is_stopped);
        if (has_ended || self.ends.iter().all(is_done)) && !self.ends[0].program.may_close {
            let is_at_rest = self.ends.iter().all(|end| is_quiet(end) && end.engine.check_open().is_ok());
            match is_at_rest && !std::mem::replace(&mut self.has_counted, true) {
                true => self.ends.iter_mut().for_each(End::count_credits),
                false => self.ends.iter_mut().for_each(|end| end.program.may_close = true),
            }
            return;
        }
        let next = self.ends.iter().filter_map(|end| end.host.timer).min().expect("somebody waits for ever");
        assert!(next < self.start + Duration::from_secs(3600), "somebody waits for ever");
        self.ends.iter_mut().for_each(|end| end.host.now = next);
    }

    fn step(&mut self, side: usize, action: Action) {
        let pause = Duration::from_millis(if self.rng.u8(..200) == 0 {
            self.rng.u64(..1500)
        } else {
            self.rng.u64(..2)
        });
        self.ends.iter_mut().for_each(|end| end.host.now += pause);
        self.cut_after = self.cut_after.map(|steps| steps.saturating_sub(1));
        if self.cut_after.take_if(|steps| *steps == 0).is_some() {
            self.ends[0].host.seen.insert("cut");
            (self.is_faulty, self.ends[0].is_stopped, self.ends[1].is_stopped) = (true, true, true);
        }
        let [end, peer] = self.ends.get_disjoint_mut([side, 1 - side]).unwrap();
        let End { engine, host, program, .. } = end;
        match action {
            Action::Run(task) => program.run(task, engine, host),
            Action::Transmit => self.is_faulty |= !end.transmit(peer),
            Action::Receive => end.receive(),
            Action::Complete => match end.completions.pop_front().unwrap() {
                Completion::Frame(result) => engine.on_sent(host, result),
                Completion::Work(work, result) => engine.on_transferred(host, work, result),
            },
            Action::Work => {
                let job = host.jobs.swap_remove(self.rng.usize(..host.jobs.len()));
                end.work(job);
            }
            Action::WorkInOrder => {
                let job = host.ordered_jobs.pop_front().unwrap();
                end.work(job);
            }
            Action::HearOfEnd => {
                (end.is_stopped, end.has_heard) = (true, true);
                engine.fail(host, BROKEN);
            }
            Action::Tick => {
                host.timer = None;
                engine.tick(host);
            }
        }
        end.engine.flush(&mut end.host);
        end.program.take_outcomes(&mut end.host);
        end.check();
    }

    fn judge(self) -> BTreeSet<&'static str> {
        for (end, peer) in [(&self.ends[0], &self.ends[1]), (&self.ends[1], &self.ends[0])] {
            let (ours, theirs) = (&end.program, &peer.program);
            let result = |id: usize| {
                if let Fate::Done(result) = &ours.started[id].0 { result.clone() } else { unreachable!() }
            };
            let is_disturbed = self.is_faulty || theirs.is_hasty;
            assert!(
                is_disturbed || ours.is_hasty || ours.verdict.clone().unwrap().is_ok(),
                "closing failed: {:?}",
                ours.verdict
            );
            for &(id, len) in &theirs.messages {
                assert_eq!(ours.started[id].1, Some(len), "a message is not whole");
                let is_refused =
                    |error: Error| matches!(error.kind(), ErrorKind::Cancelled | ErrorKind::OutOfResources);
                assert!(!result(id).is_err_and(is_refused), "a message that was withdrawn has arrived");
            }
            // A close that succeeds means that all was delivered, unless the peer closed first.
            let has_closed_first = end.engine.failure().unwrap().to_string() == "the connection was closed";
            if has_closed_first
                && !peer.engine.failure().unwrap().to_string().contains("was closed")
                && !is_disturbed
            {
                let sent =
                    (0..ours.started.len()).filter(|&id| ours.started[id].1.is_some() && result(id).is_ok());
                assert!(
                    ours.writes_stream && theirs.read == ours.written
                        || sent.eq(theirs.messages.iter().map(|message| message.0)) && !ours.writes_stream,
                    "something was lost"
                );
                assert_eq!(theirs.end_of_input.as_ref().unwrap().kind(), ErrorKind::Closed);
            }
            let notified = ours.notified.iter().copied().filter(|&id| result(id).is_ok());
            assert!(
                theirs.immediates.is_sorted()
                    && (is_disturbed || ours.is_hasty || notified.eq(theirs.immediates.iter().copied())),
                "an immediate was lost"
            );
            assert!(
                end.host.keys.borrow().is_empty() && end.host.leases.is_empty(),
                "a key outlives its connection"
            );
        }
        self.ends.into_iter().flat_map(|end| end.host.seen).collect()
    }
}
