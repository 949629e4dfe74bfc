//! The completion driver: many tasks and queue pairs on one completion queue, with no task or thread.
//!
//! The reactor holds one waker, which the driver owns. It drains the queue and wakes just the tasks
//! whose work has finished. Futures drain too when they are polled. So no future has a duty that
//! others depend on, and any of them may be dropped or forgotten.

mod blocking;
mod lane;
mod lifecycle;
mod read_guard;
mod receiving;
mod routes;
mod sending;
mod state;
mod transfers;
mod waiting;

pub(crate) use lane::{Flow, Lane, Receives, Supply};
pub(crate) use sending::Sender;
pub(crate) use state::State;
pub(crate) use transfers::Outcome;
pub(crate) use waiting::{Driver, Guard, Progress, Spin};
