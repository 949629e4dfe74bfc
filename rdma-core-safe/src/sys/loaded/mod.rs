//! Our own declarations, whose libraries are loaded at first use.
//!
//! They go by the names that `rdma-sys` uses, so that no other module can tell the two apart.
//! `tests/host_layout.rs` checks all of them against the installed headers.

mod constants;
mod declare;
mod functions;
mod loader;
mod types;

pub(crate) use constants::*;
pub(crate) use functions::{cm::*, verbs::*};
pub(crate) use types::*;

use super::{Library, extended};

/// Loads a library unless that is done, or says why it cannot. A failure is not remembered.
pub(crate) fn load(library: Library) -> Result<(), String> {
    functions::verbs::load_table()?;
    match library {
        Library::Verbs => Ok(()),
        Library::ConnectionManager => functions::cm::load_table(),
    }
}
