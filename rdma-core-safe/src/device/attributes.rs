//! What a device says of itself.

use nix::errno::Errno;

use crate::sys::{self, ibv_device_cap_flags as capability};

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

/// The default for both READ depths, where the device allows it.
const READ_DEPTH: usize = 16;

/// A device's identity and limits.
///
/// Some drivers leave a limit at 0. It is then shown as the largest value that it could have, and the device itself refuses what
/// is too much. Only the READ depths, the shared receive depth and the multicast groups can really be 0.
#[derive(Clone, Debug, Default)]
#[doc(alias = "ibv_device_attr", alias = "ibv_query_device")]
#[non_exhaustive]
pub struct DeviceAttributes {
    /// The node's globally unique identifier.
    pub guid: u64,
    /// The firmware version.
    pub firmware: String,
    /// The vendor's IEEE identifier.
    pub vendor_id: u32,
    /// The vendor's part number.
    pub part_id: u32,
    /// The number of ports, which count from 1.
    pub ports: u8,
    /// The number of interrupt vectors for completion events.
    pub completion_vectors: usize,
    /// Whether it is an InfiniBand or RoCE device.
    pub infiniband_transport: bool,
    /// Whether it is an iWARP device. The library makes no queue pairs on a device that is neither.
    pub iwarp_transport: bool,
    /// Whether the device has atomic operations.
    pub atomics: bool,
    /// Whether the device has memory windows of type 1.
    pub type_1_windows: bool,
    /// Whether the device has memory windows of type 2.
    pub type_2_windows: bool,
    /// The most queue pairs.
    pub max_queue_pairs: usize,
    /// The most requests in one send or receive queue.
    pub max_queue_depth: usize,
    /// The most segments in one request.
    pub max_segments: usize,
    /// The most segments in one READ.
    pub max_read_segments: usize,
    /// The most entries in one completion queue.
    pub max_completions: usize,
    /// The most memory regions.
    pub max_regions: usize,
    /// The largest memory region, in bytes.
    pub max_region_len: u64,
    /// The most READs and atomics that one queue pair may have outstanding.
    pub max_initiator_depth: usize,
    /// The most READs and atomics that one queue pair may serve at once.
    pub max_responder_depth: usize,
    /// The most requests in one shared receive queue; 0 if the device has none.
    pub max_shared_receive_depth: usize,
    /// The most segments in one request to a shared receive queue.
    pub max_shared_receive_segments: usize,
    /// The most multicast groups.
    pub max_multicast_groups: usize,
}

impl DeviceAttributes {
    /// Whether it is Linux's software device, `rxe`, which departs from the specification in places.
    pub fn is_soft_roce(&self) -> bool {
        self.vendor_id == SOFT_ROCE_VENDOR
    }

    /// Whether it is this library's simulated device, which the feature `sim` adds.
    pub fn is_simulated(&self) -> bool {
        self.vendor_id == sys::SIMULATED_VENDOR
    }

    /// How many READs and atomics a queue pair has outstanding by default, if its peer allows: 16, or the device's limit.
    pub fn default_initiator_depth(&self) -> u8 {
        READ_DEPTH.min(self.max_initiator_depth) as u8
    }

    /// How many READs and atomics a queue pair serves at once by default: 16, or the device's limit.
    pub fn default_responder_depth(&self) -> u8 {
        READ_DEPTH.min(self.max_responder_depth) as u8
    }

    /// # Safety
    ///
    /// The context is open.
    pub(super) unsafe fn query(context: *mut sys::ibv_context) -> Result<Self, Errno> {
        let mut raw: sys::ibv_device_attr = sys::zeroed();
        // SAFETY: the caller's promise, and `raw` is valid for the call.
        sys::returned(unsafe { sys::ibv_query_device(context, &mut raw) })?;
        // SAFETY: the caller's promise, and this field never changes.
        let vectors = unsafe { (*context).num_comp_vectors };
        // SAFETY: the context keeps its device alive, and this field never changes.
        let transport = unsafe { (*(*context).device).transport_type };
        let count = |value: i32| usize::try_from(value).unwrap_or(0);
        let limit = |value: i32| count(if value > 0 { value } else { i32::MAX });
        let has = |flags: capability| raw.device_cap_flags & flags.0 != 0;
        Ok(Self {
            guid: u64::from_be(raw.node_guid),
            firmware: sys::text(&raw.fw_ver),
            vendor_id: raw.vendor_id,
            part_id: raw.vendor_part_id,
            ports: raw.phys_port_cnt,
            completion_vectors: count(vectors),
            infiniband_transport: transport == sys::ibv_transport_type::IBV_TRANSPORT_IB,
            iwarp_transport: transport == sys::ibv_transport_type::IBV_TRANSPORT_IWARP,
            atomics: raw.atomic_cap != sys::ibv_atomic_cap::IBV_ATOMIC_NONE,
            type_1_windows: has(capability::IBV_DEVICE_MEM_WINDOW),
            type_2_windows: has(capability::IBV_DEVICE_MEM_WINDOW_TYPE_2A)
                || has(capability::IBV_DEVICE_MEM_WINDOW_TYPE_2B),
            max_queue_pairs: limit(raw.max_qp),
            max_queue_depth: limit(raw.max_qp_wr),
            max_segments: limit(raw.max_sge),
            max_read_segments: limit(raw.max_sge_rd),
            max_completions: limit(raw.max_cqe),
            max_regions: limit(raw.max_mr),
            max_region_len: match raw.max_mr_size {
                // It states no limit, but keeps 16 bytes for each page in one block of the kernel's, which has at most 4 MiB.
                _ if raw.vendor_id == SOFT_ROCE_VENDOR => 1 << 30,
                0 => u64::MAX,
                stated => stated,
            },
            max_initiator_depth: count(raw.max_qp_init_rd_atom),
            max_responder_depth: count(raw.max_qp_rd_atom),
            max_shared_receive_depth: if raw.max_srq > 0 {
                limit(raw.max_srq_wr)
            } else {
                count(raw.max_srq_wr)
            },
            max_shared_receive_segments: limit(raw.max_srq_sge),
            max_multicast_groups: count(raw.max_mcast_grp),
        })
    }
}
