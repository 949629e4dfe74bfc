//! The states of a queue pair, as types and as a value.
//!
//! The state in a [`QueuePair`](crate::QueuePair)'s type is the last one asked for. The device
//! enters ERR and SQE by itself, so posting stays fallible, and memory safety never rests on it.

use std::fmt;

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_qp_state")]
#[non_exhaustive]
pub enum QueuePairState {
    /// See [`Reset`].
    Reset,
    /// See [`Init`].
    Init,
    /// See [`Rtr`].
    Rtr,
    /// See [`Rts`].
    Rts,
    /// See [`Sqd`].
    Sqd,
    /// See [`Sqe`].
    Sqe,
    /// See [`Error`].
    Error,
    /// A state that this library does not know.
    Unknown,
}

impl QueuePairState {
    pub(crate) fn from_raw(code: u32) -> Self {
        let by_code = [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Error];
        by_code.get(code as usize).copied().unwrap_or(Self::Unknown)
    }
}

impl fmt::Display for QueuePairState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR", "an unknown state"][*self as usize])
    }
}

/// A state in a queue pair's type, or [`Any`].
pub trait State: sealed::State + Send + Sync + 'static {}

/// A state other than [`Any`].
pub trait Known: State {}

/// A state in which sends can be posted.
#[diagnostic::on_unimplemented(
    message = "cannot post a send in state `{Self}`",
    label = "move it to RTS first"
)]
pub trait CanSend: State {}

/// A state in which receives can be posted.
#[diagnostic::on_unimplemented(
    message = "cannot post a receive in state `{Self}`",
    label = "move it to INIT first"
)]
pub trait CanReceive: State {}

/// A state in which the edge from `From` to `To` starts.
#[diagnostic::on_unimplemented(
    message = "a queue pair in state `{Self}` cannot take the edge from `{From}` to `{To}`"
)]
pub trait Starts<From, To>: Known {}

pub(crate) mod sealed {
    pub trait State {
        #[doc(hidden)]
        const VALUE: Option<super::QueuePairState>;
    }
}

/// The state is not in the type, and edges are checked at run time.
#[derive(Clone, Copy, Debug)]
pub enum Any {}

impl sealed::State for Any {
    const VALUE: Option<QueuePairState> = None;
}
impl State for Any {}
impl CanSend for Any {}
impl CanReceive for Any {}

macro_rules! states {
    ($($doc:literal $name:ident: $($can:ident),*;)*) => {$(
        #[doc = $doc]
        #[derive(Clone, Copy, Debug)]
        pub enum $name {}

        impl sealed::State for $name {
            const VALUE: Option<QueuePairState> = Some(QueuePairState::$name);
        }
        impl State for $name {}
        impl Known for $name {}
        #[diagnostic::do_not_recommend]
        impl<To> Starts<$name, To> for $name {}
        #[diagnostic::do_not_recommend]
        impl Starts<Any, Reset> for $name {}
        $(states!(@can $name $can);)*
    )*};
    (@can $name:ident Fail) => {
        #[diagnostic::do_not_recommend]
        impl Starts<Any, Error> for $name {}
    };
    (@can $name:ident $can:ident) => { impl $can for $name {} };
}

states! {
    "RESET: new or reset, with empty queues." Reset: ;
    "INIT: it has a port, and takes receives." Init: CanReceive, Fail;
    "RTR, ready to receive: it answers its peer." Rtr: CanReceive, Fail;
    "RTS, ready to send." Rts: CanReceive, CanSend, Fail;
    "SQD, send queue drained: it finishes the sends that it has begun, and holds the rest." Sqd: CanReceive, CanSend, Fail;
    "SQE, send queue error: a UC or UD send failed, and it only receives." Sqe: CanReceive, Fail;
    "ERR: all outstanding requests are flushed." Error: Fail;
}
