//! Which host the calling code is on.
//!
//! As with a network namespace, that matters only to the calls that take no handle: listing devices and addresses,
//! and making a connection-manager id. An object stays on the host that it was made on.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Fabric, NicIndex};

const DEFAULT_NAME: &str = "sim0";

/// Those of the guest's device, so that a program runs unchanged on either.
const DEFAULT_ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1))];

/// The host of each NIC in the process. Names are unique across networks, because layers above cache by name.
static OWNERS: Mutex<BTreeMap<String, (Weak<Fabric>, usize)>> = Mutex::new(BTreeMap::new());

thread_local!(static CURRENT: RefCell<Option<Host>> = const { RefCell::new(None) });

#[derive(Clone)]
pub(crate) struct Host {
    pub(crate) fabric: Arc<Fabric>,
    /// Its place in its world's list.
    pub(crate) index: usize,
}

/// The host that the caller has entered, or else the default one. The error says why that cannot be made.
pub(crate) fn current_host() -> Result<Host, String> {
    CURRENT.try_with(|current| current.borrow().clone()).ok().flatten().map_or_else(default_host, Ok)
}

fn default_host() -> Result<Host, String> {
    static DEFAULT: Mutex<Option<Host>> = Mutex::new(None);
    let mut default = DEFAULT.lock();
    if let Some(host) = &*default {
        return Ok(host.clone());
    }
    let setting = std::env::var_os("RDMA_SIM_SEED").filter(|text| !text.is_empty()).unwrap_or("0".into());
    let seed = setting.to_str().and_then(|text| text.parse().ok());
    let seed = seed.ok_or_else(|| format!("RDMA_SIM_SEED must be a whole number, not {setting:?}"))?;
    let fabric =
        Fabric::new(seed).map_err(|error| format!("the simulated network has no thread: {error}"))?;
    let host = Host::new(&fabric);
    host.add_named_nic(DEFAULT_NAME.into(), &DEFAULT_ADDRESSES).expect("the network is empty");
    Ok(default.insert(host).clone())
}

impl Host {
    pub(crate) fn new(fabric: &Arc<Fabric>) -> Self {
        Self { index: fabric.lock().devices.add_host(), fabric: fabric.clone() }
    }

    /// The host that has the NIC with this name. The process must have chosen the simulated device.
    pub(crate) fn owning(name: &str) -> Option<Self> {
        if name.eq_ignore_ascii_case(DEFAULT_NAME) {
            return default_host().ok();
        }
        let (fabric, index) = OWNERS.lock().get(&name.to_ascii_lowercase())?.clone();
        Some(Self { fabric: fabric.upgrade()?, index })
    }

    /// Returns the new NIC with its name, or `None` if another of the network has that address.
    pub(crate) fn add_nic(&self, address: IpAddr) -> Option<(NicIndex, String)> {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let name = format!("sim{}", NEXT.fetch_add(1, Relaxed));
        Some((self.add_named_nic(name.clone(), &[address])?, name))
    }

    fn add_named_nic(&self, name: String, addresses: &[IpAddr]) -> Option<NicIndex> {
        let index = self.fabric.lock().devices.add_nic(self.index, name.clone(), addresses)?;
        let mut owners = OWNERS.lock();
        owners.retain(|_, (fabric, _)| fabric.strong_count() != 0);
        owners.insert(name, (Arc::downgrade(&self.fabric), self.index));
        Some(index)
    }

    /// Runs `work` on this host.
    pub(crate) fn enter<R>(&self, work: impl FnOnce() -> R) -> R {
        struct Restore(Option<Host>);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.replace(self.0.take());
            }
        }
        let _restore = Restore(CURRENT.replace(Some(self.clone())));
        work()
    }

    /// Each of its addresses, with the index of its interface.
    pub(crate) fn addresses(&self) -> Vec<(IpAddr, u32)> {
        let world = self.fabric.lock();
        let nics = world.devices.nics_of(self.index);
        nics.flat_map(|(_, nic)| nic.addresses.iter().map(|&address| (address, nic.interface))).collect()
    }

    pub(crate) fn locked_memory_limit(&self) -> Option<usize> {
        self.fabric.lock().devices.hosts[self.index].limit
    }

    pub(crate) fn set_locked_memory_limit(&self, limit: Option<usize>) {
        self.fabric.lock().devices.hosts[self.index].limit = limit;
    }

    pub(crate) fn locked_memory(&self) -> usize {
        self.fabric.lock().devices.hosts[self.index].locked
    }
}
