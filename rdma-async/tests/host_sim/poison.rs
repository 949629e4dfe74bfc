//! Random transfers, cancellations, revocations, fences, stalls and deaths, on a link that moves only when it is told.
//!
//! Each page is poisoned as soon as a call has said that it is quiet. The poison must stay, and never reach the other end.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use rdma_async::verbs::transport::Rc;
use rdma_async::*;
use test_support::connections::{bounded, poll_once, rc_pair_by_hand};
use test_support::verbs::seeded;

use crate::Two;

const PAGE: usize = 16;
/// A transfer has up to this many pages, with a gap after each. No other transfer uses them.
const PAGES: usize = 8;
const SLOT: usize = 2 * PAGES * PAGE;
const SLOTS: usize = 8;
/// The end that starts the transfers, and the one whose memory it reaches.
const NEAR: usize = 0;
const FAR: usize = 1;
const POISON: [u8; 2] = [0xaa, 0xbb];

/// How often each thing that the trial is about has happened.
type Tally = BTreeMap<&'static str, usize>;

struct Stage {
    two: Two,
    /// Two connections between the same two domains.
    connections: [[Connection; 2]; 2],
    arenas: [Region; 2],
    gives_up: bool,
}

impl Stage {
    fn new(rng: &mut Rng) -> Self {
        let two = Two::from_seed(rng.u64(..));
        let resources = two.hosts.each_ref().map(|host| host.sync_scope(Resources::open).unwrap());
        let gives_up = rng.u8(..10) == 0;
        let timeout = if gives_up { crate::millisecond() } else { AckTimeout::NEVER };
        let [near, far] = resources.each_ref().map(|resources| {
            let options = Options::new().resources(resources).receive_len(0).receive_depth(1).send_depth(4);
            options.ack_timeout(timeout).retries(RetryCount::new(0).unwrap())
        });
        let connections = [(); 2].map(|()| rc_pair_by_hand(&near, &far).into());
        let arena =
            |on: Resources| Region::from_vec(on.domain(), vec![0; SLOTS * SLOT], Access::REMOTE).unwrap();
        two.link().hold();
        Self { two, connections, arenas: resources.map(arena), gives_up }
    }
}

enum Handle<'a> {
    Single(Transfer<'a, Rc, ()>),
    Batch(Batch<'a>),
    /// It yields how many pages have moved.
    Cancelling(LocalBoxFuture<'a, Result<usize>>),
    Gone,
}

/// One transfer. Its slot in the arenas is its index.
struct Job<'a> {
    connection: usize,
    /// The end that its bytes come from.
    source: usize,
    pages: usize,
    handle: Handle<'a>,
    /// Its far pages, if those are not in the arena.
    exposed: Option<Exposed>,
    is_poisoned: [bool; 2],
}

struct Trial<'a> {
    stage: &'a Stage,
    jobs: Vec<Job<'a>>,
    /// With its connection, and how many jobs had been started before it.
    drains: Vec<(usize, usize, LocalBoxFuture<'a, Result<()>>)>,
    tally: &'a mut Tally,
}

impl<'a> Trial<'a> {
    fn note(&mut self, event: &'static str) {
        *self.tally.entry(event).or_default() += 1;
    }

    fn place(&self, slot: usize, end: usize) -> (&Region, usize) {
        match &self.jobs[slot].exposed {
            Some(exposed) if end == FAR => (exposed, 0),
            _ => (&self.stage.arenas[end], slot * SLOT),
        }
    }

    fn bytes(&self, slot: usize, end: usize) -> [u8; SLOT] {
        let ((region, offset), mut bytes) = (self.place(slot, end), [0; SLOT]);
        region.read_at(&mut bytes, offset).unwrap();
        bytes
    }

    fn fill(&self, slot: usize, end: usize, byte: u8) {
        let (region, offset) = self.place(slot, end);
        region.write_at(&[byte; SLOT], offset).unwrap();
    }

    fn check(&self, slot: usize, end: usize) {
        let bytes = self.bytes(slot, end);
        assert!(!bytes.contains(&POISON[1 - end]), "end {end} has got the poison of job {slot}");
        let is_intact = !self.jobs[slot].is_poisoned[end] || bytes == [POISON[end]; SLOT];
        assert!(is_intact, "job {slot} has landed at end {end} after that was called quiet");
    }

    fn poison(&mut self, slot: usize, end: usize) {
        self.check(slot, end);
        self.fill(slot, end, POISON[end]);
        self.jobs[slot].is_poisoned[end] = true;
    }

    /// Poisons the jobs that were started on a connection before job `before`.
    fn poison_all(&mut self, connection: usize, before: usize, ends: &[usize]) {
        for slot in 0..before {
            if self.jobs[slot].connection == connection {
                // An outcome that comes later has nothing left to be compared with.
                ends.iter().for_each(|&end| self.poison(slot, end));
            }
        }
    }

    fn start(&mut self, rng: &mut Rng) {
        let (slot, connection, source, is_batch) =
            (self.jobs.len(), rng.usize(..2), rng.usize(..2), rng.bool());
        let [near, far] = &self.stage.connections[connection];
        let expose = || far.resources().expose(far.pool().zeroed(SLOT).ok()?, Access::REMOTE).ok();
        let (pages, exposed) =
            (if is_batch { rng.usize(1..=PAGES) } else { 1 }, rng.bool().then(expose).flatten());
        self.jobs.push(Job {
            connection,
            source,
            pages,
            handle: Handle::Gone,
            exposed,
            is_poisoned: [false; 2],
        });
        self.fill(slot, source, 1 + slot as u8);

        let (region, offset) = self.place(slot, FAR);
        let remote = region.remote().slice(offset as u64..(offset + SLOT) as u64).unwrap();
        let local = |len| self.stage.arenas[NEAR].span(slot * SLOT..slot * SLOT + len).unwrap();
        let (layout, list) = (PageLayout::new(PAGE), Vec::from_iter(0..pages as u32));
        let layout = layout.local_stride(2 * PAGE).remote_stride(2 * PAGE as u64);
        self.jobs[slot].handle = match (is_batch, source) {
            (true, NEAR) => Handle::Batch(near.write_pages(layout, local(SLOT), &list, remote, &list)),
            (true, _) => Handle::Batch(near.read_pages(layout, local(SLOT), &list, remote, &list)),
            (false, NEAR) => Handle::Single(near.write(local(PAGE), remote)),
            (false, _) => Handle::Single(near.read_into(local(PAGE), remote)),
        };
        self.poll(slot);
    }

    fn poll(&mut self, slot: usize) {
        let Job { connection, source, pages, ref mut handle, is_poisoned, .. } = self.jobs[slot];
        let polled = match handle {
            Handle::Single(transfer) => poll_once(transfer).map_ok(|()| pages),
            Handle::Batch(batch) => poll_once(batch).map_ok(|()| pages),
            Handle::Cancelling(cancellation) => poll_once(cancellation),
            Handle::Gone => return,
        };
        let std::task::Poll::Ready(result) = polled else { return };
        *handle = Handle::Gone;
        let (moved, is_exact) = match &result {
            Ok(moved) => (*moved, true),
            Err(error) => (error.posted().unwrap_or(0), false),
        };
        if !is_poisoned[1 - source] {
            let bytes = self.bytes(slot, 1 - source);
            let mut landed = bytes.chunks(2 * PAGE).map(|page| page[..PAGE] == [1 + slot as u8; PAGE]);
            assert!(landed.by_ref().take(moved).all(|page| page), "job {slot} has not moved {moved} pages");
            assert!(!is_exact || !landed.any(|page| page), "job {slot} has moved more than {moved} pages");
        }
        self.poison(slot, NEAR);
        match result {
            Ok(moved) => {
                self.poison(slot, FAR);
                self.note(
                    [["withdrawn", "moved in part"][moved.min(1)], "moved"][usize::from(moved == pages)],
                );
            }
            Err(error) => {
                assert!(error.ended_connection(), "{error}");
                assert!(self.stage.connections[connection][NEAR].close_reason().is_some());
                self.note(match error.kind() {
                    ErrorKind::PermissionDenied => "refused",
                    ErrorKind::Unreachable => "given up",
                    ErrorKind::DeviceRemoved => "killed",
                    ErrorKind::Closed => "fenced",
                    _ => panic!("{error}"),
                });
            }
        }
    }

    fn cancel(&mut self, slot: usize) {
        let handle = &mut self.jobs[slot].handle;
        *handle = match std::mem::replace(handle, Handle::Gone) {
            Handle::Single(transfer) => {
                let count = |cancelled| usize::from(matches!(cancelled, Cancelled::Finished(())));
                Handle::Cancelling(transfer.cancel().map(move |result| result.map(count)).boxed_local())
            }
            Handle::Batch(batch) => {
                Handle::Cancelling(batch.cancel().map(|moved| Ok(moved?.count)).boxed_local())
            }
            other => other,
        };
    }

    /// Gives the same memory to the next user at once. The device then hands out the same key.
    fn revoke(&mut self, slot: usize) {
        self.check(slot, FAR);
        let Some(exposed) = self.jobs[slot].exposed.take() else { return };
        let (domain, mut buffer) = (exposed.domain().clone(), exposed.revoke().unwrap());
        buffer.fill(POISON[FAR]);
        match Exposed::new(&domain, buffer, Access::REMOTE) {
            Ok(next) => self.jobs[slot].exposed = Some(next),
            Err(_) => self.fill(slot, FAR, POISON[FAR]),
        }
        self.jobs[slot].is_poisoned[FAR] = true;
    }

    fn poll_all(&mut self) {
        (0..self.jobs.len()).for_each(|slot| self.poll(slot));
        for (connection, before, mut drain) in std::mem::take(&mut self.drains) {
            match (&mut drain).now_or_never() {
                Some(Ok(())) => {
                    self.poison_all(connection, before, &[NEAR, FAR]);
                    self.note("drained");
                }
                Some(Err(_)) => self.poison_all(connection, before, &[NEAR]),
                None => self.drains.push((connection, before, drain)),
            }
        }
    }

    fn step(&mut self, rng: &mut Rng) {
        let Stage { two, connections, gives_up, .. } = self.stage;
        let (started, connection, end) = (self.jobs.len(), rng.usize(..2), rng.usize(..2));
        let slot = rng.usize(..started);
        match rng.u8(..100) {
            0..25 if started < SLOTS => self.start(rng),
            0..50 => drop(two.forth().pass(rng.usize(1..6))),
            50..72 => drop(two.back().pass(rng.usize(1..6))),
            72..80 => self.cancel(slot),
            80..84 => self.jobs[slot].handle = Handle::Gone,
            84..90 => self.revoke(slot),
            90..94 => {
                self.drains.push((connection, started, connections[connection][NEAR].drain().boxed_local()))
            }
            94..98 => {
                async_io::block_on(connections[connection][end].fence()).unwrap();
                self.poison_all(connection, started, &[end]);
            }
            98 => two.hosts[end].kill(),
            _ => {}
        }
        if *gives_up && rng.u8(..8) == 0 {
            std::thread::sleep(Duration::from_millis(2));
        }
        self.poll_all();
    }

    fn check_all(&self) {
        for slot in 0..self.jobs.len() {
            self.check(slot, NEAR);
            self.check(slot, FAR);
        }
    }
}

fn run_one(rng: &mut Rng, tally: &mut Tally) {
    let stage = Stage::new(rng);
    let mut trial = Trial { stage: &stage, jobs: Vec::new(), drains: Vec::new(), tally };
    trial.start(rng);
    for _ in 0..rng.usize(..40) {
        trial.step(rng);
    }
    // The late packets arrive, and what they let go follows them.
    for _ in 0..3 {
        stage.two.link().release();
        trial.poll_all();
    }
    trial.check_all();
}

#[test]
fn pages_that_were_called_quiet_keep_their_poison_and_no_peer_reads_it() {
    let mut tally = Tally::new();
    seeded(3000, |rng| bounded(|| run_one(rng, &mut tally)));
    for event in ["moved", "moved in part", "withdrawn", "drained", "refused", "given up", "killed", "fenced"]
    {
        assert!(tally.get(event) >= Some(&20), "too few were {event}: {tally:?}");
    }
    println!("{tally:?}");
}
