//! A port's counters, from sysfs.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use nix::errno::Errno;

use super::port::Port;
use super::topology::SYSFS;
use crate::error::{Error, Result};

/// A port's counters at one moment, by the names that the kernel gives them.
///
/// They count the traffic of all programs, since the driver was loaded. Compare two readings to see what
/// happened between them. The kernel repeats a reading of the hardware's for about 10 ms.
///
/// ```
/// let counters = rdma_core_safe::Context::open()?.default_port()?.counters()?;
/// for (name, value) in counters.standard.iter().chain(&counters.hardware) {
///     println!("{name}: {value}");
/// }
/// # Ok::<(), rdma_core_safe::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct PortCounters {
    /// InfiniBand's own, such as `port_xmit_packets` and `link_downed`. Soft-RoCE and some RoCE NICs have
    /// none. `port_xmit_data` and `port_rcv_data` are in units of four bytes.
    pub standard: BTreeMap<String, u64>,
    /// Those that the driver defines, such as retries, receiver-not-ready and congestion notices.
    #[doc(alias = "hw_counters")]
    pub hardware: BTreeMap<String, u64>,
}

impl Port {
    /// Reads the port's counters as they are now. Those that the device cannot give are left out.
    ///
    /// It reads a file for each, and a NIC may ask its firmware, so call it where blocking does no harm.
    pub fn counters(&self) -> Result<PortCounters> {
        if crate::sys::is_simulated() {
            return Ok(PortCounters::default());
        }
        read_port(SYSFS.as_ref(), self.device(), self.number()).map_err(|error| {
            let errno = error.raw_os_error().map_or(Errno::UnknownErrno, Errno::from_raw);
            // The port's directory goes when its device does.
            let meaning = if errno == Errno::ENOENT { Errno::ENODEV } else { errno };
            let error = Error::os(format_args!("read the counters of {self}"), meaning);
            error.caused_by(errno).with_device_named(self.device())
        })
    }
}

fn read_port(sysfs: &Path, device: &str, number: u8) -> io::Result<PortCounters> {
    let port = sysfs.join(format!("class/infiniband/{device}/ports/{number}"));
    let counters = PortCounters {
        standard: read_group(&port.join("counters"))?,
        hardware: read_group(&port.join("hw_counters"))?,
    };
    // The port's directory is checked last, so that a device which was removed during the reading gives an error,
    // and does not pass for one with few counters.
    port.metadata().map(|_| counters)
}

fn read_group(directory: &Path) -> io::Result<BTreeMap<String, u64>> {
    let mut counters = BTreeMap::new();
    let entries = match directory.read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(counters),
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        // This is a setting: for how many milliseconds the kernel reuses a reading.
        if name == "lifespan" {
            continue;
        }
        match fs::read_to_string(entry.path()) {
            // A port with no performance agent says "N/A (no PMA)".
            Ok(text) => counters.extend(text.trim().parse().ok().map(|value| (name, value))),
            // Drivers refuse to read a counter that the firmware lacks, or that is switched off.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(counters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_numbers_count_and_a_missing_port_is_an_error() {
        let sysfs = std::env::temp_dir().join(format!("counters-{}", std::process::id()));
        for (file, text) in [
            ("1/counters/port_rcv_data", "18446744073709551615\n"),
            ("1/counters/port_xmit_wait", "N/A (no PMA)\n"),
            ("1/hw_counters/lifespan", "12\n"),
            ("1/hw_counters/np_cnp_sent", "7\n"),
            ("2/state", "4: ACTIVE\n"),
        ] {
            let path = sysfs.join("class/infiniband/mlx5_0/ports").join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let [first, bare, missing] = [1, 2, 3].map(|number| read_port(&sysfs, "mlx5_0", number));
        fs::remove_dir_all(sysfs).unwrap();

        let standard = [("port_rcv_data".into(), u64::MAX)].into();
        let hardware = [("np_cnp_sent".into(), 7)].into();
        assert_eq!(first.unwrap(), PortCounters { standard, hardware });
        assert_eq!(bare.unwrap(), PortCounters::default());
        assert_eq!(missing.unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
