//! The exported functions that this crate calls, each with its symbol version.
//!
//! The version matters: most verbs also exist at `IBVERBS_1.0`, with other structs. Posting, polling and
//! arming are not here, because they go through the context's own table.

use std::ffi::{c_int, c_uint, c_void};

use nix::libc::sockaddr;

use super::extended::ibv_qp_ex;
use super::types::*;

super::declare::functions! {
    mod verbs in "libibverbs.so.1" {
        c"IBVERBS_1.1" fn ibv_get_device_list(len: *mut c_int) -> *mut *mut ibv_device;
        c"IBVERBS_1.1" fn ibv_free_device_list(list: *mut *mut ibv_device);
        c"IBVERBS_1.9" fn ibv_get_device_index(device: *mut ibv_device) -> c_int;
        c"IBVERBS_1.1" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context;
        c"IBVERBS_1.1" fn ibv_close_device(context: *mut ibv_context) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_port(
            context: *mut ibv_context, port: u8, out: *mut _compat_ibv_port_attr,
        ) -> c_int;
        c"IBVERBS_1.11" fn _ibv_query_gid_table(
            context: *mut ibv_context, out: *mut ibv_gid_entry, room: usize, flags: u32, entry_size: usize,
        ) -> isize;
        c"IBVERBS_1.5" fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, key: u16) -> c_int;
        c"IBVERBS_1.1" fn ibv_get_async_event(context: *mut ibv_context, out: *mut ibv_async_event) -> c_int;
        c"IBVERBS_1.1" fn ibv_ack_async_event(event: *mut ibv_async_event);

        c"IBVERBS_1.1" fn ibv_fork_init() -> c_int;
        c"IBVERBS_1.13" fn ibv_is_fork_initialized() -> c_uint;
        c"IBVERBS_1.1" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd;
        c"IBVERBS_1.1" fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int;
        c"IBVERBS_1.8" fn ibv_reg_mr_iova2(
            domain: *mut ibv_pd, start: *mut c_void, len: usize, address: u64, access: c_uint,
        ) -> *mut ibv_mr;
        c"IBVERBS_1.12" fn ibv_reg_dmabuf_mr(
            domain: *mut ibv_pd, offset: u64, len: usize, address: u64, descriptor: c_int, access: c_int,
        ) -> *mut ibv_mr;
        c"IBVERBS_1.1" fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int;

        c"IBVERBS_1.0" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel;
        c"IBVERBS_1.0" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int;
        c"IBVERBS_1.1" fn ibv_create_cq(
            context: *mut ibv_context, entries: c_int, tag: *mut c_void, channel: *mut ibv_comp_channel,
            vector: c_int,
        ) -> *mut ibv_cq;
        c"IBVERBS_1.1" fn ibv_resize_cq(queue: *mut ibv_cq, entries: c_int) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_cq(queue: *mut ibv_cq) -> c_int;
        c"IBVERBS_1.1" fn ibv_get_cq_event(
            channel: *mut ibv_comp_channel, queue: *mut *mut ibv_cq, tag: *mut *mut c_void,
        ) -> c_int;
        c"IBVERBS_1.1" fn ibv_ack_cq_events(queue: *mut ibv_cq, count: c_uint);

        c"IBVERBS_1.1" fn ibv_create_srq(domain: *mut ibv_pd, wanted: *mut ibv_srq_init_attr) -> *mut ibv_srq;
        c"IBVERBS_1.1" fn ibv_modify_srq(queue: *mut ibv_srq, wanted: *mut ibv_srq_attr, mask: c_int) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_srq(queue: *mut ibv_srq) -> c_int;

        c"IBVERBS_1.1" fn ibv_create_qp(domain: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp;
        c"IBVERBS_1.6" fn ibv_qp_to_qp_ex(pair: *mut ibv_qp) -> *mut ibv_qp_ex;
        c"IBVERBS_1.1" fn ibv_modify_qp(pair: *mut ibv_qp, wanted: *mut ibv_qp_attr, mask: c_int) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_qp(
            pair: *mut ibv_qp, out: *mut ibv_qp_attr, mask: c_int, creation: *mut ibv_qp_init_attr,
        ) -> c_int;
        c"IBVERBS_1.10" fn ibv_query_ece(pair: *mut ibv_qp, out: *mut ibv_ece) -> c_int;
        c"IBVERBS_1.10" fn ibv_set_ece(pair: *mut ibv_qp, wanted: *mut ibv_ece) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_qp(pair: *mut ibv_qp) -> c_int;
        c"IBVERBS_1.1" fn ibv_attach_mcast(pair: *mut ibv_qp, group: *const ibv_gid, lid: u16) -> c_int;
        c"IBVERBS_1.1" fn ibv_detach_mcast(pair: *mut ibv_qp, group: *const ibv_gid, lid: u16) -> c_int;
        c"IBVERBS_1.1" fn ibv_create_ah(domain: *mut ibv_pd, path: *mut ibv_ah_attr) -> *mut ibv_ah;
        c"IBVERBS_1.1" fn ibv_destroy_ah(handle: *mut ibv_ah) -> c_int;
    }

    mod cm in "librdmacm.so.1" {
        c"RDMACM_1.0" fn rdma_get_devices(len: *mut c_int) -> *mut *mut ibv_context;
        c"RDMACM_1.0" fn rdma_free_devices(list: *mut *mut ibv_context);
        c"RDMACM_1.0" fn rdma_create_event_channel() -> *mut rdma_event_channel;
        c"RDMACM_1.0" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel);
        c"RDMACM_1.0" fn rdma_get_cm_event(channel: *mut rdma_event_channel, out: *mut *mut rdma_cm_event) -> c_int;
        c"RDMACM_1.0" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int;

        c"RDMACM_1.0" fn rdma_create_id(
            channel: *mut rdma_event_channel, out: *mut *mut rdma_cm_id, tag: *mut c_void, space: c_uint,
        ) -> c_int;
        c"RDMACM_1.0" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int;
        c"RDMACM_1.0" fn rdma_set_option(
            id: *mut rdma_cm_id, level: c_int, name: c_int, value: *mut c_void, len: usize,
        ) -> c_int;
        c"RDMACM_1.0" fn rdma_bind_addr(id: *mut rdma_cm_id, address: *mut sockaddr) -> c_int;
        c"RDMACM_1.0" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int;
        c"RDMACM_1.0" fn rdma_resolve_addr(
            id: *mut rdma_cm_id, from: *mut sockaddr, to: *mut sockaddr, milliseconds: c_int,
        ) -> c_int;
        c"RDMACM_1.0" fn rdma_resolve_route(id: *mut rdma_cm_id, milliseconds: c_int) -> c_int;
        c"RDMACM_1.2" fn rdma_init_qp_attr(id: *mut rdma_cm_id, out: *mut ibv_qp_attr, mask: *mut c_int) -> c_int;
        c"RDMACM_1.3" fn rdma_set_local_ece(id: *mut rdma_cm_id, own: *mut ibv_ece) -> c_int;
        c"RDMACM_1.3" fn rdma_get_remote_ece(id: *mut rdma_cm_id, out: *mut ibv_ece) -> c_int;
        c"RDMACM_1.0" fn rdma_connect(id: *mut rdma_cm_id, offer: *mut rdma_conn_param) -> c_int;
        c"RDMACM_1.2" fn rdma_establish(id: *mut rdma_cm_id) -> c_int;
        c"RDMACM_1.0" fn rdma_accept(id: *mut rdma_cm_id, offer: *mut rdma_conn_param) -> c_int;
        c"RDMACM_1.0" fn rdma_reject(id: *mut rdma_cm_id, reason: *const c_void, len: u8) -> c_int;
        c"RDMACM_1.0" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int;
        c"RDMACM_1.0" fn rdma_join_multicast(id: *mut rdma_cm_id, group: *mut sockaddr, tag: *mut c_void) -> c_int;
        c"RDMACM_1.0" fn rdma_leave_multicast(id: *mut rdma_cm_id, group: *mut sockaddr) -> c_int;
    }
}
