//! What a work request did, and how it ended.

use std::fmt;

/// The kind of a work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_wc_opcode")]
#[non_exhaustive]
pub enum Operation {
    /// A SEND.
    Send,
    /// An RDMA WRITE.
    Write,
    /// An RDMA READ.
    Read,
    /// An atomic compare-and-swap.
    CompareAndSwap,
    /// An atomic fetch-and-add.
    FetchAndAdd,
    /// An atomic write.
    AtomicWrite,
    /// A flush of the peer's memory.
    Flush,
    /// The binding of a memory window.
    BindWindow,
    /// The invalidation of a local memory window's key.
    Invalidate,
    /// A receive.
    Receive,
    /// A receive that the peer consumed with a WRITE with an immediate. Its buffer is untouched.
    ReceiveWrite,
    /// A raw request that failed, or whose opcode this library does not know.
    Unknown,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "SEND",
            Self::Write => "WRITE",
            Self::Read => "READ",
            Self::CompareAndSwap => "compare-and-swap",
            Self::FetchAndAdd => "fetch-and-add",
            Self::AtomicWrite => "atomic write",
            Self::Flush => "flush",
            Self::BindWindow => "window bind",
            Self::Invalidate => "invalidate",
            Self::Receive | Self::ReceiveWrite => "receive",
            Self::Unknown => "request",
        })
    }
}

macro_rules! statuses {
    ($($code:literal $name:ident $text:literal,)*) => {
        /// How a work request ended.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[doc(alias = "ibv_wc_status")]
        #[non_exhaustive]
        pub enum Status {
            $(#[doc = concat!("Means: ", $text, ".")] $name,)*
            /// Any other code.
            #[non_exhaustive]
            Unknown(u16),
        }

        impl Status {
            #[inline]
            pub(crate) fn from_raw(code: u32) -> Self {
                match code {
                    $($code => Self::$name,)*
                    _ => Self::Unknown(code as u16),
                }
            }
        }

        impl fmt::Display for Status {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$name => f.write_str($text),)*
                    Self::Unknown(code) => write!(f, "the device reported status {code}"),
                }
            }
        }
    };
}

statuses! {
    0 Success "success",
    1 LocalLength "the message is longer than the receive buffer (LOC_LEN_ERR); post larger receives",
    2 LocalOperation "the device found the request invalid (LOC_QP_OP_ERR)",
    4 LocalProtection "the memory is not registered for this use (LOC_PROT_ERR)",
    5 Flushed "the queue pair is in the error state (WR_FLUSH_ERR); reset and reconnect it",
    6 WindowBind "the window could not be bound (MW_BIND_ERR); invalidate a type 2 window before binding it again",
    7 BadResponse "the peer's response was malformed (BAD_RESP_ERR)",
    8 LocalAccess "the peer's WRITE broke the access rules (LOC_ACCESS_ERR)",
    9 RemoteInvalidRequest "the peer refused it (REM_INV_REQ_ERR); its queue pair does not allow this access, or its receive buffer is too small",
    10 RemoteAccess "the peer denied access (REM_ACCESS_ERR); the key is wrong, revoked or of another domain, or does not cover this range and right",
    11 RemoteOperation "the peer could not complete it (REM_OP_ERR); its receive buffer may be too small",
    12 RetriesExceeded "the peer does not answer (RETRY_EXC_ERR); check that it is alive, connected and reachable",
    13 ReceiverNotReady "the receiver is not ready (RNR_RETRY_EXC_ERR); post receives sooner, or raise the RNR retry count",
    16 RemoteAbort "the peer aborted it (REM_ABORT_ERR)",
    19 Fatal "the device failed (FATAL_ERR)",
    20 ResponseTimeout "the response timed out (RESP_TIMEOUT_ERR)",
    21 General "the device reported a general error (GENERAL_ERR)",
    0x1000 Cancelled "it was cancelled by a reset or a refused post",
}

/// The code of [`Status::Cancelled`], which no device reports.
pub(crate) const CANCELLED: u32 = 0x1000;
