//! Creating queue pairs.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use nix::errno::Errno;

use super::handle::{Capacities, Inner, QueuePair};
use crate::device::{Context, DeviceAttributes, ProtectionDomain};
use crate::error::{Error, ErrorKind, Result, destroyed};
use crate::queue::extended_posting::Poster;
use crate::queue::ring::{Fault, Kind, Ring};
use crate::queue::{Attached, CompletionQueue, SharedReceiveQueue};
use crate::transport::sealed::Transport as _;
use crate::transport::{Rc, Transport};
use crate::values::QueuePairNumber;
use crate::work::{ExtendedVerbs, Limits, MAX_LEN, MAX_SEGMENTS};
use crate::{soft, sys};

/// The inline lengths to try when none is asked for. Devices do not say which they support, and they
/// refuse too much with any error number, or with none.
const INLINE_LENS: [usize; 5] = [128, 96, 64, 32, 0];

/// The settings of a [`QueuePair`].
#[derive(Clone, Debug)]
#[doc(alias = "ibv_qp_init_attr")]
#[must_use]
pub struct QueuePairBuilder<T> {
    domain: ProtectionDomain,
    send_completions: Option<CompletionQueue>,
    receive_completions: Option<CompletionQueue>,
    shared: Option<SharedReceiveQueue<T>>,
    capacities: Capacities,
    inline_len: Option<usize>,
    extended: ExtendedVerbs,
}

impl<T: Transport> QueuePair<T> {
    /// Starts from the default settings, with both queues completing on `completions`.
    pub fn builder(domain: &ProtectionDomain, completions: &CompletionQueue) -> QueuePairBuilder<T> {
        QueuePairBuilder { send_completions: Some(completions.clone()), ..QueuePairBuilder::new(domain) }
    }
}

impl<T: Transport> QueuePairBuilder<T> {
    /// Starts from the default settings, for
    /// [`OwnedCompletionQueue::create_queue_pair`](crate::OwnedCompletionQueue::create_queue_pair).
    pub fn new(domain: &ProtectionDomain) -> Self {
        Self {
            domain: domain.clone(),
            send_completions: None,
            receive_completions: None,
            shared: None,
            capacities: Capacities {
                send_depth: 64,
                receive_depth: 64,
                send_segments: 1,
                receive_segments: 1,
                inline_len: 0,
            },
            inline_len: None,
            extended: ExtendedVerbs::default(),
        }
    }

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

    /// Lets an RC queue pair post [atomic writes](crate::Request::atomic_write). If the device or rdma-core lacks
    /// them, building is [`Unsupported`](ErrorKind::Unsupported).
    #[doc(alias = "IBV_QP_EX_WITH_ATOMIC_WRITE", alias = "ibv_create_qp_ex")]
    pub fn atomic_writes(mut self, wanted: bool) -> Self {
        self.extended.atomic_writes = wanted;
        self
    }

    /// Lets an RC queue pair post [flushes](crate::Request::flush). If the device or rdma-core lacks them, building
    /// is [`Unsupported`](ErrorKind::Unsupported).
    #[doc(alias = "IBV_QP_EX_WITH_FLUSH")]
    pub fn flushes(mut self, wanted: bool) -> Self {
        self.extended.flushes = wanted;
        self
    }

    /// Makes receives complete on another queue than sends.
    pub fn receive_completions(mut self, completions: &CompletionQueue) -> Self {
        self.receive_completions = Some(completions.clone());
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
        let message = "cannot create a queue pair with no completion queue; start from `QueuePair::builder`";
        let completions = self.send_completions.take().ok_or_else(|| Error::invalid(message))?;
        self.build_on(&completions)
    }

    /// Creates it on queues that nobody else may have a handle of.
    pub(crate) fn build_privately(
        self,
        completions: &CompletionQueue,
        shared: Option<SharedReceiveQueue<T>>,
    ) -> Result<QueuePair<T>> {
        if self.send_completions.is_some() || self.receive_completions.is_some() || self.shared.is_some() {
            return Err(Error::invalid(
                "an owned queue pair cannot use shared queues; start from `QueuePairBuilder::new`",
            ));
        }
        Self { shared, ..self }.build_on(completions)
    }

    /// Builds it on `completions`, with receives from `shared` if that is given and it is RC.
    pub(crate) fn build_on_shared(
        self,
        completions: &CompletionQueue,
        shared: Option<&SharedReceiveQueue<Rc>>,
    ) -> Result<QueuePair<T>> {
        self.build_privately(completions, shared.and_then(SharedReceiveQueue::of_transport))
    }

    fn build_on(mut self, completions: &CompletionQueue) -> Result<QueuePair<T>> {
        if let Some(shared) = &self.shared {
            self.receive_completions = Some(shared.completions().clone());
            self.capacities.receive_depth = 0;
        }
        let queues = [completions, self.receive_completions.as_ref().unwrap_or(completions)];
        self.check(queues).map_err(|error| error.with_device(self.domain.context()))?;
        let mut capacities = self.capacities;
        let fault = Fault::default();
        let ring = |kind, depth: usize| Ring::new(kind, depth as u32, fault.clone());
        let mut sends = ring(Kind::Send, capacities.send_depth);
        sends.places_each = self.places_for_each_send();
        let mut sends = Attached::new(queues[0], sends)?;
        let mut receives = Attached::new(queues[1], ring(Kind::Receive, capacities.receive_depth))?;

        let context = self.domain.context();
        let device = context.attributes();
        let quirks = context.quirks();
        let mut created = Err(Errno::EINVAL);
        let defaults = if quirks.ignores_inline_flag { &[0] } else { &INLINE_LENS[..] };
        for &inline_len in self.inline_len.as_ref().map_or(defaults, std::slice::from_ref) {
            capacities.inline_len = inline_len;
            created = self.create(queues, &capacities);
            if created.is_ok() {
                break;
            }
        }
        let (raw, granted) = created.map_err(|errno| self.explain(queues, &capacities, errno))?;
        sends.start(raw.as_ptr().cast());
        receives.start(raw.as_ptr().cast());

        // A device may grant less than was asked, and still succeed.
        let at_most = |asked: usize, granted: u32| asked.min(granted as usize);
        let inline_len = if quirks.ignores_inline_flag { 0 } else { granted.max_inline_data };
        capacities.inline_len = at_most(self.inline_len.unwrap_or(INLINE_LENS[0]), inline_len);
        capacities.send_depth = sends.fit(granted.max_send_wr);
        capacities.send_segments = at_most(capacities.send_segments, granted.max_send_sge.max(1));
        if self.shared.is_none() {
            capacities.receive_depth = receives.fit(granted.max_recv_wr);
            capacities.receive_segments = at_most(capacities.receive_segments, granted.max_recv_sge.max(1));
        }
        // SAFETY: the queue pair was just created, and nobody else has it.
        let number = unsafe { raw.as_ref() }.qp_num;

        // A READ's response can name only one key.
        let read_segments = if quirks.registers_read_destinations() { 1 } else { device.max_read_segments };
        for (attached, segments) in
            [(&sends, capacities.send_segments), (&receives, capacities.receive_segments)]
        {
            attached.with_ring(|ring| {
                ring.number = number;
                ring.limits = Limits {
                    domain: self.domain.id(),
                    len: MAX_LEN,
                    inline: capacities.inline_len as u32,
                    segments: segments as u8,
                    read_segments: segments.min(read_segments) as u8,
                    atomics: device.atomics,
                    lacking_opcodes: lacking_opcodes(context),
                    transport: T::CODE as u8,
                    receives_by_cpu: quirks.receives_by_cpu(),
                    extended: self.extended,
                };
            });
        }
        let inner = Inner {
            raw,
            transport: T::CODE,
            sends,
            receives,
            shared: self.shared,
            domain: self.domain,
            number: QueuePairNumber(number),
            capacities,
            fault,
            control: Default::default(),
        };
        let poster = (self.extended != ExtendedVerbs::default()).then(|| {
            // SAFETY: it was just made with these verbs, and its ring takes no post once it is destroyed.
            let poster = unsafe { Poster::new(raw.as_ptr(), self.extended) };
            poster.ok_or_else(|| self.extended.unknown_to_provider(inner.domain.context()))
        });
        let poster = poster.transpose()?;
        inner.sends.with_ring(|ring| ring.set_detour(&inner.domain, poster));
        Ok(QueuePair(Arc::new(inner), PhantomData))
    }

    /// How many entries its queues will reserve in their completion queue.
    pub(crate) fn completion_entries(&self) -> usize {
        let sends = self.capacities.send_depth.saturating_mul(self.places_for_each_send().into());
        sends.saturating_add(self.capacities.receive_depth)
    }

    fn places_for_each_send(&self) -> u8 {
        let has_proofs = T::RELIABLE && self.domain.context().quirks().reads_may_be_cut_short();
        if has_proofs { soft::PLACES_WITH_PROOF } else { 1 }
    }

    fn check(&self, queues: [&CompletionQueue; 2]) -> Result<()> {
        let context = self.domain.context();
        let device = context.attributes();
        let capacities = &self.capacities;
        check_family(T::NAME, context.name(), device)?;
        if self.domain.is_deferred() {
            return Err(Error::invalid(
                "cannot create a queue pair in a deferred domain, whose memory has no keys",
            ));
        }
        if queues.iter().any(|queue| queue.context().raw() != context.raw()) {
            return Err(Error::invalid(
                "cannot create a queue pair: its domain and its queues are of different contexts",
            ));
        }
        if context.quirks().shares_within_domain()
            && self.shared.as_ref().is_some_and(|shared| shared.domain().id() != self.domain.id())
        {
            return Err(Error::from_static(
                ErrorKind::Unsupported,
                "cannot create a queue pair: Soft-RoCE needs its shared receive queue in the same domain",
            ));
        }
        self.extended.check::<T>(context)?;
        queues[0].domain_for(&self.domain)?;
        context.check_limit(
            "a send depth",
            capacities.send_depth,
            device.max_queue_depth / usize::from(self.places_for_each_send()),
        )?;
        context.check_limit("a receive depth", capacities.receive_depth, device.max_queue_depth)?;
        let segments = capacities.send_segments.max(capacities.receive_segments);
        context.check_limit("a segment count", segments, device.max_segments.min(MAX_SEGMENTS))?;
        context.check_limit("an inline length", self.inline_len.unwrap_or(0), u16::MAX.into())
    }

    /// Returns the queue pair with the capacities that the device granted.
    fn create(
        &self,
        queues: [&CompletionQueue; 2],
        capacities: &Capacities,
    ) -> Result<(ptr::NonNull<sys::ibv_qp>, sys::ibv_qp_cap), Errno> {
        let mut raw: sys::ibv_qp_init_attr = sys::zeroed();
        raw.qp_type = T::CODE;
        raw.send_cq = queues[0].raw();
        raw.recv_cq = queues[1].raw();
        raw.srq = self.shared.as_ref().map_or(ptr::null_mut(), SharedReceiveQueue::raw);
        // Some providers cannot make an empty queue. Our ring still admits nothing.
        raw.cap.max_send_wr = capacities.send_depth.max(1) as u32 * u32::from(self.places_for_each_send());
        raw.cap.max_send_sge = capacities.send_segments as u32;
        raw.cap.max_inline_data = capacities.inline_len as u32;
        if self.shared.is_none() {
            raw.cap.max_recv_wr = capacities.receive_depth.max(1) as u32;
            raw.cap.max_recv_sge = capacities.receive_segments as u32;
        }
        let domain = queues[0].domain_for(&self.domain).expect("`check` has asked the same");
        // SAFETY: the domain and the queues are alive, and are of one context.
        let created = crate::memory::with_locked_memory(|| unsafe {
            match self.extended == ExtendedVerbs::default() {
                true => sys::pointer(|| sys::ibv_create_qp(domain, &mut raw)),
                false => self.extended.create(self.domain.context(), domain, &mut raw),
            }
        })?;
        Ok((created, raw.cap))
    }

    /// Providers' error numbers do not tell a missing transport from sizes that are too large, so this tries smaller queue
    /// pairs. A device's stated depth may hold only for its smallest requests: mlx5 states 32,768, and takes 8,192 on RC.
    #[cold]
    fn explain(&self, queues: [&CompletionQueue; 2], capacities: &Capacities, errno: Errno) -> Error {
        if errno == Errno::EOPNOTSUPP && self.extended != ExtendedVerbs::default() {
            return self.extended.unknown_to_provider(self.domain.context()).caused_by(errno);
        }
        let smallest = Capacities {
            send_depth: 1,
            receive_depth: 1,
            send_segments: 1,
            receive_segments: 1,
            inline_len: 0,
        };
        let fits = |capacities: &Capacities| {
            self.create(queues, capacities).is_ok_and(|(raw, _)| {
                // SAFETY: it was just created, and nobody else has it.
                destroyed("queue pair", sys::returned(unsafe { sys::ibv_destroy_qp(raw.as_ptr()) }));
                true
            })
        };
        let context = self.domain.context();
        let step = format_args!("create a queue pair with transport {}", T::NAME);
        if !matches!(errno, Errno::EINVAL | Errno::UnknownErrno) {
            return context.refused_to_pin(step, errno);
        }
        if !fits(&smallest) {
            return context.lacks(step).caused_by(errno);
        }
        let Capacities { send_depth, send_segments, inline_len, .. } = *capacities;
        let mut depths = (0..send_depth.next_power_of_two().ilog2()).rev().map(|power| 1 << power);
        let deepest = depths.find(|&send_depth| fits(&Capacities { send_depth, ..*capacities }));
        let message = format_args!(
            "cannot {step} on {}: it cannot hold {send_depth} sends of {send_segments} segments and {inline_len} \
             inline bytes; ask for less{}",
            context.name(),
            deepest.map(|depth| format!(", such as a send depth of {depth}")).unwrap_or_default()
        );
        context.error(ErrorKind::LimitExceeded, message).caused_by(errno)
    }
}

/// The rings rest on the rules of InfiniBand and iWARP. EFA's provider lets requests complete in any order.
fn check_family(transport: &str, name: &str, device: &DeviceAttributes) -> Result<()> {
    let cause = match (device.infiniband_transport, device.iwarp_transport) {
        (true, _) => return Ok(()),
        (_, true) if transport == Rc::NAME => return Ok(()),
        (_, true) => "it is unsupported on iWARP, which has only RC",
        _ => "EFA and usNIC are unsupported; use InfiniBand, RoCE or iWARP",
    };
    let message = format_args!("cannot create a queue pair with transport {transport} on {name}: {cause}");
    Err(Error::new(ErrorKind::Unsupported, message))
}

fn lacking_opcodes(context: &Context) -> u16 {
    use sys::ibv_wr_opcode::{IBV_WR_LOCAL_INV, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND_WITH_IMM};
    let device = context.attributes();
    let no_immediates = u16::from(!context.quirks().carries_immediates());
    // Soft-iWARP's provider would drop such a request from the middle of a chain, and report success.
    let no_invalidation = u16::from(device.iwarp_transport && !device.type_2_windows);
    no_immediates << IBV_WR_SEND_WITH_IMM
        | no_immediates << IBV_WR_RDMA_WRITE_WITH_IMM
        | no_invalidation << IBV_WR_LOCAL_INV
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn efa_is_refused_by_name() {
        let error = check_family("RC", "efa_0", &DeviceAttributes::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("transport RC on efa_0: EFA and usNIC are unsupported"));
    }
}
