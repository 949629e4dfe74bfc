//! Taking snapshots of a device's ports.

use nix::errno::Errno;

use super::context::Context;
use super::gid::GidEntry;
use super::interfaces;
use super::port::{LinkLayer, Port, PortState};
use crate::error::{ErrorKind, Result};
use crate::sys;

impl Context {
    /// The ports that can carry traffic, because they are active and have a GID. It does not query the others, of which a
    /// switching NIC has hundreds.
    pub fn active_ports(&self) -> Result<Vec<Port>> {
        let table = self.gid_table()?;
        let numbers = (1..=self.attributes().ports).filter(|&number| !gids_of(&table, number).is_empty());
        let mut ports =
            numbers.map(|number| self.snapshot(number, &table, &[])).collect::<Result<Vec<_>>>()?;
        ports.retain(|port| port.state() == PortState::Active);
        Ok(ports)
    }

    /// The port with this number, in whatever state, with its best GID selected.
    pub fn port(&self, number: u8) -> Result<Port> {
        let name = self.name();
        let ports = self.attributes().ports;
        if !(1..=ports).contains(&number) {
            let message = format_args!("cannot use {name} port {number}: its ports are 1 to {ports}");
            return Err(self.error(ErrorKind::InvalidInput, message));
        }
        self.snapshot(number, &self.gid_table()?, &[])
    }

    /// A new snapshot of `port`, with the same address selected, wherever in the table that is now.
    ///
    /// If the port has lost the address, the error is [`AddressNotAvailable`](ErrorKind::AddressNotAvailable).
    pub fn refresh_port(&self, port: &Port) -> Result<Port> {
        let fresh = self.snapshot_like(port)?;
        if fresh.has_lost_address_of(port) { Err(port.lost_address()) } else { Ok(fresh) }
    }

    /// A new snapshot of `port`, in which no GID is selected if its address is gone.
    pub(crate) fn snapshot_like(&self, port: &Port) -> Result<Port> {
        self.check_port(port)?;
        Ok(self.snapshot(port.number(), &self.gid_table()?, port.gids())?.with_choices_of(port))
    }

    /// `known` is an earlier table. Listing the interfaces is slow, so it is spared if nothing has changed.
    fn snapshot(&self, number: u8, table: &[sys::ibv_gid_entry], known: &[GidEntry]) -> Result<Port> {
        let raw = self.query_port(number)?;
        let mut gids = gids_of(table, number);
        let unchanged = gids.len() == known.len()
            && gids.iter().zip(known).all(|(new, old)| new.index == old.index && new.is_same_address(old));
        if unchanged {
            gids.copy_from_slice(known);
        } else if raw.link_layer == sys::LINK_LAYER_ETHERNET && self.lists_other_namespaces() {
            let ours = interfaces::addresses();
            for entry in &mut gids {
                entry.is_foreign = !ours.is_empty() && !ours.contains(&(entry.gid.to_ip(), entry.interface));
            }
        }
        let mut port = Port::from_raw(self.shared_name(), number, &raw, gids);
        port.is_iwarp = self.attributes().iwarp_transport;
        port.listed_name = self.listed_name();
        if raw.link_layer == 0 && !self.attributes().infiniband_transport {
            // EFA leaves it unspecified too.
            port.link_layer = LinkLayer::Unknown;
        }
        Ok(port)
    }

    /// An iWARP device's GIDs are no addresses, and a simulated one has only those of its own host.
    fn lists_other_namespaces(&self) -> bool {
        !self.attributes().iwarp_transport && !self.attributes().is_simulated()
    }

    fn query_port(&self, number: u8) -> Result<sys::ibv_port_attr> {
        let mut raw: sys::ibv_port_attr = sys::zeroed();
        // SAFETY: the call fills a prefix of `raw`, which reaches past the link layer and flags.
        sys::returned(unsafe { sys::ibv_query_port(self.raw(), number, (&raw mut raw).cast()) })
            .map_err(|errno| self.refused(format_args!("query port {number}"), errno))?;
        Ok(raw)
    }

    /// The filled slots of all the ports' tables. Reading them asks nothing of the device.
    fn gid_table(&self) -> Result<Vec<sys::ibv_gid_entry>> {
        let size = size_of::<sys::ibv_gid_entry>();
        // The kernel takes no output of 64 KiB or more.
        let most = usize::from(u16::MAX) / size;
        let mut room = 64;
        loop {
            let mut table = vec![sys::zeroed(); room];
            // SAFETY: `table` has room for the number and size of entries that we state.
            let filled = unsafe { sys::_ibv_query_gid_table(self.raw(), table.as_mut_ptr(), room, 0, size) };
            match sys::returned(filled.min(0) as i32) {
                Ok(()) => {
                    table.truncate(filled as usize);
                    return Ok(table);
                }
                // That is how it says that they do not all fit.
                Err(Errno::EINVAL) if room < most => room = most.min(8 * room),
                Err(errno) => return Err(self.refused("read the GID table", errno)),
            }
        }
    }
}

fn gids_of(table: &[sys::ibv_gid_entry], port: u8) -> Vec<GidEntry> {
    table.iter().filter(|entry| entry.port_num == u32::from(port)).filter_map(GidEntry::from_raw).collect()
}
