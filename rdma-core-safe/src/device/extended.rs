//! What a device says of itself through the extended verbs.

use std::ptr;

use crate::sys::{self, extended as raw};

/// The kernel's bits of `device_cap_flags_ex`, for which rdma-core's headers have no names.
const FLUSH_GLOBAL: u64 = 1 << 38;
const FLUSH_PERSISTENT: u64 = 1 << 39;
const ATOMIC_WRITE: u64 = 1 << 40;

bitflags::bitflags! {
    /// The operations that may use memory that is [paged on demand](crate::Access::ON_DEMAND).
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_odp_transport_cap_bits")]
    pub struct PagedOperations: u32 {
        /// SENDs.
        const SEND = 1;
        /// Receives on a queue pair's own queue.
        const RECEIVE = 1 << 1;
        /// WRITEs.
        const WRITE = 1 << 2;
        /// READs.
        const READ = 1 << 3;
        /// Compare-and-swap and fetch-and-add.
        const ATOMIC = 1 << 4;
        /// Receives on a shared receive queue.
        const SHARED_RECEIVE = 1 << 5;
        /// Flushes.
        const FLUSH = 1 << 6;
        /// Atomic writes.
        const ATOMIC_WRITE = 1 << 7;
    }
}

/// A device's newer abilities, from [`Context::extended_attributes`](crate::Context::extended_attributes).
///
/// If the device or its provider cannot be asked for these, it has none of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[doc(alias = "ibv_device_attr_ex", alias = "ibv_query_device_ex")]
#[non_exhaustive]
pub struct ExtendedAttributes {
    /// Whether it can register memory [without pinning it](crate::Access::ON_DEMAND).
    #[doc(alias = "ODP")]
    pub on_demand_paging: bool,
    /// Whether one such registration can cover the whole address space.
    pub implicit_on_demand_paging: bool,
    /// What an RC queue pair can do with such memory.
    pub paged_rc: PagedOperations,
    /// What a UC queue pair can do with such memory.
    pub paged_uc: PagedOperations,
    /// What a UD queue pair can do with such memory.
    pub paged_ud: PagedOperations,
    /// The frequency of its [`Clock`](crate::Clock) in kHz; 0 if it has none.
    #[doc(alias = "hca_core_clock")]
    pub clock_khz: u64,
    /// The bits that a completion's [`Timestamp`](crate::Timestamp) has; 0 if it gives none.
    pub timestamp_mask: u64,
    /// Whether it has [atomic writes](crate::Request::atomic_write). Posting one also takes rdma-core 44.
    pub atomic_writes: bool,
    /// Whether it can [flush](crate::Request::flush) to global visibility. Posting one also takes rdma-core 45.
    pub global_flushes: bool,
    /// Whether it can flush to persistence.
    pub persistent_flushes: bool,
}

impl ExtendedAttributes {
    /// # Safety
    ///
    /// The context must be open.
    pub(super) unsafe fn query(context: *mut sys::ibv_context) -> Self {
        // SAFETY: the caller's promise.
        let Some(query) = unsafe { sys::extended_verbs(context) }.query_device_ex else {
            return Self::default();
        };
        let mut answer: raw::ibv_device_attr_ex = sys::zeroed();
        // SAFETY: the context is open, and `answer` is as large as we say.
        match sys::returned(unsafe {
            query(context, ptr::null(), &mut answer, size_of::<raw::ibv_device_attr_ex>())
        }) {
            Ok(()) => Self::from_raw(&answer),
            // The device is still usable, since the classic verbs need none of these attributes.
            Err(errno) => {
                tracing::debug!("cannot query a device's extended attributes: {errno}");
                Self::default()
            }
        }
    }

    fn from_raw(answer: &raw::ibv_device_attr_ex) -> Self {
        let pages = |bit: u32| answer.odp_caps.general_caps & u64::from(bit) != 0;
        let has = |bit| answer.device_cap_flags_ex & bit != 0;
        let paged = answer.odp_caps.per_transport_caps;
        Self {
            on_demand_paging: pages(raw::IBV_ODP_SUPPORT),
            implicit_on_demand_paging: pages(raw::IBV_ODP_SUPPORT_IMPLICIT),
            paged_rc: PagedOperations::from_bits_truncate(paged.rc_odp_caps),
            paged_uc: PagedOperations::from_bits_truncate(paged.uc_odp_caps),
            paged_ud: PagedOperations::from_bits_truncate(paged.ud_odp_caps),
            clock_khz: answer.hca_core_clock,
            timestamp_mask: answer.completion_timestamp_mask,
            atomic_writes: has(ATOMIC_WRITE),
            global_flushes: has(FLUSH_GLOBAL),
            persistent_flushes: has(FLUSH_PERSISTENT),
        }
    }
}
