//! The open NICs, which all memory and all peers share.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::descriptor::Keys;
use super::options::{Choice, Options};
use super::task::Slow;
use super::wire::{Hello, LONGEST_FRAME, MOST_NICS};
use crate::verbs::{Gid, device_names, devices_near_pci};
use crate::{Error, ErrorKind, Reactor, Resources, Result};

pub(super) struct Nics {
    pub(super) list: Slow<Vec<Nic>>,
    pub(super) options: Options,
    pub(super) incarnation: u64,
    /// The keys of all live memory, against which a peer's descriptors are checked.
    pub(super) registered: Mutex<HashSet<Arc<Keys>>>,
}

pub(super) struct Nic {
    pub(super) resources: Resources,
    /// There is at least one, and the best is first.
    pub(super) addresses: Vec<IpAddr>,
}

/// A number that no peer can foresee, and that no earlier process has had. It is never 0.
pub(super) fn random() -> u64 {
    RandomState::new().hash_one(()).max(1)
}

impl Nics {
    pub(super) fn open(options: &Options) -> Result<Self> {
        options.check()?;
        let list = match &options.choice {
            Choice::All => Nic::open_usable(device_names()?),
            Choice::Near(address) => Nic::open_usable(devices_near_pci(*address)?),
            Choice::Named(names) => names.iter().map(|name| Nic::open(name)).collect(),
        }?;
        if list.len() > MOST_NICS {
            let message =
                format_args!("cannot open {} NICs as rails: the limit is {MOST_NICS}; name some", list.len());
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let options = options.clone();
        Ok(Self { list: Slow::new(list), options, incarnation: random(), registered: Mutex::default() })
    }

    /// The options of a first connection, which carries one greeting each way and has a domain of its own.
    pub(super) fn raw_options(&self, hello: Hello) -> crate::Options {
        self.listener_options().private_data(&hello.encode())
    }

    /// The same with no greeting. On iWARP a connection gets its type of service from its listener.
    pub(super) fn listener_options(&self) -> crate::Options {
        let raw = self.options.raw.clone().resources_from(Resources::builder()).reactor(Reactor::AsyncIo);
        let raw = raw.receive_depth(1).receive_len(LONGEST_FRAME).receive_into_regions(false);
        raw.spin(Duration::ZERO).timeout(self.options.attempt_timeout())
    }
}

impl Nic {
    fn open(name: &str) -> Result<Self> {
        // Rails must answer their peers while the program's runtime is busy, so they use no reactor of that.
        let resources = Resources::builder().device(name).reactor(Reactor::AsyncIo).open()?;
        let mut addresses = resources.port().ips();
        addresses
            .retain(|address| !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local()));
        if addresses.is_empty() {
            let message =
                format_args!("cannot use {name} for rails: its interface has no IP address; give it one");
            return Err(Error::new(ErrorKind::AddressNotAvailable, message));
        }
        Ok(Self { resources, addresses })
    }

    /// Leaves out the devices that are down or have no address. If that is all of them, it says why.
    fn open_usable(mut names: Vec<String>) -> Result<Vec<Self>> {
        // Machines that are built alike then pair their NICs of the same name.
        names.sort();
        let mut usable = Vec::new();
        let mut cause = Error::from_static(ErrorKind::NoDevice, "cannot open rails: there is no RDMA device");
        for name in names {
            match Self::open(&name) {
                Ok(nic) => usable.push(nic),
                Err(error) if error.kind() == ErrorKind::OutOfResources => return Err(error),
                Err(error) => {
                    tracing::info!(device = name, "left out of the rails: {error}");
                    cause = error;
                }
            }
        }
        if usable.is_empty() { Err(cause) } else { Ok(usable) }
    }

    pub(super) fn name(&self) -> &str {
        self.resources.context().name()
    }

    /// Its address that is nearest to `other`. That is of another IP version only if it has none of the same.
    pub(super) fn address_near(&self, other: IpAddr) -> IpAddr {
        let other = other.to_canonical();
        let order = |&own: &IpAddr| (distance(own, other).unwrap_or(u32::MAX), own != other);
        self.addresses.iter().copied().min_by_key(order).expect("it has an address")
    }
}

/// The bits in which the networks of two addresses differ, if they are of one IP version.
pub(super) fn distance(a: IpAddr, b: IpAddr) -> Option<u32> {
    let network = |ip: IpAddr| u128::from_be_bytes(Gid::from(ip).0) >> if ip.is_ipv4() { 8 } else { 64 };
    (a.is_ipv4() == b.is_ipv4()).then(|| u128::BITS - (network(a) ^ network(b)).leading_zeros())
}
