//! The protocol's state and rules, with no I/O and no clock. The session asks these what to do.

mod budget;
mod caps;
mod credits;
mod ending;
mod flow;
mod growth;
mod inbox;
mod pace;
mod settings;
mod windows;

pub(super) use budget::{Budget, Claim, pooled};
pub(super) use caps::Caps;
pub(super) use ending::{CLOSED, End, Ending, KeepAlive};
pub(super) use flow::FlowControl;
pub(super) use growth::{Growth, LONGEST_COPIED, PACKED, Plan, SPARE_RECEIVES};
pub(super) use inbox::{Inbox, Unread};
pub(super) use pace::Pace;
pub(super) use settings::Settings;
