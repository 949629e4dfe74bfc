//! An engine's host, made of queues that the world empties when it pleases.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::ops::{Deref, DerefMut, Range};
use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rdma_core_safe::{Error, ErrorKind, RemoteKey, RemoteRegion, Result};

use crate::engine::{Done, Host, Job, LoanEnd, Memory, Returned, Shortage, Topic};

pub struct Fake;

impl Memory for Fake {
    type Buffer = Pinned;
    type Source = Source;
    type Key = Key;
    type Loan = u32;
    type Work = Work;

    fn bytes(source: &Source) -> Option<&[u8]> {
        source.is_readable.then(|| &source.bytes[..])
    }

    fn is_write(work: &Work) -> bool {
        matches!(work, Work::Write(_))
    }

    fn fetch(buffer: Pinned, offset: usize, region: RemoteRegion) -> Work {
        Work::Fetch { buffer, offset, region }
    }

    fn fetched(work: Work) -> Option<Pinned> {
        if let Work::Fetch { buffer, .. } = work { Some(buffer) } else { None }
    }
}

/// Bytes that count as locked memory while they exist.
pub struct Pinned(Vec<u8>, Rc<Cell<usize>>);

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.1.update(|pinned| pinned - self.0.len());
    }
}

#[derive(Clone)]
pub struct Source {
    pub bytes: Rc<Vec<u8>>,
    pub is_readable: bool,
}

/// What each key of an end's pieces reaches.
type Keys = Rc<RefCell<HashMap<u32, (Source, Range<usize>)>>>;

pub struct Key(u32, Keys);

impl Drop for Key {
    fn drop(&mut self) {
        self.1.borrow_mut().remove(&self.0);
    }
}

pub enum Work {
    Fetch {
        buffer: Pinned,
        offset: usize,
        region: RemoteRegion,
    },
    /// It moves no bytes. With a key, it is to the memory of a lease.
    Write(Option<RemoteKey>),
}

/// A request on a send queue.
pub enum Request {
    Frame { bytes: Vec<u8>, immediate: Option<u32>, is_signalled: bool },
    Work { work: Work, range: Range<usize>, immediate: Option<u32> },
}

pub struct FakeHost {
    pub rng: Rng,
    pub now: Instant,
    pub timer: Option<Instant>,
    pub requests: VecDeque<Request>,
    pub jobs: Vec<Job<Fake>>,
    pub ordered_jobs: VecDeque<Job<Fake>>,
    pub outcomes: Vec<(usize, Result<()>)>,
    /// Which topics have had news since a task last went to sleep on them.
    pub news: [u64; 3],
    pub has_frame_buffers: bool,
    pub pinned: Rc<Cell<usize>>,
    pub keys: Keys,
    /// The keys of running leases, with the end of each one's term.
    pub leases: HashMap<u32, Option<Instant>>,
    pub seen: BTreeSet<&'static str>,
    last_key: u32,
}

impl FakeHost {
    pub fn new(rng: Rng, now: Instant) -> Self {
        Self {
            rng,
            now,
            timer: None,
            requests: VecDeque::new(),
            jobs: Vec::new(),
            ordered_jobs: VecDeque::new(),
            outcomes: Vec::new(),
            news: [0; 3],
            has_frame_buffers: false,
            pinned: Rc::default(),
            keys: Keys::default(),
            leases: HashMap::new(),
            seen: BTreeSet::new(),
            last_key: 0,
        }
    }

    pub fn pin(&self, bytes: Vec<u8>) -> Pinned {
        self.pinned.update(|pinned| pinned + bytes.len());
        Pinned(bytes, self.pinned.clone())
    }

    pub fn new_region(&mut self, len: usize) -> RemoteRegion {
        self.last_key += 1;
        RemoteRegion::new(0, len as u64, RemoteKey(self.last_key)).unwrap()
    }

    /// Does a job, for which there is or is not the `memory`.
    pub fn work(&mut self, job: Job<Fake>, memory: Result<(), Shortage>, lease_term: Duration) -> Done<Fake> {
        match job {
            Job::Grow(_) => Done::Grown(memory.map(|()| self.has_frame_buffers = true)),
            Job::Allocate { number, len, contents } => {
                let buffer = memory.map(|()| self.pin(contents.clone().unwrap_or_else(|| vec![0xee; len])));
                Done::Allocated { number, buffer, contents }
            }
            Job::Unpin(buffers) => {
                self.seen.insert("unpinned");
                Done::Unpinned(
                    buffers.into_iter().map(|(number, buffer)| (number, buffer.to_vec())).collect(),
                )
            }
            Job::Expose { body, source, range, whole } => {
                let end = if whole {
                    range.end
                } else {
                    self.rng.usize(range.start + 1..=range.start + 2 * range.len()).min(range.end)
                };
                Done::Exposed { body, key: memory.map(|()| self.expose(source, range.start..end)) }
            }
            Job::Grant { layout, .. } => Done::Granted(memory.ok().map(|()| {
                let region = self.new_region(layout.size());
                self.leases.insert(region.key().0, self.now.checked_add(lease_term));
                (region.key().0, region)
            })),
            Job::Revoke { body, key } => {
                drop(key);
                Done::Revoked { body }
            }
            Job::EndLease { lease, loan, end } => {
                self.leases.remove(&loan).expect("a lease ends once");
                Done::LeaseEnded {
                    lease,
                    unclaimed: (end == LoanEnd::HandedBack).then(|| self.pin(Vec::new())),
                }
            }
            Job::Disconnect(_) => Done::Disconnected,
        }
    }

    fn expose(&mut self, source: Source, range: Range<usize>) -> (Key, RemoteRegion) {
        let region = self.new_region(range.len());
        self.keys.borrow_mut().insert(region.key().0, (source, range));
        (Key(region.key().0, self.keys.clone()), region)
    }
}

impl Host<Fake> for FakeHost {
    fn now(&self) -> Instant {
        self.now
    }

    fn tick_at(&mut self, at: Instant) {
        self.timer = Some(self.timer.map_or(at, |set| set.min(at)));
    }

    fn reserve_frame(&mut self, len: usize) -> bool {
        self.has_frame_buffers &= self.rng.u8(..50) != 0;
        self.has_frame_buffers || len <= 48 && self.rng.bool()
    }

    fn transmit(&mut self, head: &[u8], payload: &[u8], immediate: Option<u32>, is_signalled: bool) {
        self.requests.push_back(Request::Frame { bytes: [head, payload].concat(), immediate, is_signalled });
    }

    fn unposted_frames(&self) -> usize {
        0
    }

    fn post(&mut self, work: Work, range: Range<usize>, immediate: Option<u32>) {
        self.seen.extend((range.start != 0).then_some("divided"));
        self.requests.push_back(Request::Work { work, range, immediate });
    }

    fn idle_buffer(&mut self, len: usize) -> Option<Pinned> {
        self.rng.bool().then(|| self.pin(vec![0xee; len]))
    }

    fn start(&mut self, job: Job<Fake>) {
        match job {
            Job::Revoke { .. } | Job::EndLease { .. } | Job::Disconnect(_) => {
                self.ordered_jobs.push_back(job)
            }
            _ => self.jobs.push(job),
        }
    }

    fn tidy(&mut self, _: bool) {}

    fn finish(&mut self, id: Option<usize>, result: Result<()>, memory: Returned<Fake>) {
        if let Returned::Source(source) = memory {
            assert_eq!(Rc::strong_count(&source.bytes), 1, "a message came back while a key or a job had it");
        }
        self.seen.extend(
            result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Cancelled).then_some("withdrawn"),
        );
        self.outcomes.extend(id.map(|id| (id, result)));
    }

    fn wake(&mut self, topic: Topic) {
        self.news[topic as usize] += 1;
    }

    fn locate(&self, error: Error) -> Error {
        error
    }

    fn trace(&mut self, _: &'static str) {}
}
