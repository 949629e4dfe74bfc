//! Creating queue pairs.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use nix::errno::Errno;

use super::handle::{Capacities, Inner, QueuePair};
use crate::device::{DeviceAttributes, ProtectionDomain};
use crate::error::{Error, ErrorKind, Result};
use crate::queue::canary::Canary;
use crate::queue::ring::{Fault, Kind, Ring};
use crate::queue::{CompletionQueue, SharedReceiveQueue};
use crate::sys;
use crate::transport::Transport;
use crate::values::QueuePairNumber;
use crate::work::{Limits, MAX_LEN, MAX_SEGMENTS};

/// The inline lengths to try when none is asked for. Devices do not say which they support.
const INLINE_LENS: [usize; 3] = [128, 32, 0];

/// The settings of a [`QueuePair`].
#[derive(Clone, Debug)]
#[doc(alias = "ibv_qp_init_attr")]
#[must_use]
pub struct QueuePairBuilder<T> {
    domain: ProtectionDomain,
    send_completions: CompletionQueue,
    receive_completions: CompletionQueue,
    shared: Option<SharedReceiveQueue<T>>,
    capacities: Capacities,
    inline_len: Option<usize>,
}

impl<T: Transport> QueuePair<T> {
    /// Starts from the default settings, with both queues completing on `completions`.
    pub fn builder(domain: &ProtectionDomain, completions: &CompletionQueue) -> QueuePairBuilder<T> {
        QueuePairBuilder {
            domain: domain.clone(),
            send_completions: completions.clone(),
            receive_completions: completions.clone(),
            shared: None,
            capacities: Capacities {
                send_depth: 64,
                receive_depth: 64,
                send_segments: 1,
                receive_segments: 1,
                inline_len: 0,
            },
            inline_len: None,
        }
    }
}

impl<T: Transport> QueuePairBuilder<T> {
    /// The most outstanding sends. The default is 64.
    pub fn send_depth(mut self, depth: usize) -> Self {
        self.capacities.send_depth = depth;
        self
    }

    /// The most outstanding receives. The default is 64.
    pub fn receive_depth(mut self, depth: usize) -> Self {
        self.capacities.receive_depth = depth;
        self
    }

    /// The longest [chain](crate::Buffer::chain) in a send, up to 32. The default is 1.
    pub fn send_segments(mut self, count: usize) -> Self {
        self.capacities.send_segments = count.max(1);
        self
    }

    /// The longest [chain](crate::Buffer::chain) in a receive, up to 32. The default is 1.
    pub fn receive_segments(mut self, count: usize) -> Self {
        self.capacities.receive_segments = count.max(1);
        self
    }

    /// The longest payload to copy during the post. The default is 128 bytes, or less where the
    /// device cannot; see [`QueuePair::capacities`].
    #[doc(alias = "max_inline_data")]
    pub fn inline_len(mut self, bytes: usize) -> Self {
        self.inline_len = Some(bytes);
        self
    }

    /// Makes receives complete on another queue than sends.
    pub fn receive_completions(mut self, completions: &CompletionQueue) -> Self {
        self.receive_completions = completions.clone();
        self
    }

    /// Draws receives from a shared queue, on whose completion queue they then complete.
    pub fn shared_receive_queue(mut self, queue: &SharedReceiveQueue<T>) -> Self {
        self.shared = Some(queue.clone());
        self
    }

    /// Creates the queue pair, in RESET.
    #[doc(alias = "ibv_create_qp")]
    pub fn build(mut self) -> Result<QueuePair<T>> {
        if let Some(shared) = &self.shared {
            self.receive_completions = shared.completions().clone();
            self.capacities.receive_depth = 0;
        }
        self.check()?;
        let (mut capacities, fault) = (self.capacities, Fault::default());
        let ring = |kind, depth: usize| Ring::new(kind, depth as u32, T::DATAGRAM, fault.clone());
        let mut sends = self.send_completions.attach(ring(Kind::Send, capacities.send_depth))?;
        let mut receives = self.receive_completions.attach(ring(Kind::Receive, capacities.receive_depth))?;

        let mut created = Err(Errno::EINVAL);
        for &inline_len in self.inline_len.as_ref().map_or(&INLINE_LENS[..], std::slice::from_ref) {
            capacities.inline_len = inline_len;
            created = self.create(&capacities);
            if created != Err(Errno::EINVAL) {
                break;
            }
        }
        let raw =
            created.map_err(|errno| refusal(T::NAME, self.domain.context().name(), &capacities, errno))?;
        // SAFETY: the queue pair was just created, and nobody else has it.
        let number = unsafe { raw.as_ref() }.qp_num;

        let device = self.domain.context().attributes();
        for (attached, segments) in
            [(&mut sends, capacities.send_segments), (&mut receives, capacities.receive_segments)]
        {
            attached.in_use = true;
            attached.with_ring(|ring| {
                ring.number = number;
                ring.canary = device.is_soft_roce().then(Canary::new);
                ring.limits = Limits {
                    domain: self.domain.id(),
                    len: MAX_LEN,
                    inline: capacities.inline_len as u32,
                    segments: segments as u8,
                    read_segments: segments.min(device.max_read_segments) as u8,
                    atomics: device.atomics,
                };
            });
        }
        let (shared, domain, number, control) =
            (self.shared, self.domain, QueuePairNumber(number), Default::default());
        let inner = Inner { raw, sends, receives, shared, domain, number, capacities, fault, control };
        Ok(QueuePair(Arc::new(inner), PhantomData))
    }

    fn check(&self) -> Result<()> {
        let context = self.domain.context();
        let (device, capacities) = (context.attributes(), &self.capacities);
        check_family(T::NAME, context.name(), device)?;
        if [&self.send_completions, &self.receive_completions]
            .iter()
            .any(|queue| queue.context().raw() != context.raw())
        {
            return Err(Error::invalid(
                "cannot create a queue pair: its domain and its queues are of different contexts",
            ));
        }
        if device.is_soft_roce()
            && self.shared.as_ref().is_some_and(|shared| shared.domain().id() != self.domain.id())
        {
            return Err(Error::from_static(
                ErrorKind::Unsupported,
                "cannot create a queue pair: Soft-RoCE needs its shared receive queue in the same domain",
            ));
        }
        context.check_limit("a send depth", capacities.send_depth, device.max_queue_depth)?;
        context.check_limit("a receive depth", capacities.receive_depth, device.max_queue_depth)?;
        let segments = capacities.send_segments.max(capacities.receive_segments);
        context.check_limit("a segment count", segments, device.max_segments.min(MAX_SEGMENTS))?;
        context.check_limit("an inline length", self.inline_len.unwrap_or(0), u16::MAX.into())
    }

    fn create(&self, capacities: &Capacities) -> Result<ptr::NonNull<sys::ibv_qp>, Errno> {
        let mut raw: sys::ibv_qp_init_attr = sys::zeroed();
        raw.qp_type = T::CODE;
        (raw.send_cq, raw.recv_cq) = (self.send_completions.raw(), self.receive_completions.raw());
        raw.srq = self.shared.as_ref().map_or(ptr::null_mut(), SharedReceiveQueue::raw);
        // Some providers cannot make an empty queue. Our ring still admits nothing.
        raw.cap.max_send_wr = capacities.send_depth.max(1) as u32;
        raw.cap.max_send_sge = capacities.send_segments as u32;
        raw.cap.max_inline_data = capacities.inline_len as u32;
        if self.shared.is_none() {
            raw.cap.max_recv_wr = capacities.receive_depth.max(1) as u32;
            raw.cap.max_recv_sge = capacities.receive_segments as u32;
        }
        // SAFETY: the domain and the queues are alive, and are of one context.
        sys::pointer(|| unsafe { sys::ibv_create_qp(self.domain.raw(), &mut raw) })
    }
}

/// The rings rest on InfiniBand's rules. On iWARP, READ needs its destination to be remotely writable,
/// which a `Buffer` must never be. EFA's provider lets requests complete in any order.
fn check_family(transport: &str, name: &str, device: &DeviceAttributes) -> Result<()> {
    if device.infiniband_transport {
        return Ok(());
    }
    let message = format_args!(
        "cannot create a queue pair with transport {transport} on {name}: iWARP and EFA are unsupported; \
         use RoCE or InfiniBand"
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn refusal(transport: &str, device: &str, capacities: &Capacities, errno: Errno) -> Error {
    let step = format!("create a queue pair with transport {transport} on {device}");
    let Capacities { send_depth, send_segments, inline_len, .. } = capacities;
    match errno {
        Errno::EINVAL => Error::new(
            ErrorKind::LimitExceeded,
            format_args!(
                "cannot {step}: it lacks that transport, or cannot hold {send_depth} sends of \
                 {send_segments} segments and {inline_len} inline bytes; ask for less"
            ),
        ),
        errno => Error::os(step, errno),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iwarp_and_efa_are_refused_by_name() {
        let error = check_family("RC", "efa_0", &DeviceAttributes::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("transport RC on efa_0: iWARP and EFA"));
    }

    #[test]
    fn a_missing_transport_names_the_device_and_the_transport() {
        let capacities = Capacities {
            send_depth: 1,
            receive_depth: 1,
            send_segments: 1,
            receive_segments: 1,
            inline_len: 0,
        };
        for errno in [Errno::EOPNOTSUPP, Errno::EINVAL] {
            assert!(refusal("UC", "hns_0", &capacities, errno).to_string().contains("transport UC on hns_0"));
        }
    }
}
