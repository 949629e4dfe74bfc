//! One edge of the state machine, with its attributes.

use std::fmt;
use std::marker::PhantomData;

use super::attribute::*;
use crate::address::{Endpoint, Path};
use crate::device::{Port, Qos};
use crate::memory::Access;
use crate::state::{Any, Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
use crate::sys::{self, ibv_qp_attr_mask as Mask};
use crate::transport::sealed::Admission;
use crate::transport::{Connected, Transport, Ud};
use crate::values::{AckTimeout, Mtu, PartitionKey, QueueKey, RetryCount, RnrTimer, SequenceNumber};

/// The state of automatic path migration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_mig_state")]
#[non_exhaustive]
pub enum Migration {
    /// No alternate path is armed. Setting this forces a move to the armed one.
    Migrated,
    /// The alternate path is being armed. Set this after loading one.
    Rearm,
    /// Both ends have armed their alternate paths.
    Armed,
    /// A state that this library does not know.
    Unknown,
}

/// An edge from state `From` to state `To` for transport `T`, to pass to a queue pair's `modify`.
///
/// Each constructor takes what its edge cannot do without. The other attributes have defaults, or
/// keep their values, and each method exists only on the edges that the specification allows it on.
///
/// ```
/// # use rdma_core_safe::{transport::Rc, *};
/// # use std::time::Duration;
/// // Give a dead peer three tries of 8 ms.
/// let edge: Transition<Rc, _, _> = Transition::rtr_to_rts()
///     .ack_timeout(AckTimeout::new(Duration::from_millis(8))?)
///     .retries(RetryCount::new(2)?);
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "ibv_modify_qp", alias = "ibv_qp_attr")]
#[must_use]
pub struct Transition<T, From, To>(pub(crate) Changes, PhantomData<(T, From, To)>);

/// Attributes by their mask, and those that can only be encoded for a given queue pair.
pub(crate) struct Changes {
    pub(crate) raw: sys::ibv_qp_attr,
    pub(crate) mask: Mask,
    pub(crate) port: Option<Port>,
    pub(super) partition_key: Option<PartitionKey>,
    pub(super) path: Option<Path>,
    pub(super) alternate: Option<(Port, Path)>,
    pub(super) peer_mtu: Option<Mtu>,
    pub(super) peer_responder_depth: Option<u8>,
    pub(crate) peer_options: Option<sys::ibv_ece>,
    /// It prevails over that of the path.
    pub(super) qos: Qos,
}

impl<T: Transport> Transition<T, Reset, Init> {
    /// Binds the queue pair to a port and its selected GID.
    ///
    /// `admission` is the peer's [`Access`] on RC and UC, and the [`QueueKey`] on UD.
    pub fn reset_to_init(port: &Port, admission: T::Admission) -> Self {
        let edge = Self::new()
            .on_port(port)
            .with(Mask::IBV_QP_PKEY_INDEX, |raw| raw.pkey_index = port.partition_index);
        match T::DATAGRAM {
            true => edge.with(Mask::IBV_QP_QKEY, |raw| raw.qkey = admission.bits()),
            false => edge.with(Mask::IBV_QP_ACCESS_FLAGS, |raw| raw.qp_access_flags = admission.bits()),
        }
    }
}

impl<T: Connected> Transition<T, Init, Rtr> {
    /// Connects the receiving side to `peer`.
    ///
    /// On RoCE, taking this edge blocks for up to a second while the kernel looks for a peer that it
    /// has not talked to.
    pub fn init_to_rtr(peer: &Endpoint) -> Self {
        let mut edge = Self::new()
            .with(Mask::IBV_QP_DEST_QPN, |raw| raw.dest_qp_num = peer.queue_pair.0)
            .with(Mask::IBV_QP_RQ_PSN, |raw| raw.rq_psn = peer.sequence.0);
        edge.0.path = Some(peer.path);
        edge.0.peer_mtu = peer.mtu;
        edge.0.peer_responder_depth = peer.responder_depth;
        edge
    }

    /// Changes the path that is already set, as the connection manager's is, where `qos` has a value.
    ///
    /// iWARP has no path, so there any value is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn qos(mut self, qos: Qos) -> Self {
        self.0.qos = qos.or(self.0.qos);
        self
    }

    /// As [`qos`](Self::qos), for the class alone.
    pub fn traffic_class(self, class: u8) -> Self {
        self.qos(Qos { class: Some(class), ..Qos::default() })
    }
}

impl Transition<Ud, Init, Rtr> {
    /// Starts receiving datagrams.
    pub fn init_to_rtr_unconnected() -> Self {
        Self::new()
    }
}

impl<T: Transport> Transition<T, Rtr, Rts> {
    /// The sequence number of the first packet. The default is the random one in the queue pair's
    /// endpoint; the peer must have been told any other.
    #[doc(alias = "sq_psn")]
    pub fn sequence(self, first: SequenceNumber) -> Self {
        self.with(Mask::IBV_QP_SQ_PSN, |raw| raw.sq_psn = first.0)
    }
}

impl<T: Transport> Transition<T, Rts, Sqd> {
    /// Asks for a [`SendQueueDrained`](crate::DeviceEventKind::SendQueueDrained) event.
    #[doc(alias = "en_sqd_async_notify")]
    pub fn notify_when_drained(self) -> Self {
        self.with(Mask::IBV_QP_EN_SQD_ASYNC_NOTIFY, |raw| raw.en_sqd_async_notify = 1)
    }
}

macro_rules! plain_edges {
    ($($(#[$doc:meta])* $name:ident: $from:ident > $to:ident;)*) => {$(
        impl<T: Transport> Transition<T, $from, $to> {
            $(#[$doc])*
            pub fn $name() -> Self {
                Self::new()
            }
        }
    )*};
}

plain_edges! {
    /// Changes attributes in INIT.
    init_to_init: Init > Init;
    /// Starts sending.
    rtr_to_rts: Rtr > Rts;
    /// Changes attributes while traffic flows.
    rts_to_rts: Rts > Rts;
    /// Starts to drain: sends that have begun finish, and later ones are held. On mlx5 and hns this edge
    /// is [`Unsupported`](crate::ErrorKind::Unsupported).
    rts_to_sqd: Rts > Sqd;
    /// Changes attributes, once the drain has finished. On Soft-RoCE it starts the drain again.
    sqd_to_sqd: Sqd > Sqd;
    /// Resumes sending, once the drain has finished.
    sqd_to_rts: Sqd > Rts;
    /// Resumes sending after a UC or UD send failed.
    sqe_to_rts: Sqe > Rts;
    /// Flushes all outstanding requests, from any state but RESET. A peer's WRITE that is under way
    /// may still land afterwards.
    to_error: Any > Error;
    /// Stops the device and forgets the peer, from any state. Outstanding requests come back at the
    /// next poll as [`Cancelled`](crate::Status::Cancelled). [Some devices](crate::Quirks::reuses_queue_pairs) cannot.
    to_reset: Any > Reset;
}

impl<T: Transport, From, To> Transition<T, From, To> {
    /// Moves to another port or source GID.
    pub fn port(self, port: &Port) -> Self
    where
        (T, From, To): TakesPort,
    {
        self.on_port(port)
    }

    /// The partition, which must be in the port's table. The default is the table's first, or that of
    /// the address by which the connection manager found the port.
    #[doc(alias = "pkey_index")]
    pub fn partition_key(mut self, key: PartitionKey) -> Self
    where
        (T, From, To): TakesPartitionKey,
    {
        self.0.partition_key = Some(key);
        self
    }

    /// What the peer may do through this queue pair. A request without the right fails both ends.
    ///
    /// [Some devices](crate::Quirks::fences_by_access) cannot take a right away.
    #[doc(alias = "qp_access_flags")]
    pub fn access(self, access: Access) -> Self
    where
        (T, From, To): TakesAccess,
    {
        self.with(Mask::IBV_QP_ACCESS_FLAGS, |raw| raw.qp_access_flags = Admission::bits(access))
    }

    /// The key that incoming datagrams must carry.
    pub fn queue_key(self, key: QueueKey) -> Self
    where
        (T, From, To): TakesQueueKey,
    {
        self.with(Mask::IBV_QP_QKEY, |raw| raw.qkey = key.0)
    }

    /// The route to the peer, with its service level, traffic class, hop limit and flow label.
    #[doc(alias = "ah_attr")]
    pub fn path(mut self, path: Path) -> Self
    where
        (T, From, To): TakesPath,
    {
        self.0.path = Some(path);
        self
    }

    /// The MTU, on which both ends must agree. The default is the smaller of the two ports'.
    #[doc(alias = "path_mtu")]
    pub fn mtu(self, mtu: Mtu) -> Self
    where
        (T, From, To): TakesMtu,
    {
        self.with(Mask::IBV_QP_PATH_MTU, |raw| raw.path_mtu = mtu.code())
    }

    /// The route to fail over to, in the partition at index 0 of `port`. RoCE has none.
    #[doc(alias = "alt_ah_attr")]
    pub fn alternate_path(mut self, port: &Port, path: Path, timeout: AckTimeout) -> Self
    where
        (T, From, To): TakesAlternatePath,
    {
        self.0.alternate = Some((port.clone(), path));
        self.with(Mask::IBV_QP_ALT_PATH, |raw| {
            raw.alt_port_num = port.number();
            raw.alt_timeout = timeout.0;
        })
    }

    /// Arms the alternate path, or moves to it.
    #[doc(alias = "path_mig_state")]
    pub fn migration(self, state: Migration) -> Self
    where
        (T, From, To): TakesMigration,
    {
        self.with(Mask::IBV_QP_PATH_MIG_STATE, |raw| raw.path_mig_state = state as u32)
    }

    /// How long the peer waits when it finds no receive posted. The default is 0.64 ms.
    #[doc(alias = "min_rnr_timer")]
    pub fn rnr_timer(self, timer: RnrTimer) -> Self
    where
        (T, From, To): TakesRnrTimer,
    {
        self.with(Mask::IBV_QP_MIN_RNR_TIMER, |raw| raw.min_rnr_timer = timer.0)
    }

    /// How many of the peer's READs and atomics to serve at once. The default is 16, or the device's
    /// limit if lower, and is what the endpoint announces.
    #[doc(alias = "max_dest_rd_atomic")]
    pub fn responder_depth(self, depth: u8) -> Self
    where
        (T, From, To): TakesResponderDepth,
    {
        self.with(Mask::IBV_QP_MAX_DEST_RD_ATOMIC, |raw| raw.max_dest_rd_atomic = depth)
    }

    /// How many READs and atomics to have outstanding, at most the peer's responder depth. The
    /// default is what its endpoint announced, up to 16, or 1 if that is unknown.
    #[doc(alias = "max_rd_atomic")]
    pub fn initiator_depth(self, depth: u8) -> Self
    where
        (T, From, To): TakesRetries,
    {
        self.with(Mask::IBV_QP_MAX_QP_RD_ATOMIC, |raw| raw.max_rd_atomic = depth)
    }

    /// How long to wait for an acknowledgement. The default is 67 ms. A NIC may have a least time of its own, and
    /// ConnectX is reported to wait about half a second for each try.
    pub fn ack_timeout(self, timeout: AckTimeout) -> Self
    where
        (T, From, To): TakesRetries,
    {
        self.with(Mask::IBV_QP_TIMEOUT, |raw| raw.timeout = timeout.0)
    }

    /// How often to retry after the ack timeout. The default is 6.
    #[doc(alias = "retry_cnt")]
    pub fn retries(self, count: RetryCount) -> Self
    where
        (T, From, To): TakesRetries,
    {
        self.with(Mask::IBV_QP_RETRY_CNT, |raw| raw.retry_cnt = count.0)
    }

    /// How often to retry when the peer has no receive posted. The default is 7, for ever.
    #[doc(alias = "rnr_retry")]
    pub fn rnr_retries(self, count: RetryCount) -> Self
    where
        (T, From, To): TakesRetries,
    {
        self.with(Mask::IBV_QP_RNR_RETRY, |raw| raw.rnr_retry = count.0)
    }

    pub(crate) fn new() -> Self {
        let changes = Changes {
            raw: sys::zeroed(),
            mask: Mask::IBV_QP_STATE,
            port: None,
            partition_key: None,
            path: None,
            alternate: None,
            peer_mtu: None,
            peer_responder_depth: None,
            peer_options: None,
            qos: Qos::default(),
        };
        Self(changes, PhantomData)
    }

    fn with(mut self, bit: Mask, set: impl FnOnce(&mut sys::ibv_qp_attr)) -> Self {
        self.0.mask |= bit;
        set(&mut self.0.raw);
        self
    }

    fn on_port(mut self, port: &Port) -> Self {
        self.0.port = Some(port.clone());
        self.with(Mask::IBV_QP_PORT, |raw| raw.port_num = port.number())
    }
}

impl<T, From, To> fmt::Debug for Transition<T, From, To> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Transition(mask {:#x})", self.0.mask.0)
    }
}
