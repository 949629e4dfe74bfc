//! For tests of `rdma-async`: addresses, bounded waits, seeds and connected pairs.

mod executors;
mod link;
mod log;
pub mod managed;
pub mod rails;
mod system;

use std::io::Write;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::{LazyLock, mpsc};
use std::task::{Context, Poll, Waker};
use std::time::Duration;
use std::{env, io, iter, process, thread};

use async_io::Timer;
use futures::future::{Either, select};
use rdma_async::transport::Uc;
use rdma_async::{
    AckTimeout, Connection, DatagramSocket, Destination, Listener, Options, Region, Resources, verbs,
};

pub use executors::Executor;
pub use link::{TwoDevices, sniff};
pub use log::Log;
pub use system::{Program, Usage, alone, is_own_process, shell};

pub use crate::on_every_executor;

/// How long one step may take, on a busy host, before it counts as a hang.
pub const PATIENCE: Duration = Duration::from_secs(30);

fn address(fits: fn(&IpAddr) -> bool) -> IpAddr {
    let port = verbs::Context::open().unwrap().default_port().unwrap();
    port.ips().into_iter().find(fits).expect("the device has such an address")
}

/// The default device's IPv4 address.
pub fn host() -> IpAddr {
    static HOST: LazyLock<IpAddr> = LazyLock::new(|| address(IpAddr::is_ipv4));
    *HOST
}

/// The default device's IPv6 address.
pub fn host_v6() -> IpAddr {
    address(|ip| matches!(ip, IpAddr::V6(ip) if !ip.is_unicast_link_local()))
}

fn variable(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// `RDMA_TEST_SEED`, or a fixed one.
pub fn seed() -> u64 {
    variable("RDMA_TEST_SEED", 1)
}

/// A generator from the seed, which a failing test prints.
pub fn rng() -> fastrand::Rng {
    println!("RDMA_TEST_SEED={}", seed());
    fastrand::Rng::with_seed(seed())
}

/// `cases` times `RDMA_TEST_SCALE`.
pub fn scaled(cases: usize) -> usize {
    cases * variable("RDMA_TEST_SCALE", 1) as usize
}

/// `size`, or in a soak ten times that.
pub fn grown(size: usize) -> usize {
    size * scaled(1).min(10)
}

/// The limit on a whole test.
fn limit() -> Duration {
    PATIENCE * scaled(3).min(60) as u32
}

/// Runs a test's future under async-io, and fails if it hangs.
pub fn run<T>(test: impl Future<Output = T>) -> T {
    bounded(|| async_io::block_on(within(limit(), test)))
}

/// As [`run`], for a test of very many steps, whose whole time says more about the host's load than about the library.
/// It fails only if no step ends for as long as another test may take.
pub fn run_while_progressing(test: impl AsyncFnOnce(&Progress)) {
    async_io::block_on(test(&Progress::watch()));
}

/// Ends the process if `work` blocks for good, which no timer of its own could report.
pub fn bounded<T>(work: impl FnOnce() -> T) -> T {
    let _running = Progress::watch();
    work()
}

/// Ends the process if it is kept for too long with no step noted.
pub struct Progress(mpsc::Sender<()>);

impl Progress {
    fn watch() -> Self {
        let (sender, steps) = mpsc::channel();
        let test = thread::current();
        thread::spawn(move || {
            let stop = iter::repeat_with(|| steps.recv_timeout(limit() + PATIENCE)).find_map(Result::err);
            if stop == Some(mpsc::RecvTimeoutError::Timeout) {
                // `eprintln` would be captured, and lost.
                let _ = writeln!(io::stderr(), "{:?} is stuck, with RDMA_TEST_SEED={}", test.name(), seed());
                process::exit(1);
            }
        });
        Self(sender)
    }

    pub fn note(&self) {
        self.0.send(()).expect("the watching thread ends only with the process");
    }

    /// Drops each as a step.
    pub fn drop_each<T>(&self, values: impl IntoIterator<Item = T>) {
        for value in values {
            drop(value);
            self.note();
        }
    }
}

/// Fails unless `step` finishes in time.
pub async fn soon<T>(step: impl Future<Output = T>) -> T {
    within(PATIENCE, step).await
}

async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> T {
    timeout(limit, work).await.unwrap_or_else(|| panic!("still pending after {limit:?}"))
}

/// Drops `work` if time runs out. The timer is polled first, so it cannot stand in for a lost wake-up.
pub async fn timeout<T>(limit: Duration, work: impl Future<Output = T>) -> Option<T> {
    match select(Timer::after(limit), pin!(work)).await {
        Either::Left(_) => None,
        Either::Right((output, _)) => Some(output),
    }
}

/// Waits for something that raises no event.
pub async fn until(condition: impl FnMut() -> bool) {
    until_within(PATIENCE, condition).await
}

async fn until_within(limit: Duration, mut condition: impl FnMut() -> bool) {
    within(limit, async {
        while !condition() {
            Timer::after(Duration::from_millis(5)).await;
        }
    })
    .await
}

/// Polls a future once, with a waker that does nothing.
pub fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// Starts a future that cannot finish yet.
#[track_caller]
pub fn pending<F: Future>(future: F) -> Pin<Box<F>> {
    let mut future = Box::pin(future);
    assert!(poll_once(&mut future).is_pending(), "it should have had to wait");
    future
}

/// Bytes that differ with their place and with `salt`.
pub fn pattern(len: usize, salt: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(salt).fill(&mut bytes);
    bytes
}

/// The default options, but with time limits that a stalled guest does not exceed.
pub fn options() -> Options {
    Options::new().timeout(PATIENCE).ack_timeout(AckTimeout::new(Duration::from_secs(1)).unwrap())
}

pub fn ack_timeout(milliseconds: u64) -> AckTimeout {
    AckTimeout::new(Duration::from_millis(milliseconds)).unwrap()
}

/// As [`options`], on these resources.
pub fn options_on(resources: &Resources) -> Options {
    options().resources(resources)
}

/// A client and a server that the connection manager joined.
pub async fn pair(options: &Options) -> (Connection, Connection) {
    pair_at(host(), options, options).await
}

/// As [`pair`], with the server at `address` and each end's own options.
pub async fn pair_at(address: IpAddr, client: &Options, server: &Options) -> (Connection, Connection) {
    let listener = Listener::bind_with((address, 0), server).await.unwrap();
    let connecting = Connection::connect_with(listener.local_addr(), client);
    let (client, (server, _)) = futures::try_join!(connecting, listener.accept()).unwrap();
    (client, server)
}

macro_rules! by_hand {
    ($($(#[$doc:meta])* $name:ident: $connection:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(a: &Options, b: &Options) -> ($connection, $connection) {
            let (a, b) = (<$connection>::unconnected(a).unwrap(), <$connection>::unconnected(b).unwrap());
            a.connect_to(&b.endpoint().unwrap()).unwrap();
            b.connect_to(&a.endpoint().unwrap()).unwrap();
            (a, b)
        }
    )*};
}

by_hand! {
    rc_pair_by_hand: Connection;
    /// A UC pair.
    uc_pair: Connection<Uc>;
}

/// An RC pair, joined without the connection manager where the device allows that.
pub fn rc_pair(a: &Options, b: &Options) -> (Connection, Connection) {
    static NEEDS_MANAGER: LazyLock<bool> =
        LazyLock::new(|| verbs::Context::open().unwrap().quirks().needs_connection_manager());
    if !*NEEDS_MANAGER {
        return rc_pair_by_hand(a, b);
    }
    // Unlike the other executors, this one can run inside any.
    async_io::block_on(pair_at(host(), a, b))
}

/// Two sockets, and the way from the first to the second.
pub fn ud_pair(options: &Options) -> (DatagramSocket, DatagramSocket, Destination) {
    let (a, b) = (DatagramSocket::unbound(options).unwrap(), DatagramSocket::unbound(options).unwrap());
    let to_b =
        Destination::new(a.resources().domain(), a.resources().port(), &b.endpoint().unwrap()).unwrap();
    (a, b, to_b)
}

/// A copy of all of a region.
pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(&mut bytes, 0).unwrap();
    bytes
}
