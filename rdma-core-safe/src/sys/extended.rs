//! The declarations of the extended verbs.

use std::ffi::{c_int, c_uint, c_void};

use nix::libc::{pthread_cond_t, pthread_mutex_t, timespec};

use super::{ibv_comp_channel, ibv_context, ibv_cq, ibv_pd, ibv_qp, ibv_qp_cap, ibv_srq};

super::declare::constants! {
    const IBV_ODP_SUPPORT = 1 << 0;
    const IBV_ODP_SUPPORT_IMPLICIT = 1 << 1;
    const IBV_VALUES_MASK_RAW_CLOCK = 1 << 0;

    const IBV_CQ_INIT_ATTR_MASK_FLAGS = 1 << 0;
    const IBV_CQ_INIT_ATTR_MASK_PD = 1 << 1;
    const IBV_CREATE_CQ_ATTR_SINGLE_THREADED = 1 << 0;
    const IBV_WC_EX_WITH_BYTE_LEN = 1 << 0;
    const IBV_WC_EX_WITH_IMM = 1 << 1;
    const IBV_WC_EX_WITH_QP_NUM = 1 << 2;
    const IBV_WC_EX_WITH_SRC_QP = 1 << 3;
    const IBV_WC_EX_WITH_SLID = 1 << 4;
    const IBV_WC_EX_WITH_SL = 1 << 5;
    const IBV_WC_EX_WITH_DLID_PATH_BITS = 1 << 6;
    const IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 7;

    const IBV_QP_INIT_ATTR_PD = 1 << 0;
    const IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6;
    const IBV_QP_EX_WITH_FLUSH = 1 << 11;
    const IBV_QP_EX_WITH_ATOMIC_WRITE = 1 << 12;
    const IBV_WR_FLUSH = 14;
    const IBV_WR_ATOMIC_WRITE = 15;
    const IBV_WC_FLUSH = 8;
    const IBV_WC_ATOMIC_WRITE = 9;
    const IBV_FLUSH_GLOBAL = 1 << 0;
    const IBV_FLUSH_PERSISTENT = 1 << 1;
    const IBV_FLUSH_RANGE = 0;
    const IBV_FLUSH_MR = 1;
}

super::declare::types! {
    /// The extended verbs' entry points, which lie just before an `ibv_context`. Newer ones go in front.
    trailing struct verbs_context {
        alloc_parent_domain:
            Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd>,
        dealloc_td: Option<unsafe extern "C" fn(*mut ibv_td) -> c_int>,
        alloc_td: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_td_init_attr) -> *mut ibv_td>,
        _before_the_clock: [usize; 7],
        query_rt_values: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_values_ex) -> c_int>,
        create_cq_ex:
            Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex>,
        _private: usize,
        query_device_ex: Option<
            unsafe extern "C" fn(*mut ibv_context, *const ibv_query_device_ex_input, *mut ibv_device_attr_ex, usize) -> c_int
        >,
        _before_queue_pairs: [usize; 5],
        create_qp_ex: Option<unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp>,
        _before_the_size: [usize; 5],
        sz: usize,
    }

    // The device.
    whole struct ibv_query_device_ex_input { comp_mask: u32 }
    /// The call is told this size, and fills no more.
    leading struct ibv_device_attr_ex {
        _classic: [u64; 29],
        comp_mask: u32,
        odp_caps: ibv_odp_caps,
        completion_timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
    }
    whole struct ibv_odp_caps { general_caps: u64, per_transport_caps: per_transport_caps_t }
    whole struct per_transport_caps_t { rc_odp_caps: u32, uc_odp_caps: u32, ud_odp_caps: u32 }
    whole struct ibv_values_ex { comp_mask: u32, raw_clock: timespec }

    // Thread domains. In each struct with a `comp_mask`, that says which of the later members may be read.
    leading struct ibv_td { context: *mut ibv_context }
    leading struct ibv_td_init_attr { comp_mask: u32 }
    leading struct ibv_parent_domain_init_attr {
        pd: *mut ibv_pd,
        td: *mut ibv_td,
        comp_mask: u32,
        _allocator: [usize; 3],
    }

    // Completion queues.
    leading struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }
    leading struct ibv_poll_cq_attr { comp_mask: u32 }
    /// It starts as an `ibv_cq` does.
    leading struct ibv_cq_ex {
        _pointers: [usize; 3],
        _numbers: [u32; 2],
        _mutex: pthread_mutex_t,
        _condition: pthread_cond_t,
        _events: [u32; 2],
        comp_mask: u32,
        status: c_uint,
        wr_id: u64,
        start_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex, *mut ibv_poll_cq_attr) -> c_int>,
        next_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> c_int>,
        end_poll: Option<unsafe extern "C" fn(*mut ibv_cq_ex)>,
        read_opcode: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> c_uint>,
        read_vendor_err: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_byte_len: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_imm_data: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_qp_num: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_src_qp: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_wc_flags: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> c_uint>,
        read_slid: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u32>,
        read_sl: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u8>,
        read_dlid_path_bits: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u8>,
        read_completion_ts: Option<unsafe extern "C" fn(*mut ibv_cq_ex) -> u64>,
    }

    // Queue pairs.
    leading struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        _other_transports: [u64; 7],
        send_ops_flags: u64,
    }
    /// It starts with an `ibv_qp`. Before rdma-core 45 it ends short of `wr_flush`, so make no reference to it.
    leading struct ibv_qp_ex {
        _pointers: [usize; 6],
        _numbers: [u32; 4],
        _mutex: pthread_mutex_t,
        _condition: pthread_cond_t,
        _events: u32,
        comp_mask: u64,
        wr_id: u64,
        wr_flags: c_uint,
        _classic_verbs_and_payloads: [usize; 17],
        wr_start: Option<unsafe extern "C" fn(*mut ibv_qp_ex)>,
        wr_complete: Option<unsafe extern "C" fn(*mut ibv_qp_ex) -> c_int>,
        _abort: usize,
        wr_atomic_write: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, *const c_void)>,
        wr_flush: Option<unsafe extern "C" fn(*mut ibv_qp_ex, u32, u64, usize, u8, u8)>,
    }
}
