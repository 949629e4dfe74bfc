//! Devices, their ports and GIDs, and protection domains.

mod attributes;
mod context;
mod diagnosis;
mod domain;
mod event;
mod gid;
mod port;

pub use attributes::DeviceAttributes;
pub use context::{Context, device_names, diagnose};
pub use diagnosis::SetupProblem;
pub use domain::ProtectionDomain;
pub use event::{DeviceEvent, DeviceEventKind, EventSubject, QueueId};
pub use gid::{Gid, GidEntry, GidKind};
pub use port::{LinkLayer, Port, PortState};
