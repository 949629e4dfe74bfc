//! The choice between rdma-core and the simulated device, which is made once for the process.

use std::sync::OnceLock;

use super::functions::{cm, verbs};

/// One of rdma-core's libraries. A call that takes no handle must [`load`] its library first.
#[derive(Clone, Copy)]
pub(crate) enum Library {
    Verbs,
    ConnectionManager,
}

/// Why a library's functions cannot be called.
pub(crate) enum Unavailable {
    /// The library is missing, or too old.
    Missing(String),
    /// `RDMA_SIM` asks for what cannot be had.
    Setting(String),
}

/// It is set before either table is filled, so the two tables are always of one kind.
static IS_SIMULATED: OnceLock<bool> = OnceLock::new();

/// Whether the process has chosen the simulated device.
pub(crate) fn is_simulated() -> bool {
    IS_SIMULATED.get() == Some(&true)
}

/// Chooses the simulated device, and tells whether that is the process's choice. It is too late once rdma-core is.
#[cfg(feature = "sim")]
pub(crate) fn simulate() -> bool {
    if IS_SIMULATED.set(true).is_ok() {
        tracing::info!("RDMA is simulated in this process; no real device will be used");
    }
    is_simulated()
}

/// The simulated host that has the NIC with this name. A real device may have such a name too, and has no host.
#[cfg(feature = "sim")]
pub(crate) fn simulated_host_of(name: &str) -> Option<super::sim::Host> {
    if is_simulated() { super::sim::Host::owning(name) } else { None }
}

/// Fills a library's table unless that is done, or says why it cannot. A failure is not remembered.
pub(crate) fn load(library: Library) -> Result<(), Unavailable> {
    if IS_SIMULATED.get().is_none() {
        choose()?;
    }
    #[cfg(feature = "sim")]
    if is_simulated() {
        super::sim::current_host().map_err(Unavailable::Setting)?;
        verbs::TABLE.get_or_init(|| verbs::Table::SIMULATED);
        cm::TABLE.get_or_init(|| cm::Table::SIMULATED);
        return Ok(());
    }
    fill(&verbs::TABLE, verbs::Table::of_library)?;
    match library {
        Library::Verbs => Ok(()),
        Library::ConnectionManager => fill(&cm::TABLE, cm::Table::of_library),
    }
}

fn fill<Table>(table: &OnceLock<Table>, find: fn() -> Result<Table, String>) -> Result<(), Unavailable> {
    if table.get().is_none() {
        // Losing a race to set the table is harmless, since both threads have found the same addresses.
        let _ = table.set(find().map_err(Unavailable::Missing)?);
    }
    Ok(())
}

/// Makes the choice that `RDMA_SIM` states.
fn choose() -> Result<(), Unavailable> {
    let setting = std::env::var_os("RDMA_SIM").unwrap_or_default();
    match &setting.to_string_lossy().to_lowercase()[..] {
        "" | "0" | "false" | "no" | "off" => {
            // The choice is made only once the library is found, so that a program without one can still select
            // the simulated device.
            let table = verbs::Table::of_library().map_err(Unavailable::Missing)?;
            if IS_SIMULATED.set(false).is_ok() {
                let _ = verbs::TABLE.set(table);
            }
            Ok(())
        }
        #[cfg(feature = "sim")]
        "1" | "true" | "yes" | "on" => {
            simulate();
            Ok(())
        }
        // This fails instead of using a real device, since whoever set the variable expects no real traffic.
        #[cfg(not(feature = "sim"))]
        "1" | "true" | "yes" | "on" => Err(Unavailable::Setting(
            "RDMA_SIM is set, but this program has no simulated device; build it with the feature `sim`"
                .into(),
        )),
        _ => Err(Unavailable::Setting(format!("RDMA_SIM must be 1 or 0, not {setting:?}"))),
    }
}
