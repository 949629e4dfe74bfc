//! The transports of a queue pair, as types.

use std::fmt::Debug;

use crate::memory::Access;
use crate::sys::ibv_qp_type::{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
use crate::values::QueueKey;

/// Reliable connected: every verb, in order and acknowledged.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_QPT_RC")]
pub enum Rc {}

/// Unreliable connected: SEND and WRITE, which may be lost.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_QPT_UC")]
pub enum Uc {}

/// Unreliable datagram: SENDs of up to one MTU to any peer or group, which may be lost.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_QPT_UD")]
pub enum Ud {}

impl Ud {
    /// The room that each receive buffer needs, on top of the payload, for the routing header.
    #[doc(alias = "GRH")]
    pub const HEADER_LEN: usize = crate::address::header::LEN;
}

/// [`Rc`], [`Uc`] or [`Ud`].
pub trait Transport: sealed::Transport + Copy + Debug + Send + Sync + Unpin + 'static {
    /// What admits a peer's requests: [`Access`] on a connection, a [`QueueKey`] on UD.
    type Admission: sealed::Admission;
}

/// A transport with one peer: [`Rc`] or [`Uc`].
#[diagnostic::on_unimplemented(message = "`{Self}` is not a connected transport")]
pub trait Connected: Transport<Admission = Access> {}

pub(crate) mod sealed {
    pub trait Transport {
        #[doc(hidden)]
        const CODE: u32;
        #[doc(hidden)]
        const NAME: &'static str;
        #[doc(hidden)]
        const RELIABLE: bool = Self::CODE == super::IBV_QPT_RC;
        #[doc(hidden)]
        const DATAGRAM: bool = Self::CODE == super::IBV_QPT_UD;
    }

    pub trait Admission {
        #[doc(hidden)]
        fn bits(self) -> u32;
    }
}

impl sealed::Admission for Access {
    fn bits(self) -> u32 {
        Access::bits(&(self & Access::OF_PEERS))
    }
}

impl sealed::Admission for QueueKey {
    fn bits(self) -> u32 {
        self.0
    }
}

macro_rules! transport {
    ($transport:ident, $code:expr, $name:literal, $admission:ty) => {
        impl sealed::Transport for $transport {
            const CODE: u32 = $code;
            const NAME: &str = $name;
        }
        impl Transport for $transport {
            type Admission = $admission;
        }
    };
}
transport!(Rc, IBV_QPT_RC, "RC", Access);
transport!(Uc, IBV_QPT_UC, "UC", Access);
transport!(Ud, IBV_QPT_UD, "UD", QueueKey);
impl Connected for Rc {}
impl Connected for Uc {}
