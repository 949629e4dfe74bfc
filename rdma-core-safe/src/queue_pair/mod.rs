//! Queue pairs: their creation, their state machine and their data path.

pub mod attribute;
mod builder;
mod extended;
mod handle;
mod iwarp;
mod modify;
mod multicast;
mod post;
mod query;
mod stop;
mod transition;
mod vendor_options;

pub use builder::QueuePairBuilder;
pub use handle::{Capacities, QueuePair};
pub use query::QueuePairAttributes;
pub use transition::{Migration, Transition};
