//! Asynchronous device events.

use nix::errno::Errno;

use crate::sys;
use crate::values::QueuePairNumber;

/// Tells the live completion queues and shared receive queues of one [`Context`](crate::Context) apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueueId(pub(crate) u32);

/// The object that a [`DeviceEvent`] concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventSubject {
    /// The whole device, or an object that this library does not know.
    Device,
    /// The port with this number.
    Port(u8),
    /// The queue pair with this number.
    QueuePair(QueuePairNumber),
    /// The completion queue with this [`id`](crate::CompletionQueue::id).
    CompletionQueue(QueueId),
    /// The shared receive queue with this [`id`](crate::SharedReceiveQueue::id).
    SharedReceiveQueue(QueueId),
}

/// What a [`DeviceEvent`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_event_type")]
#[non_exhaustive]
pub enum DeviceEventKind {
    /// A completion queue failed.
    CompletionQueueError,
    /// A queue pair failed, and is in ERR.
    QueuePairFatal,
    /// The peer sent an invalid request, and the queue pair is in ERR.
    InvalidRequest,
    /// The peer broke the access rules, and the queue pair is in ERR.
    AccessViolation,
    /// The first packet arrived on a queue pair in RTR.
    CommunicationEstablished,
    /// A queue pair in SQD has finished its outstanding sends.
    SendQueueDrained,
    /// A queue pair moved to its alternate path.
    PathMigrated,
    /// A queue pair could not move to its alternate path.
    PathMigrationFailed,
    /// The device failed or was removed.
    DeviceFatal,
    /// A port became active.
    PortActive,
    /// A port lost its link.
    PortDown,
    /// A port's LID changed.
    LidChanged,
    /// A port's partition table changed.
    PartitionsChanged,
    /// A port's subnet manager changed.
    SubnetManagerChanged,
    /// A shared receive queue failed.
    SharedReceiveQueueError,
    /// A shared receive queue fell below its [limit](crate::SharedReceiveQueue::arm_limit).
    SharedReceiveLimitReached,
    /// A queue pair in ERR will take nothing more from its shared receive queue.
    LastReceiveReached,
    /// The subnet manager asks clients to register again.
    Reregister,
    /// A port's GID table changed.
    GidsChanged,
    /// Any other code.
    #[non_exhaustive]
    Unknown(u32),
}

/// Something that happened outside any work request. It is already acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_async_event")]
#[non_exhaustive]
pub struct DeviceEvent {
    /// What happened.
    pub kind: DeviceEventKind,
    /// To which object.
    pub subject: EventSubject,
}

impl DeviceEventKind {
    fn from_raw(code: u32) -> Self {
        use DeviceEventKind::*;
        const BY_CODE: [DeviceEventKind; 19] = [
            CompletionQueueError,
            QueuePairFatal,
            InvalidRequest,
            AccessViolation,
            CommunicationEstablished,
            SendQueueDrained,
            PathMigrated,
            PathMigrationFailed,
            DeviceFatal,
            PortActive,
            PortDown,
            LidChanged,
            PartitionsChanged,
            SubnetManagerChanged,
            SharedReceiveQueueError,
            SharedReceiveLimitReached,
            LastReceiveReached,
            Reregister,
            GidsChanged,
        ];
        BY_CODE.get(code as usize).copied().unwrap_or(Unknown(code))
    }
}

impl DeviceEvent {
    /// Takes one of the kernel's events without waiting, and acknowledges it.
    ///
    /// # Safety
    ///
    /// The context is open.
    pub(super) unsafe fn read(context: *mut sys::ibv_context) -> Result<Option<Self>, Errno> {
        let mut event: sys::ibv_async_event = sys::zeroed();
        // SAFETY: the caller's promise, and `event` is valid for the call.
        match sys::minus_one(|| unsafe { sys::ibv_get_async_event(context, &mut event) }) {
            Err(Errno::EAGAIN | Errno::EINTR) => return Ok(None),
            result => result?,
        }
        // SAFETY: the code tells which member of the union is set. That object is alive, because
        // its destroy call blocks until the event is acknowledged, which we do last and once.
        unsafe {
            let code = event.event_type;
            let element = event.element;
            let subject = match code {
                0 => EventSubject::CompletionQueue(QueueId((*element.cq).handle)),
                1..=7 | 16 => EventSubject::QueuePair(QueuePairNumber((*element.qp).qp_num)),
                9..=13 | 17 | 18 => EventSubject::Port(element.port_num as u8),
                14 | 15 => EventSubject::SharedReceiveQueue(QueueId((*element.srq).handle)),
                _ => EventSubject::Device,
            };
            sys::ibv_ack_async_event(&mut event);
            Ok(Some(Self { kind: DeviceEventKind::from_raw(code), subject }))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn event_codes_from_newer_libraries_are_unknown() {
        assert_eq!(DeviceEventKind::from_raw(18), DeviceEventKind::GidsChanged);
        assert_eq!(DeviceEventKind::from_raw(20), DeviceEventKind::Unknown(20));
    }
}
