//! All that differs between devices, beyond the limits that they state.
//!
//! This is the only place that knows vendors. Other code asks a question by its meaning.
//! `docs/providers.md` describes each NIC, and `docs/software-devices.md` Soft-RoCE and Soft-iWARP.

use super::attributes::DeviceAttributes;

/// Where a device departs from the specification, from [`Context::quirks`](crate::Context::quirks).
///
/// The library allows for all of it by itself. Ask in order to plan around what a device lacks. The default value
/// describes a device that follows the specification.
///
/// ```
/// let context = rdma_core_safe::Context::open()?;
/// if !context.quirks().reuses_queue_pairs() {
///     println!("reconnecting on {} takes a new queue pair", context.name());
/// }
/// # Ok::<(), rdma_core_safe::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quirks {
    has_fixed_completion_queues: bool,
    lacks_reset: bool,
    ignores_access: bool,
    reads_may_be_cut_short: bool,
    misses_late_receives: bool,
    /// All of that transport's rules follow from this.
    is_iwarp: bool,
    stalls_behind_reads: bool,
    shares_within_domain: bool,
    has_unlocked_queues: bool,
    ignores_traffic_class: bool,
    receives_by_cpu: bool,
    /// Whether the device may read an unsignalled request's memory after a later request has completed,
    /// and may complete a SEND or WRITE before an earlier READ. Only a request's own completion counts then.
    pub(crate) completes_out_of_order: bool,
    /// Whether a move to ERR stops the device for good before it returns, but leaves requests unflushed.
    pub(crate) abandons_requests_in_error: bool,
    /// Whether the server's answer reaches a client with its two READ depths in each other's place.
    pub(crate) swaps_answered_depths: bool,
    /// Whether a queue that is armed for solicited messages never hears of one.
    pub(crate) misses_solicited_events: bool,
    /// Whether the provider refuses any queue that the kernel maps at one particular offset of its file.
    pub(super) refuses_one_mapping: bool,
    /// Whether a completion queue holds fewer completions than it says, since the device adds its own.
    pub(crate) overstates_completion_queues: bool,
    /// Whether it ignores the inline flag, and so would read a borrowed payload after the post.
    pub(crate) ignores_inline_flag: bool,
    /// Whether peers can address a registration only by its real address.
    pub(crate) needs_real_addresses: bool,
    /// Whether they can use another address even for memory that is paged in on demand.
    pub(crate) translates_paged_addresses: bool,
    outlasts_keys: bool,
    /// Whether a window opens all of its memory, whatever range it was bound to.
    pub(crate) ignores_window_bounds: bool,
    /// Whether the provider has been told to leave out its locks.
    pub(crate) lacks_locks: bool,
    /// Whether a queue pair must be flushed, and its completions taken, before a RESET or a destroy.
    pub(crate) needs_flush_to_stop: bool,
    /// Whether one RESET can be undone by a flush under way, or leave old sends to run again.
    pub(crate) needs_second_reset: bool,
    /// Whether raising a queue pair's responder depth can make the kernel write beyond its table of READs.
    pub(crate) needs_fixed_responder_depth: bool,
    /// Whether the sends that SQD held start only at the next post.
    pub(crate) needs_post_to_resume: bool,
    /// Whether a queue pair that stops in the middle of a message keeps its shared receive.
    pub(crate) strands_shared_receives: bool,
    /// Whether a queue pair in ERR may raise no event when it has finished with its shared receive queue.
    pub(crate) omits_last_receive: bool,
    /// The most bytes that a window can be bound to, if there is a limit.
    pub(crate) max_window_len: Option<usize>,
}

impl Quirks {
    pub(super) fn of(device: &DeviceAttributes) -> Self {
        let quirks = Self::of_vendor(device);
        if device.iwarp_transport { quirks.on_iwarp(device) } else { quirks }
    }

    /// Adds what follows from the transport. Some vendors' NICs speak either iWARP or RoCE.
    fn on_iwarp(self, device: &DeviceAttributes) -> Self {
        // Only irdma and cxgb4 read an id's type of service.
        let ignores_traffic_class = !matches!(device.vendor_id, 0x8086 | 0x1425);
        Self { is_iwarp: true, lacks_reset: true, ignores_access: true, ignores_traffic_class, ..self }
    }

    fn of_vendor(device: &DeviceAttributes) -> Self {
        let fixed_queues = Self { has_fixed_completion_queues: true, ..Self::default() };
        match device.vendor_id {
            _ if device.is_soft_roce() => Self {
                reads_may_be_cut_short: true,
                misses_late_receives: true,
                needs_second_reset: true,
                needs_fixed_responder_depth: true,
                needs_post_to_resume: true,
                shares_within_domain: true,
                has_unlocked_queues: true,
                strands_shared_receives: true,
                ignores_window_bounds: true,
                omits_last_receive: true,
                ..Self::default()
            },
            _ if device.is_simulated() => Self { max_window_len: Some(1 << 31), ..Self::default() },
            // irdma
            0x8086 => Self { lacks_reset: true, ignores_access: true, ..Self::default() },
            // bnxt_re. Some versions can resize, but free the live queue if that fails.
            0x14e4 => Self { ignores_access: true, overstates_completion_queues: true, ..fixed_queues },
            // mlx4 and mlx5
            0x02c9 | 0x15b3 => Self {
                receives_by_cpu: true,
                translates_paged_addresses: true,
                max_window_len: Some(1 << 31),
                ..Self::default()
            },
            // hns
            0x19e5 => Self { receives_by_cpu: true, ..fixed_queues },
            // ionic
            0x1dd8 => fixed_queues,
            // qedr
            0x1077 => Self { needs_flush_to_stop: true, omits_last_receive: true, ..fixed_queues },
            // ocrdma
            0x10df | 0x19a2 => {
                Self { needs_flush_to_stop: true, ignores_inline_flag: true, ..Self::default() }
            }
            // erdma
            0x1ded => Self { lacks_reset: true, ..fixed_queues },
            // mana, whose older drivers name no vendor
            0 | 0x1414 => Self { ignores_inline_flag: true, ..fixed_queues },
            // vmw_pvrdma
            0x15ad => Self { needs_real_addresses: true, ..fixed_queues },
            // siw
            0x62_6d74 => Self {
                needs_real_addresses: true,
                outlasts_keys: true,
                has_unlocked_queues: true,
                stalls_behind_reads: true,
                completes_out_of_order: true,
                abandons_requests_in_error: true,
                swaps_answered_depths: true,
                misses_solicited_events: true,
                refuses_one_mapping: true,
                omits_last_receive: true,
                ..fixed_queues
            },
            _ => Self::default(),
        }
    }

    /// Allows for the variables with which a program turns mlx5's copying or its locks off.
    pub(super) fn in_environment(mut self, device: &DeviceAttributes) -> Self {
        let is_set = |name, value| std::env::var_os(name).is_some_and(|found| found == value);
        if matches!(device.vendor_id, 0x02c9 | 0x15b3) {
            self.receives_by_cpu &= !is_set("MLX5_SCATTER_TO_CQE", "0");
            self.lacks_locks = is_set("MLX5_SINGLE_THREADED", "1");
        }
        self
    }

    /// Whether a [`CompletionQueue`](crate::CompletionQueue) may be able to grow. If not, give it its
    /// whole capacity at the start.
    pub fn resizes_completion_queues(&self) -> bool {
        !self.has_fixed_completion_queues
    }

    /// Whether a queue pair can go back to RESET. If not, [that edge](crate::Transition::to_reset)
    /// flushes it, leaves it in ERR and is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn reuses_queue_pairs(&self) -> bool {
        !self.lacks_reset
    }

    /// Whether a queue pair's [access rights](crate::Transition::access) hold a peer back. If not, only
    /// the memory's rights do. Taking a right away is then [`Unsupported`](crate::ErrorKind::Unsupported), and so is
    /// a domain in which a queue pair withholds a right that some memory grants.
    pub fn fences_by_access(&self) -> bool {
        !self.ignores_access
    }

    /// Whether a READ that overlaps other requests can fail or stall when packets are repeated.
    #[inline]
    pub fn reads_may_be_cut_short(&self) -> bool {
        self.reads_may_be_cut_short
    }

    /// Whether a queue pair can fail without an event, and then not flush the receives posted later.
    #[inline]
    pub fn misses_late_receives(&self) -> bool {
        self.misses_late_receives
    }

    /// Whether a SEND or a WRITE can carry an immediate value. If not, posting one is
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    #[inline]
    pub fn carries_immediates(&self) -> bool {
        !self.is_iwarp
    }

    /// Whether a SEND that finds no receive is tried again. If not, it ends the connection.
    #[inline]
    pub fn retries_when_receiver_not_ready(&self) -> bool {
        !self.is_iwarp
    }

    /// Whether a SEND or a WRITE can complete before the peer has it. Its success then says only that
    /// its memory is free. A reply, or a later READ that completes, proves that it arrived.
    #[inline]
    pub fn sends_complete_before_delivery(&self) -> bool {
        self.is_iwarp
    }

    /// Whether the side that accepted a connection must send nothing until the other side has.
    #[inline]
    pub fn client_speaks_first(&self) -> bool {
        self.is_iwarp
    }

    /// Whether only the [connection manager](crate::cm) can connect a queue pair. If so, queue pairs are
    /// RC and have no [`Endpoint`](crate::Endpoint), and the end of a connection flushes them.
    #[inline]
    pub fn needs_connection_manager(&self) -> bool {
        self.is_iwarp
    }

    /// Whether a READ needs a destination that the peer may write to. The library then registers just
    /// those bytes for as long as the READ lasts, which is slow. A [`Region`](crate::Region) that has
    /// [`REMOTE_WRITE`](crate::Access::REMOTE_WRITE) needs no such step.
    #[inline]
    pub fn registers_read_destinations(&self) -> bool {
        self.is_iwarp
    }

    /// Whether the device answers none of the peer's READs while a request of its own waits for READs:
    /// one that is fenced, or a READ beyond the initiator depth. Two peers that both post such a request
    /// can wait for each other for ever.
    #[inline]
    pub fn stalls_behind_reads(&self) -> bool {
        self.stalls_behind_reads
    }

    /// Whether a shared receive queue serves only the queue pairs of its own protection domain.
    pub fn shares_within_domain(&self) -> bool {
        self.shares_within_domain
    }

    /// Whether it can put its packets in a [class](crate::Qos::class). If not, asking for one is
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn marks_traffic_class(&self) -> bool {
        !self.ignores_traffic_class
    }

    /// Whether the provider copies small messages to their receives with the CPU. If so, receiving into memory that the CPU
    /// may be unable to reach is [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn receives_by_cpu(&self) -> bool {
        self.receives_by_cpu
    }

    /// Whether it may go on using memory's pages after their key is gone or their queue pair has stopped. A region of heap
    /// memory that such a device will use must be made for that device first, which then gets a copy.
    pub fn outlasts_keys(&self) -> bool {
        self.outlasts_keys
    }

    /// Whether its queues count against the limit on locked memory, as they do on a NIC.
    pub fn locks_queues(&self) -> bool {
        !self.has_unlocked_queues
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_device_gets_a_work_around_for_soft_roce() {
        let work_arounds = |vendor_id| {
            let quirks = Quirks::of(&DeviceAttributes { vendor_id, ..DeviceAttributes::default() });
            [
                quirks.reads_may_be_cut_short,
                quirks.misses_late_receives,
                quirks.needs_second_reset,
                quirks.needs_fixed_responder_depth,
                quirks.needs_post_to_resume,
                quirks.shares_within_domain,
                quirks.strands_shared_receives,
                quirks.ignores_window_bounds,
            ]
        };
        assert_eq!(work_arounds(0xff_ffff), [true; 8]);
        assert!((0..=0xffff).all(|vendor| work_arounds(vendor) == [false; 8]));
    }

    #[test]
    fn the_rules_of_iwarp_follow_the_transport_and_the_faults_of_its_software_device_do_not() {
        let of = |vendor_id, iwarp_transport| {
            let quirks = Quirks::of(&DeviceAttributes { vendor_id, iwarp_transport, ..Default::default() });
            let rules = [
                !quirks.carries_immediates(),
                !quirks.retries_when_receiver_not_ready(),
                quirks.sends_complete_before_delivery(),
                quirks.client_speaks_first(),
                quirks.needs_connection_manager(),
                quirks.registers_read_destinations(),
            ];
            let faults = [
                quirks.stalls_behind_reads,
                quirks.completes_out_of_order,
                quirks.abandons_requests_in_error,
                quirks.swaps_answered_depths,
                quirks.misses_solicited_events,
                quirks.refuses_one_mapping,
                quirks.outlasts_keys,
            ];
            (rules, faults)
        };
        assert_eq!(of(0x62_6d74, true), ([true; 6], [true; 7]));
        for vendor in 0..=0xffff {
            assert_eq!(of(vendor, true), ([true; 6], [false; 7]));
            assert_eq!(of(vendor, false), ([false; 6], [false; 7]));
        }
    }
}
