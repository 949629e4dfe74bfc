//! Where a device sits in the machine, from sysfs.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs};

use super::context::{Context, device_names};
use super::port::Port;
use crate::error::{Error, ErrorKind, Result};

pub(super) const SYSFS: &str = "/sys";

/// The address of a PCI function, such as a NIC or a GPU.
///
/// ```
/// let gpu: rdma_core_safe::PciAddress = "00000000:3B:00.0".parse()?;
/// assert_eq!(gpu, "3b:00.0".parse()?);
/// assert_eq!(gpu.to_string(), "0000:3b:00.0");
/// # Ok::<(), rdma_core_safe::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    device: u8,
    function: u8,
}

impl FromStr for PciAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (rest, function) = text.trim().rsplit_once('.')?;
            let (rest, device) = rest.rsplit_once(':')?;
            let (domain, bus) = rest.split_once(':').unwrap_or(("0", rest));
            let byte = |digits| u8::from_str_radix(digits, 16).ok();
            let domain = u32::from_str_radix(domain, 16).ok()?;
            let bus = byte(bus)?;
            Some(Self { domain, bus, device: byte(device)?, function: byte(function)? })
        };
        parse().filter(|address| address.device < 32 && address.function < 8).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format_args!("{text:?} is not a PCI address; write it as 0000:3b:00.0"),
            )
        })
    }
}

/// Writes it as Linux does.
impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:{:02x}.{}", self.domain, self.bus, self.device, self.function)
    }
}

impl fmt::Debug for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A PCI function's directory, whose path names every bridge above it.
struct Function(PathBuf);

impl Function {
    fn of_device(sysfs: &Path, name: &str) -> Option<Self> {
        // A sub-function's directory lies below that of its PCI function.
        let path = sysfs.join("class/infiniband").join(name).join("device").canonicalize().ok()?;
        path.ancestors().map(|path| Self(path.into())).find(|function| function.address().is_some())
    }

    fn address(&self) -> Option<PciAddress> {
        self.0.file_name()?.to_str()?.parse().ok()
    }

    /// Linux writes -1 if it knows of none.
    fn node(&self) -> Option<u32> {
        fs::read_to_string(self.0.join("numa_node")).ok()?.trim().parse().ok()
    }

    /// The number of links between two functions below one host bridge.
    fn links_to(&self, other: &Self) -> Option<usize> {
        let shared = Vec::from_iter(self.0.iter().zip(&other.0).take_while(|(ours, theirs)| ours == theirs));
        let has_bridge = shared.iter().any(|(name, _)| name.as_encoded_bytes().starts_with(b"pci"));
        has_bridge.then(|| self.0.iter().count() + other.0.iter().count() - 2 * shared.len())
    }
}

impl Context {
    /// The device's PCI address. A software device has none.
    pub fn pci_address(&self) -> Option<PciAddress> {
        Function::of_device(SYSFS.as_ref(), self.name())?.address()
    }

    /// The NUMA node that the device is attached to, if it is hardware and the firmware says.
    pub fn numa_node(&self) -> Option<u32> {
        Function::of_device(SYSFS.as_ref(), self.name())?.node()
    }
}

impl Port {
    /// The link's speed now, in bits a second. A software device has none.
    pub fn speed(&self) -> Option<u64> {
        speed(SYSFS.as_ref(), self.device(), self.number())
    }
}

fn speed(sysfs: &Path, device: &str, port: u8) -> Option<u64> {
    Function::of_device(sysfs, device)?;
    // It reads as "2.5 Gb/sec (1X SDR)". Unlike the port's attributes, it knows the newest speeds.
    let rate = fs::read_to_string(sysfs.join(format!("class/infiniband/{device}/ports/{port}/rate"))).ok()?;
    let gigabits: f64 = rate.split(' ').next()?.parse().ok()?;
    Some((gigabits * 1e9) as u64).filter(|&bits| bits != 0)
}

/// The names of the devices that are nearest to a PCI function, such as a GPU. All of them are equally near.
///
/// Those behind the same switch come before those on the same host bridge, and those before the ones
/// on the nearest NUMA node. Software devices are listed only if there is no other.
pub fn devices_near_pci(address: PciAddress) -> Result<Vec<String>> {
    near_pci(SYSFS.as_ref(), device_names()?, address)
}

/// As [`devices_near_pci`], for a NUMA node.
pub fn devices_near_node(node: u32) -> Result<Vec<String>> {
    near_node(SYSFS.as_ref(), device_names()?, node)
}

fn near_pci(sysfs: &Path, names: Vec<String>, address: PciAddress) -> Result<Vec<String>> {
    let origin = sysfs.join(format!("bus/pci/devices/{address}")).canonicalize().map(Function);
    let origin = origin.map_err(|_| missing(format_args!("PCI function {address}"), "lspci -D"))?;
    let distances = origin.node().and_then(|node| distances(sysfs, node)).unwrap_or_default();
    Ok(nearest(sysfs, names, |function| {
        (origin.links_to(function).unwrap_or(usize::MAX), distance(&distances, function))
    }))
}

fn near_node(sysfs: &Path, names: Vec<String>, node: u32) -> Result<Vec<String>> {
    // A kernel without NUMA has only node 0, and no directory for it.
    let distances = distances(sysfs, node).or((node == 0).then(Vec::new));
    let distances = distances.ok_or_else(|| missing(format_args!("NUMA node {node}"), "lscpu"))?;
    Ok(nearest(sysfs, names, |function| distance(&distances, function)))
}

fn nearest<D: Ord>(sysfs: &Path, names: Vec<String>, measure: impl Fn(&Function) -> D) -> Vec<String> {
    let rank = |name: &str| Function::of_device(sysfs, name).map(|function| measure(&function)).ok_or(());
    let least = names.iter().map(|name| rank(name)).min();
    names.into_iter().filter(|name| Some(rank(name)) == least).collect()
}

/// Each node with its distance from `from`. The file lists them in the order of their numbers, which can
/// have gaps.
fn distances(sysfs: &Path, from: u32) -> Option<Vec<(u32, u32)>> {
    let directory = sysfs.join("devices/system/node");
    let row = fs::read_to_string(directory.join(format!("node{from}/distance"))).ok()?;
    let number = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok();
    let mut nodes: Vec<u32> = fs::read_dir(directory).ok()?.flatten().filter_map(number).collect();
    nodes.sort_unstable();
    Some(nodes.into_iter().zip(row.split_whitespace().filter_map(|word| word.parse().ok())).collect())
}

fn distance(distances: &[(u32, u32)], function: &Function) -> u32 {
    let node = function.node();
    distances.iter().find(|&&(each, _)| Some(each) == node).map_or(u32::MAX, |&(_, distance)| distance)
}

fn missing(what: fmt::Arguments<'_>, command: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, format_args!("this machine has no {what}; `{command}` lists them"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A made-up sysfs with nodes 0, 1 and 8. The functions with no name are GPUs.
    fn machine() -> (PathBuf, Vec<String>) {
        let root = std::env::temp_dir().join(format!("topology-{}", std::process::id()));
        let write = |path: String, text: &str| {
            fs::create_dir_all(root.join(&path).parent().unwrap()).unwrap();
            fs::write(root.join(path), format!("{text}\n")).unwrap();
        };
        fs::create_dir_all(root.join("bus/pci/devices")).unwrap();
        let mut names = Vec::from(["rxe0".to_string()]);
        write("class/infiniband/rxe0/ports/1/rate".into(), "2.5 Gb/sec (1X SDR)");
        for (name, path, node) in [
            ("", "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0", "0"),
            ("switch_a", "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:04:00.0", "0"),
            ("switch_b", "pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:01.0/0000:04:00.1", "0"),
            ("bridge", "pci0000:00/0000:00:02.0/0000:05:00.0/0000:06:00.0/0000:07:00.0", "0"),
            ("", "pci0000:40/0000:40:01.0/0000:41:00.0", "1"),
            ("far", "pci0000:80/0000:80:01.0/0000:81:00.0", "8"),
        ] {
            write(format!("devices/{path}/numa_node"), node);
            let directory = root.join("devices").join(path);
            symlink(&directory, root.join("bus/pci/devices").join(directory.file_name().unwrap())).unwrap();
            if !name.is_empty() {
                write(format!("class/infiniband/{name}/ports/1/rate"), "400 Gb/sec (4X NDR)");
                symlink(&directory, root.join(format!("class/infiniband/{name}/device"))).unwrap();
                names.push(name.into());
            }
        }
        for (node, row) in [(0, "10 32 32"), (1, "32 10 12"), (8, "32 12 10")] {
            write(format!("devices/system/node/node{node}/distance"), row);
        }
        (root, names)
    }

    #[test]
    fn the_nearest_devices_share_a_switch_or_else_a_node() {
        let (root, names) = machine();
        let near = |address: &str| near_pci(&root, names.clone(), address.parse().unwrap());
        assert_eq!(near("03:00.0").unwrap(), ["switch_a", "switch_b"]);
        assert_eq!(near("41:00.0").unwrap(), ["far"]);
        assert!(near("99:00.0").unwrap_err().to_string().contains("no PCI function 0000:99:00.0"));
        assert_eq!(near_node(&root, names.clone(), 0).unwrap(), ["switch_a", "switch_b", "bridge"]);
        assert_eq!(near_node(&root, vec!["rxe0".into()], 1).unwrap(), ["rxe0"]);
        assert!(near_node(&root, names.clone(), 2).is_err());

        let far = Function::of_device(&root, "far").unwrap();
        assert_eq!((far.address(), far.node()), ("81:00.0".parse().ok(), Some(8)));
        assert_eq!([speed(&root, "far", 1), speed(&root, "rxe0", 1)], [Some(400_000_000_000), None]);
        fs::remove_dir_all(root).unwrap();
    }

    #[test]
    fn other_text_is_no_pci_address() {
        for text in ["", "3b:00", "3b:20.0", "3b:00.8", "pci0000:00", "0:0:3b:00.0", "mlx5_core.sf.2"] {
            assert!(text.parse::<PciAddress>().is_err(), "{text}");
        }
    }
}
