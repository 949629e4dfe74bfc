//! Taking snapshots of a device's ports.

use super::context::Context;
use super::diagnosis::SetupProblem;
use super::gid::GidEntry;
use super::interfaces;
use super::port::{Port, PortState};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;

impl Context {
    /// The first active port that has a routable address, or else the one that comes nearest, with its
    /// best GID selected.
    pub fn default_port(&self) -> Result<Port> {
        let ports =
            (1..=self.attributes().ports).map(|number| self.port(number)).collect::<Result<Vec<_>>>()?;
        let active = ports.into_iter().filter(|port| port.state() == PortState::Active);
        active.min_by_key(Port::unfitness).ok_or_else(|| {
            let problem = SetupProblem::PortDown;
            let message = format_args!("cannot use {}: {problem}; {}", self.name(), problem.remedy());
            Error::new(ErrorKind::NoDevice, message).with_device(self)
        })
    }

    /// The port with this number, in whatever state, with its best GID selected.
    pub fn port(&self, number: u8) -> Result<Port> {
        let name = self.name();
        let ports = self.attributes().ports;
        if !(1..=ports).contains(&number) {
            let message = format_args!("cannot use {name} port {number}: its ports are 1 to {ports}");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.snapshot(number, &[])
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
        Ok(self.snapshot(port.number(), port.gids())?.with_choices_of(port))
    }

    /// `known` is an earlier table. Listing the interfaces is slow, so it is spared if nothing has changed.
    fn snapshot(&self, number: u8, known: &[GidEntry]) -> Result<Port> {
        let raw = self.query_port(number)?;
        let mut gids = self.query_gids(number, &raw)?;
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
        Ok(port)
    }

    /// An iWARP device's GIDs are no addresses, and a simulated one has only those of its own host.
    fn lists_other_namespaces(&self) -> bool {
        !self.attributes().iwarp_transport && !self.attributes().is_simulated()
    }

    fn query_port(&self, number: u8) -> Result<sys::ibv_port_attr> {
        let mut raw: sys::ibv_port_attr = sys::zeroed();
        // SAFETY: the call fills a prefix of `raw`, which reaches past the link layer and flags.
        sys::returned(unsafe { sys::ibv_query_port(self.raw(), number, (&raw mut raw).cast()) }).map_err(
            |errno| Error::os(format_args!("query {} port {number}", self.name()), errno).with_device(self),
        )?;
        Ok(raw)
    }

    fn query_gids(&self, number: u8, port: &sys::ibv_port_attr) -> Result<Vec<GidEntry>> {
        // The call reads the tables of all ports at once, and fails unless they all fit.
        let mut slots = port.gid_tbl_len;
        for other in (1..=self.attributes().ports).filter(|&other| other != number) {
            slots += self.query_port(other)?.gid_tbl_len;
        }
        let mut table: Vec<sys::ibv_gid_entry> = (0..slots.max(1)).map(|_| sys::zeroed()).collect();
        let size = size_of::<sys::ibv_gid_entry>();
        // SAFETY: `table` has room for the number and size of entries that we state.
        let filled =
            unsafe { sys::_ibv_query_gid_table(self.raw(), table.as_mut_ptr(), table.len(), 0, size) };
        sys::returned(filled.min(0) as i32).map_err(|errno| {
            Error::os(format_args!("read the GID table of {}", self.name()), errno).with_device(self)
        })?;
        let ours = table.iter().take(filled as usize).filter(|entry| entry.port_num == u32::from(number));
        Ok(ours.filter_map(GidEntry::from_raw).collect())
    }
}
