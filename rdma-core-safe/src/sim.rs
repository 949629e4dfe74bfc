//! A simulated RDMA network inside the process, for running and testing a program anywhere.
//!
//! It needs no RDMA library, root or kernel module. It replaces the device and nothing else, so all of this
//! library's own code runs above it. It is not hardware, and its timings say nothing about any.
//!
//! `RDMA_SIM=1` or [`select`] chooses it for the whole process, which then has one device, `sim0`, with the addresses
//! `192.0.2.1` and `2001:db8::1`. A test that needs more makes a [`Network`] of its own:
//!
//! ```standalone_crate
//! use rdma_core_safe::{Context, PortState, sim::Network};
//!
//! let host = Network::new(1)?.add_host();
//! let nic = host.add_nic([10, 0, 0, 1])?;
//! let context = host.sync_scope(Context::open)?;
//! assert!(context.attributes().is_simulated() && context.name() == nic.name());
//!
//! nic.set_port_up(false);
//! assert_eq!(context.port(1)?.state(), PortState::Down);
//! # Ok::<(), rdma_core_safe::Error>(())
//! ```
//!
//! The manual's page `docs/sim.md` says how it behaves, and what it lacks.

use std::fmt;
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::sim::{Fabric, NicIndex, Way, World};
use crate::sys::{self, sim};

/// Chooses the simulated device for the whole process, as `RDMA_SIM=1` does. It may be called again.
///
/// # Errors
///
/// [`InvalidState`](ErrorKind::InvalidState) if the process has already used the real libraries.
pub fn select() -> Result<()> {
    let message =
        "cannot simulate RDMA: this process already uses rdma-core; select the simulated device first";
    if sys::simulate() { Ok(()) } else { Err(Error::from_static(ErrorKind::InvalidState, message)) }
}

/// Hosts whose NICs all reach each other, and nothing else. Clones share it.
///
/// Each network has its own addresses, so tests that run side by side do not meet. It lasts as long as anything that
/// was made on it.
#[derive(Clone)]
pub struct Network {
    fabric: Arc<Fabric>,
    seed: u64,
}

impl Network {
    /// Makes an empty network, whose choices come from `seed`. It also [`select`]s the simulated device.
    pub fn new(seed: u64) -> Result<Self> {
        select()?;
        let fabric = Fabric::new(seed).map_err(|error| {
            Error::new(ErrorKind::OutOfResources, format_args!("cannot start a simulated network: {error}"))
        })?;
        Ok(Self { fabric, seed })
    }

    /// Adds a host, which has no NIC yet.
    pub fn add_host(&self) -> Host {
        Host(sim::Host::new(&self.fabric))
    }
}

/// A machine on a [`Network`]. Clones share it.
///
/// Code is on a host while it runs in that host's [`scope`](Self::scope), and otherwise on the one that has `sim0`.
/// That decides which devices it finds, where it binds, and where it connects from. What it has made stays on that
/// host, wherever it is used later. A task or a thread that it starts needs a scope of its own.
#[derive(Clone)]
pub struct Host(sim::Host);

impl Host {
    /// The host that the caller is on, so that a task which it starts can be put there too. It is `None` unless the
    /// process uses the simulated device.
    pub fn current() -> Option<Self> {
        sys::is_simulated().then(sim::current_host)?.ok().map(Self)
    }

    /// Adds a NIC with one port, which is up and has this address.
    ///
    /// # Errors
    ///
    /// [`AddressInUse`](ErrorKind::AddressInUse) if another NIC of the network has the address, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if no NIC could.
    pub fn add_nic(&self, address: impl Into<IpAddr>) -> Result<Nic> {
        let address = address.into().to_canonical();
        let refuse =
            |kind, cause| Error::new(kind, format_args!("cannot give a simulated NIC {address}: {cause}"));
        if address.is_unspecified() || address.is_loopback() || address.is_multicast() {
            return Err(refuse(ErrorKind::InvalidInput, "it needs a unicast address, such as 10.0.0.1"));
        }
        let added = self.0.add_nic(address);
        let (index, name) = added
            .ok_or_else(|| refuse(ErrorKind::AddressInUse, "another NIC of its network has that address"))?;
        Ok(Nic { fabric: self.0.fabric.clone(), index, name, address })
    }

    /// Runs a future on this host, under any executor.
    pub fn scope<F: IntoFuture>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let host = self.0.clone();
        let future = future.into_future();
        async move {
            let mut future = pin!(future);
            poll_fn(|context| host.enter(|| future.as_mut().poll(context))).await
        }
    }

    /// Runs a closure on this host.
    pub fn sync_scope<R>(&self, work: impl FnOnce() -> R) -> R {
        self.0.enter(work)
    }

    /// Limits the memory that its regions and queues lock together, as `ulimit -l` does. By default there is no limit.
    pub fn set_locked_memory_limit(&self, bytes: Option<usize>) {
        self.0.set_locked_memory_limit(bytes);
    }

    /// The bytes that count against that limit now.
    pub fn locked_memory(&self) -> usize {
        self.0.locked_memory()
    }

    /// Cuts its power. Its peers are told nothing, and its packets that are on their way still arrive.
    ///
    /// Code that runs on it finds its devices [removed](Nic::remove). To restart it, add a host with the same addresses.
    pub fn kill(&self) {
        self.0.fabric.lock().kill(self.0.index);
    }
}

/// A RoCE device of a [`Host`]. Clones share it, and dropping it leaves the device in place.
#[derive(Clone)]
pub struct Nic {
    fabric: Arc<Fabric>,
    index: NicIndex,
    name: String,
    address: IpAddr,
}

impl Nic {
    /// Its device's name, such as `sim3`. No other in the process has that, and any host can open it by that.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its address.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// Both directions between it and `other`, which may be itself.
    ///
    /// # Panics
    ///
    /// If the two are on different networks.
    pub fn link(&self, other: &Self) -> Link {
        let mut link = self.link_to(other);
        if self.index != other.index {
            link.ways.push(Way { from: other.index, to: self.index });
        }
        link
    }

    /// As [`link`](Self::link), but only the direction from it to `other`.
    pub fn link_to(&self, other: &Self) -> Link {
        assert!(Arc::ptr_eq(&self.fabric, &other.fabric), "{self:?} and {other:?} are on different networks");
        Link { fabric: self.fabric.clone(), ways: vec![Way { from: self.index, to: other.index }] }
    }

    /// Takes its port down or brings it up, with a device event. While it is down, its packets are lost.
    pub fn set_port_up(&self, is_up: bool) {
        self.fabric.lock().set_port_up(self.index, is_up);
    }

    /// Sets its largest registration, which contexts that are opened later report. By default any size will do.
    pub fn set_max_region_len(&self, bytes: usize) {
        self.fabric.lock().set_max_region_len(self.index, bytes);
    }

    /// Removes the device for good. Its users hear of that, and the peers of its connections are disconnected.
    pub fn remove(&self) {
        self.fabric.lock().remove(self.index);
    }
}

/// The way between two [`Nic`]s. It starts with no delay and no limit on its rate, and keeps its packets in order.
///
/// Dropping this handle leaves the link as it is.
#[derive(Clone)]
pub struct Link {
    fabric: Arc<Fabric>,
    ways: Vec<Way>,
}

impl Link {
    /// The longest delay. No timeout of a queue pair is nearly as long.
    const MAX_DELAY: Duration = Duration::from_secs(365 * 24 * 60 * 60);

    fn for_each_way(&self, change: impl Fn(&mut World, Way)) {
        let mut world = self.fabric.lock();
        for &way in &self.ways {
            change(&mut world, way);
        }
    }

    /// Sets the time that a packet takes from one end to the other, which is at most a year.
    ///
    /// A longer delay leaves the packets on their way as they are, and a shorter one hurries them.
    pub fn set_delay(&self, delay: Duration) {
        self.for_each_way(|world, way| world.set_delay(way, delay.min(Self::MAX_DELAY)));
    }

    /// Limits each direction to this many bits a second, headers included. Queue pairs take turns.
    ///
    /// # Panics
    ///
    /// If the rate is 0. [`hold`](Self::hold) does that.
    pub fn set_rate(&self, bits_per_second: Option<u64>) {
        assert_ne!(bits_per_second, Some(0), "a link cannot have a rate of 0; hold it instead");
        self.for_each_way(|world, way| world.set_rate(way, bits_per_second));
    }

    /// Keeps packets from arriving, and loses none. They outlast their sender, so they can land after it has failed.
    pub fn hold(&self) {
        self.fabric.lock().set_held(&self.ways, true);
    }

    /// Lets up to `count` of the packets that are held arrive in each direction, and returns how many did.
    ///
    /// A packet has up to 4,096 bytes of one request, and on RC each is answered by one packet.
    pub fn pass(&self, count: usize) -> usize {
        let mut world = self.fabric.lock();
        self.ways.iter().map(|&way| (0..count).take_while(|_| world.pass(way)).count()).sum()
    }

    /// Ends the hold. The packets that it kept have arrived when this returns.
    pub fn release(&self) {
        self.fabric.lock().set_held(&self.ways, false);
    }

    /// Loses the packets that are on it, and all that follow. Neither port goes down, so only timeouts tell of it.
    pub fn cut(&self) {
        self.for_each_way(|world, way| world.set_cut(way, true));
    }

    /// Ends the cut.
    pub fn repair(&self) {
        self.for_each_way(|world, way| world.set_cut(way, false));
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network").field("seed", &self.seed).finish_non_exhaustive()
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Host").field(&self.0.index).finish()
    }
}

impl fmt::Debug for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Nic").field(&self.name).field(&self.address).finish()
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Link").field(&self.ways).finish()
    }
}
