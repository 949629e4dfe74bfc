//! Devices, their ports and GIDs, and protection domains.

mod attributes;
mod clock;
mod context;
mod counters;
mod diagnosis;
mod domain;
mod event;
mod event_queue;
mod extended;
mod filler;
mod gid;
pub(crate) mod interfaces;
mod memlock;
pub(crate) mod names;
mod port;
mod port_query;
mod qos;
mod quirks;
mod thread_domain;
mod topology;

pub use attributes::DeviceAttributes;
pub use clock::{Clock, Timestamp};
pub(crate) use context::check_any_device;
pub use context::{Context, device_names};
pub use counters::PortCounters;
pub use diagnosis::SetupProblem;
pub(crate) use diagnosis::require;
pub use domain::ProtectionDomain;
pub use event::{DeviceEvent, DeviceEventKind, EventSubject, QueueId};
pub use extended::{ExtendedAttributes, PagedOperations};
pub use gid::{Gid, GidEntry, GidKind};
pub use port::{LinkLayer, Port, PortState};
pub use qos::Qos;
pub use quirks::Quirks;
pub(crate) use thread_domain::ThreadDomain;
pub use topology::{PciAddress, devices_near_node, devices_near_pci};
