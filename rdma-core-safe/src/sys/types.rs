//! The structs and unions that this crate passes to the libraries, or reads from them.

use std::ffi::{c_char, c_int, c_uint, c_void};

use nix::libc::{pthread_mutex_t, sockaddr_storage};

/// What `ibv_query_port` is declared to take. The headers do not define it.
#[allow(non_camel_case_types)]
pub(crate) enum _compat_ibv_port_attr {}

super::declare::types! {
    // Devices and ports.
    leading struct ibv_device {
        _obsolete: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
        _node_name: [c_char; 64],
        dev_path: [c_char; 256],
    }
    whole struct ibv_context {
        device: *mut ibv_device,
        ops: ibv_context_ops,
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        _mutex: pthread_mutex_t,
        abi_compat: *mut c_void,
    }
    /// The provider's entry points. The gaps are entries that only old programs use.
    whole struct ibv_context_ops {
        _before_windows: [usize; 7],
        alloc_mw: Option<unsafe extern "C" fn(*mut ibv_pd, c_uint) -> *mut ibv_mw>,
        bind_mw: Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_mw, *mut ibv_mw_bind) -> c_int>,
        dealloc_mw: Option<unsafe extern "C" fn(*mut ibv_mw) -> c_int>,
        _before_polling: usize,
        poll_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int>,
        req_notify_cq: Option<unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int>,
        _before_shared_receives: [usize; 7],
        post_srq_recv:
            Option<unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>,
        _before_posting: [usize; 4],
        post_send:
            Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int>,
        post_recv:
            Option<unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int>,
        _with_posted: [usize; 5],
    }
    whole struct ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: c_int,
        max_qp_wr: c_int,
        device_cap_flags: c_uint,
        max_sge: c_int,
        max_sge_rd: c_int,
        max_cq: c_int,
        max_cqe: c_int,
        max_mr: c_int,
        max_pd: c_int,
        max_qp_rd_atom: c_int,
        max_ee_rd_atom: c_int,
        max_res_rd_atom: c_int,
        max_qp_init_rd_atom: c_int,
        max_ee_init_rd_atom: c_int,
        atomic_cap: c_uint,
        max_ee: c_int,
        max_rdd: c_int,
        max_mw: c_int,
        max_raw_ipv6_qp: c_int,
        max_raw_ethy_qp: c_int,
        max_mcast_grp: c_int,
        max_mcast_qp_attach: c_int,
        max_total_mcast_qp_attach: c_int,
        max_ah: c_int,
        max_fmr: c_int,
        max_map_per_fmr: c_int,
        max_srq: c_int,
        max_srq_wr: c_int,
        max_srq_sge: c_int,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    /// Later versions add members, but the exported `ibv_query_port` never writes past `flags`.
    leading struct ibv_port_attr {
        state: c_uint,
        max_mtu: c_uint,
        active_mtu: c_uint,
        gid_tbl_len: c_int,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        port_cap_flags2: u16,
    }
    whole struct ibv_async_event { element: ibv_async_event_element_t, event_type: c_uint }
    whole union ibv_async_event_element_t {
        cq: *mut ibv_cq,
        qp: *mut ibv_qp,
        srq: *mut ibv_srq,
        port_num: c_int,
    }

    // Addresses.
    whole union ibv_gid { raw: [u8; 16], _alignment: [u64; 2] }
    whole struct ibv_gid_entry {
        gid: ibv_gid,
        gid_index: u32,
        port_num: u32,
        gid_type: u32,
        ndev_ifindex: u32,
    }
    whole struct ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    whole struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    leading struct ibv_ah { context: *mut ibv_context }

    // Memory.
    leading struct ibv_pd { context: *mut ibv_context }
    leading struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    leading struct ibv_mw { context: *mut ibv_context, pd: *mut ibv_pd, rkey: u32 }
    whole struct ibv_mw_bind_info {
        mr: *mut ibv_mr,
        addr: u64,
        length: u64,
        mw_access_flags: c_uint,
    }
    whole struct ibv_ece { vendor_id: u32, options: u32, comp_mask: u32 }
    whole struct ibv_mw_bind { wr_id: u64, send_flags: c_uint, bind_info: ibv_mw_bind_info }

    // Queues. Each stops short of its mutex, whose size differs between architectures.
    leading struct ibv_comp_channel { context: *mut ibv_context, fd: c_int }
    leading struct ibv_cq {
        context: *mut ibv_context,
        channel: *mut ibv_comp_channel,
        cq_context: *mut c_void,
        handle: u32,
        cqe: c_int,
    }
    leading struct ibv_srq {
        context: *mut ibv_context,
        srq_context: *mut c_void,
        pd: *mut ibv_pd,
        handle: u32,
    }
    whole struct ibv_srq_attr { max_wr: u32, max_sge: u32, srq_limit: u32 }
    whole struct ibv_srq_init_attr { srq_context: *mut c_void, attr: ibv_srq_attr }
    leading struct ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
        state: c_uint,
        qp_type: c_uint,
    }
    whole struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    whole struct ibv_qp_init_attr {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: c_uint,
        sq_sig_all: c_int,
    }
    whole struct ibv_qp_attr {
        qp_state: c_uint,
        cur_qp_state: c_uint,
        path_mtu: c_uint,
        path_mig_state: c_uint,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: c_uint,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }

    // Requests and completions.
    whole struct ibv_sge { addr: u64, length: u32, lkey: u32 }
    whole struct ibv_recv_wr {
        wr_id: u64,
        next: *mut ibv_recv_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
    }
    whole struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: c_int,
        opcode: c_uint,
        send_flags: c_uint,
        imm_data_invalidated_rkey_union: imm_data_invalidated_rkey_union_t,
        wr: wr_t,
        qp_type: qp_type_t,
        bind_mw_tso_union: bind_mw_tso_union_t,
    }
    whole union imm_data_invalidated_rkey_union_t { imm_data: u32, invalidated_rkey: u32 }
    whole union wr_t { rdma: rdma_t, atomic: atomic_t, ud: ud_t }
    whole struct rdma_t { remote_addr: u64, rkey: u32 }
    whole struct atomic_t { remote_addr: u64, compare_add: u64, swap: u64, rkey: u32 }
    whole struct ud_t { ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32 }
    whole union qp_type_t { xrc: xrc_t }
    whole struct xrc_t { remote_srqn: u32 }
    whole union bind_mw_tso_union_t { bind_mw: bind_mw_t, tso: tso_t }
    whole struct bind_mw_t { mw: *mut ibv_mw, rkey: u32, bind_info: ibv_mw_bind_info }
    whole struct tso_t { hdr: *mut c_void, hdr_sz: u16, mss: u16 }
    whole struct ibv_wc {
        wr_id: u64,
        status: c_uint,
        opcode: c_uint,
        vendor_err: u32,
        byte_len: u32,
        imm_data_invalidated_rkey_union: imm_data_invalidated_rkey_union_t,
        qp_num: u32,
        src_qp: u32,
        wc_flags: c_uint,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }

    // The connection manager.
    leading struct rdma_event_channel { fd: c_int }
    leading struct rdma_cm_id {
        verbs: *mut ibv_context,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        qp: *mut ibv_qp,
        route: rdma_route,
        ps: c_uint,
        port_num: u8,
    }
    whole struct rdma_route { addr: rdma_addr, _path_records: *mut c_void, num_paths: c_int }
    whole struct rdma_addr {
        src_addr_union: sockaddr_storage,
        dst_addr_union: sockaddr_storage,
        addr: addr_union_t,
    }
    whole union addr_union_t { ibaddr: rdma_ib_addr }
    whole struct rdma_ib_addr { sgid: ibv_gid, dgid: ibv_gid, pkey: u16 }
    leading struct rdma_cm_event {
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        event: c_uint,
        status: c_int,
        param: param_t,
    }
    whole union param_t { conn: rdma_conn_param, ud: rdma_ud_param }
    whole struct rdma_conn_param {
        private_data: *const c_void,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }
    whole struct rdma_ud_param {
        private_data: *const c_void,
        private_data_len: u8,
        ah_attr: ibv_ah_attr,
        qp_num: u32,
        qkey: u32,
    }
}
