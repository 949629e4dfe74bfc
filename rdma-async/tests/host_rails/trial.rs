//! One receiver, eight senders and four rails each, under seeded cancels, stalls, cuts, returns and restarts.
//!
//! In a run, each sender makes a few transfers and exchanges messages while links are harmed. Each end checks its pages as
//! soon as its handle says that they are quiet, and poisons them. Only then are the held packets let go. The poison must
//! stay, and must never show at the other end.

use std::cell::Cell;
use std::time::Duration;

use async_io::Timer;
use futures::FutureExt;
use futures::future::{Either, join_all, select};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rdma_async::rails::{Listener, Memory, Options, Peer, Rails};
use rdma_async::sim::{Link, Network};
use rdma_async::{ErrorKind, Region};
use test_support::connections::rails::memory;
use test_support::connections::{PATIENCE, ack_timeout, run_while_progressing, scaled, seed, soon, timeout};

use crate::Machine;

const SENDERS: usize = 8;
const RAILS: u8 = 4;
const NETWORKS: u64 = 16;
const RUNS_ON_EACH: usize = 125;
const PAGE: usize = 4096;
/// The pages of each sender, and of its share of the receiver.
const PAGES: usize = 48;
const STALL: Duration = Duration::from_millis(60);

/// What a page is filled with, beside a transfer's own data.
const BLANK: u64 = 1;
const SENDERS_POISON: u64 = 2;
const RECEIVERS_POISON: u64 = 3;

fn options() -> Options {
    Options::new().stall_timeout(STALL).timeout(PATIENCE).raw(|raw| raw.ack_timeout(ack_timeout(2)))
}

struct Pages(Region, Memory);

impl Pages {
    fn new(rails: &Rails, count: usize) -> Self {
        let (region, memory) = memory(rails, &vec![0; count * PAGE]);
        Self(region, memory)
    }

    fn fill(&self, page: u32, value: u64) {
        self.0.write_at(&value.to_le_bytes().repeat(PAGE / 8), page as usize * PAGE).unwrap();
    }

    /// What the whole page is filled with.
    fn value(&self, page: u32) -> u64 {
        let mut bytes = [0; PAGE];
        self.0.read_at(&mut bytes, page as usize * PAGE).unwrap();
        assert!(bytes[8..] == bytes[..PAGE - 8], "page {page} is mixed");
        u64::from_le_bytes(*bytes.first_chunk().unwrap())
    }
}

struct Receiver {
    machine: Machine,
    listener: Listener,
    pages: Pages,
}

struct Sender {
    machine: Machine,
    pages: Pages,
    /// Its handle on the receiver, and the receiver's on it.
    peer: Peer,
    accepted: Peer,
    is_dead: Cell<bool>,
}

impl Sender {
    async fn start(network: &Network, receiver: &Receiver, index: usize) -> Self {
        let machine = Machine::new(network, 2 + index as u8, RAILS);
        for (ours, theirs) in machine.nics.iter().zip(&receiver.machine.nics) {
            ours.link(theirs).set_delay(Duration::from_micros(100));
        }
        let rails = machine.open(&options());
        let connecting = machine.host.scope(rails.connect(receiver.listener.local_addr()));
        let (peer, accepted) = futures::try_join!(connecting, receiver.listener.accept()).unwrap();
        assert_eq!(accepted.incarnation(), rails.incarnation());
        Self { pages: Pages::new(&rails, PAGES), machine, peer, accepted, is_dead: false.into() }
    }
}

/// What one end does with its handle.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Conduct {
    Await,
    Cancel(Duration),
    Drop(Duration),
}

/// A moment within a run: mostly early, and at times while a rail is being given up.
fn moment(random: &mut fastrand::Rng) -> Duration {
    let latest = random.choice([1, 2_000, 2_000, 30_000]).unwrap();
    Duration::from_micros(random.u64(..latest))
}

#[derive(Debug)]
struct Job {
    /// The sender READs the receiver's pages, instead of writing to them.
    reads: bool,
    local: Vec<u32>,
    remote: Vec<u32>,
    /// Its first page is filled with this, the next with one more, and so on.
    data: u64,
    start: Duration,
    conducts: [Conduct; 2],
}

/// How many transfers have finished and how many have not, how many rails have failed, and how many senders have restarted.
#[derive(Default)]
struct Tally {
    finished: Cell<u64>,
    stopped: Cell<u64>,
    failures: Cell<u64>,
    restarts: Cell<u64>,
}

impl Job {
    /// Up to three, on pages of their own.
    fn some(random: &mut fastrand::Rng, sender: usize) -> Vec<Self> {
        let [mut local, mut remote] = [0, sender * PAGES].map(|first| {
            let mut pages = Vec::from_iter(first as u32..(first + PAGES) as u32);
            random.shuffle(&mut pages);
            pages
        });
        let make = |_| {
            let count = random.usize(..=40).min(local.len());
            let conducts = [(); 2].map(|()| match random.u8(..12) {
                0 | 1 => Conduct::Cancel(moment(random)),
                2 => Conduct::Drop(moment(random)),
                _ => Conduct::Await,
            });
            Self {
                reads: random.u8(..4) == 0,
                local: local.drain(..count).collect(),
                remote: remote.drain(..count).collect(),
                data: random.u64(16..1 << 60),
                start: moment(random) / 8,
                // If both ends drop their handles, nobody learns when the pages are quiet.
                conducts: if matches!(conducts, [Conduct::Drop(_), Conduct::Drop(_)]) {
                    [Conduct::Await; 2]
                } else {
                    conducts
                },
            }
        };
        (0..sender % 3 + 1).map(make).collect()
    }

    /// Checks and poisons the pages of the sender, which is end 0, or of the receiver.
    fn on_quiet(&self, end: usize, pages: &Pages, has_finished: bool) {
        let is_source = self.reads == (end == 1);
        for (&page, data) in [&self.local, &self.remote][end].iter().zip(self.data..) {
            let value = pages.value(page);
            let may_be_blank = !is_source && !has_finished;
            assert!(
                value == data || may_be_blank && value == BLANK,
                "end {end} has {value} in {page}, of {self:?}"
            );
            pages.fill(page, [SENDERS_POISON, RECEIVERS_POISON][end]);
        }
    }

    async fn run(&self, sender: &Sender, receiver: &Receiver, tally: &Tally) {
        for ((&local, &remote), data) in self.local.iter().zip(&self.remote).zip(self.data..) {
            sender.pages.fill(local, if self.reads { BLANK } else { data });
            receiver.pages.fill(remote, if self.reads { data } else { BLANK });
        }
        let mut expected = sender.accepted.expect().unwrap();
        let (local, remote, notice) =
            (&sender.pages.1, &receiver.pages.1.descriptor(), self.data.to_le_bytes());
        let transfer = match self.reads {
            true => sender.peer.read_pages(PAGE, local, &self.local, remote, &self.remote),
            false => sender.peer.write_pages(PAGE, local, &self.local, remote, &self.remote),
        };
        let mut transfer = transfer.ticket(expected.ticket()).notice(notice);
        let patience = |end: usize| match self.conducts[end] {
            Conduct::Await => PATIENCE,
            Conduct::Cancel(time) | Conduct::Drop(time) => time,
        };
        let is_excused = |error: rdma_async::Error| {
            let is_cancelled = error.kind() == ErrorKind::Cancelled && self.conducts != [Conduct::Await; 2];
            assert!(is_cancelled || sender.is_dead.get(), "{error}, of {self:?}");
        };

        // Each gives whether the transfer has finished, unless it has dropped its handle.
        let send = async {
            Timer::after(self.start).await;
            let has_finished = match (timeout(patience(0), &mut transfer).await, self.conducts[0]) {
                (Some(result), _) => result.map_err(is_excused).is_ok(),
                (None, Conduct::Cancel(_)) => soon(transfer.cancel()).await.unwrap(),
                (None, Conduct::Drop(_)) => return None,
                (None, Conduct::Await) => panic!("the sender hangs: {self:?}, {:?}", sender.peer.stats()),
            };
            self.on_quiet(0, &sender.pages, has_finished);
            Some(has_finished)
        };
        let receive = async {
            let received = match (timeout(patience(1), &mut expected).await, self.conducts[1]) {
                (Some(result), _) => result.map_err(is_excused).ok(),
                (None, Conduct::Cancel(_)) => soon(expected.cancel()).await.unwrap(),
                (None, Conduct::Drop(_)) => return None,
                (None, Conduct::Await) => {
                    panic!("the receiver hangs: {self:?}, {:?}", sender.accepted.stats())
                }
            };
            assert!(received.as_ref().is_none_or(|received| *received == notice));
            self.on_quiet(1, &receiver.pages, received.is_some());
            Some(received.is_some())
        };
        let ends = <[_; 2]>::from(futures::join!(send, receive));
        assert!(
            ends != [Some(true), Some(false)] && (ends != [Some(false), Some(true)] || sender.is_dead.get())
        );

        // An end that has dropped its handle goes by the other's, or if the sender has died, by its own fence.
        let has_finished = ends.contains(&Some(true));
        for (end, peer, pages) in [(0, &sender.peer, &sender.pages), (1, &sender.accepted, &receiver.pages)] {
            if ends[end].is_none() {
                if sender.is_dead.get() {
                    soon(peer.closed()).await;
                }
                self.on_quiet(end, pages, has_finished);
            }
        }
        (if has_finished { &tally.finished } else { &tally.stopped }).update(|count| count + 1);
    }
}

/// Harms one rail's link, in one direction or both, and returns it.
async fn harm(sender: &Sender, receiver: &Receiver, mut random: fastrand::Rng) -> Link {
    let rail = random.usize(..usize::from(RAILS));
    let (ours, theirs) = (&sender.machine.nics[rail], &receiver.machine.nics[rail]);
    let link = random.choice([ours.link(theirs), ours.link_to(theirs), theirs.link_to(ours)]).unwrap();
    Timer::after(moment(&mut random) / 16).await;
    if random.u8(..4) == 0 {
        link.cut();
    } else {
        link.hold();
        Timer::after(Duration::from_micros(300)).await;
        link.pass(random.usize(..6));
    }
    link
}

/// One sender's part of a run.
async fn exercise(
    index: usize,
    sender: &Sender,
    receiver: &Receiver,
    mut random: fastrand::Rng,
    tally: &Tally,
) {
    let jobs = Job::some(&mut random, index);
    let harms =
        random.choice([0, 0, 0, 0, 0, 0, 1, 1, 1, 2]).unwrap() + if random.u8(..100) == 0 { 6 } else { 0 };
    let harms = join_all(Vec::from_iter((0..harms).map(|_| harm(sender, receiver, random.fork()))));
    let dies_at = (random.u8(..100) == 0).then(|| moment(&mut random) / 8);
    let message = random.u64(..).to_le_bytes();

    let exchange = async |from: &Peer, to: &Peer| match futures::try_join!(from.send(message), to.recv()) {
        Ok(((), received)) => assert_eq!(received, message),
        Err(error) => assert!(sender.is_dead.get(), "{error}"),
    };
    let death = async {
        let Some(time) = dies_at else { return };
        Timer::after(time).await;
        sender.is_dead.set(true);
        sender.machine.host.kill();
        // The receiver does not wait for the timeout, which `dying` tests.
        futures::try_join!(sender.peer.close(), sender.accepted.close()).unwrap();
    };
    let work = async {
        let jobs = join_all(jobs.iter().map(|job| job.run(sender, receiver, tally)));
        let messages = futures::future::join(
            exchange(&sender.peer, &sender.accepted),
            exchange(&sender.accepted, &sender.peer),
        );
        futures::join!(jobs, soon(messages), death);
    };
    let work = work.boxed_local().shared();
    let mend = async {
        let links = harms.await;
        // The harm outlasts the work, unless it has left no rail.
        if let Either::Right(_) = select(work.clone(), Timer::after(3 * STALL)).await {
            links.iter().for_each(Link::repair);
        }
        for link in links {
            link.repair();
            link.release();
        }
    };
    futures::join!(work.clone(), mend);

    for job in &jobs {
        assert!(job.local.iter().all(|&page| sender.pages.value(page) == SENDERS_POISON), "{job:?}");
        assert!(job.remote.iter().all(|&page| receiver.pages.value(page) == RECEIVERS_POISON), "{job:?}");
    }
}

async fn runs_on_a_network(seed: u64, on_run: impl Fn()) -> Tally {
    let mut random = fastrand::Rng::with_seed(seed);
    let network = Network::new(seed).unwrap();
    let machine = Machine::new(&network, 1, RAILS);
    let rails = machine.open(&options());
    let listener = machine.host.scope(rails.listen("10.0.0.1:7000")).await.unwrap();
    let receiver = Receiver { pages: Pages::new(&rails, SENDERS * PAGES), machine, listener };
    let mut senders = Vec::new();
    for index in 0..SENDERS {
        senders.push(Sender::start(&network, &receiver, index).await);
    }
    let tally = Tally::default();
    for _ in 0..scaled(RUNS_ON_EACH) {
        let parts = senders
            .iter()
            .enumerate()
            .map(|(index, sender)| exercise(index, sender, &receiver, random.fork(), &tally));
        join_all(Vec::from_iter(parts)).await;
        for (index, sender) in senders.iter_mut().enumerate().filter(|(_, sender)| sender.is_dead.get()) {
            let old = std::mem::replace(sender, Sender::start(&network, &receiver, index).await);
            assert_ne!(old.accepted.incarnation(), sender.accepted.incarnation());
            tally.restarts.update(|count| count + 1);
        }
        on_run();
    }
    tally.failures.set(senders.iter().flat_map(|sender| sender.peer.stats()).map(|rail| rail.failures).sum());
    tally
}

#[test]
fn pages_are_right_and_stay_quiet() {
    println!("RDMA_TEST_SEED={}", seed());
    let most = getrlimit(Resource::RLIMIT_NOFILE).unwrap().1;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    run_while_progressing(async |progress| {
        // A run mostly waits for timeouts, so the networks take their turns together.
        let networks = (0..NETWORKS).map(|index| {
            runs_on_a_network(seed().wrapping_mul(NETWORKS).wrapping_add(index), || progress.note())
        });
        let tallies = join_all(networks).await;
        let sum =
            |count: fn(&Tally) -> &Cell<u64>| tallies.iter().map(|tally| count(tally).get()).sum::<u64>();
        let sums = [
            sum(|all| &all.finished),
            sum(|all| &all.stopped),
            sum(|all| &all.failures),
            sum(|all| &all.restarts),
        ];
        println!("finished, stopped, rails failed, restarts: {sums:?}");
        assert!(sums.iter().all(|&sum| sum >= 50), "the trial is too gentle: {sums:?}");
    });
}
