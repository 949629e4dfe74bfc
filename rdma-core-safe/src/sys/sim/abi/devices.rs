//! Listing, opening and querying devices, and their events.

use std::ffi::{c_char, c_int, c_uint};
use std::sync::Arc;
use std::{ptr, slice};

use nix::errno::Errno;

use super::object::{Tag, acknowledge, free, own_context, tag};
use super::*;
use crate::sys::sim::constants::*;
use crate::sys::sim::events::Events;
use crate::sys::sim::packet::gid;
use crate::sys::sim::{Fabric, NicIndex, current_host};
use crate::sys::{self, ibv_async_event, ibv_context, ibv_device, ibv_device_cap_flags as capability};

const GID_TABLE_LEN: c_int = 16;
const DEFAULT_PARTITION: u16 = 0xffff;

fn text(words: &str) -> [c_char; 64] {
    std::array::from_fn(|index| words.as_bytes().get(index).map_or(0, |&byte| byte as c_char))
}

fn new_device(fabric: &Arc<Fabric>, nic: NicIndex, name: &str) -> *mut ibv_device {
    let mut device: ibv_device = sys::zeroed();
    device.node_type = IBV_NODE_CA as c_int;
    device.transport_type = sys::ibv_transport_type::IBV_TRANSPORT_IB;
    device.name = text(name);
    Tag::new(fabric.clone(), 0, nic).attach(device)
}

/// A context that only names its device, with a copy of that device that is its own.
pub(super) fn bare_context(tag: Tag, name: &str) -> *mut ibv_context {
    let device = new_device(&tag.fabric, tag.nic, name);
    let context = tag.attach(ibv_context { device, num_comp_vectors: VECTORS, ..sys::zeroed() });
    // SAFETY: it was just made.
    unsafe { own_context(context) };
    context
}

/// # Safety
///
/// `context` is from [`bare_context`], and is not used again. The world is not locked.
pub(super) unsafe fn free_context(context: *mut ibv_context) {
    // SAFETY: the caller's promise, and the device is the context's own.
    unsafe {
        free((*context).device);
        free(context);
    }
}

pub(crate) unsafe extern "C" fn ibv_get_device_list(len: *mut c_int) -> *mut *mut ibv_device {
    let Ok(host) = current_host() else { return or_null(Err(Errno::EINVAL)) };
    let world = host.fabric.lock();
    let nics = Vec::from_iter(world.devices.nics_of(host.index));
    // The newest comes first, as libibverbs lists devices that appear while the process runs.
    let devices = nics.into_iter().rev().map(|(index, nic)| new_device(&host.fabric, index, &nic.name));
    let list: Box<[_]> = devices.chain([ptr::null_mut()]).collect();
    // SAFETY: C's contract.
    unsafe { *len = list.len() as c_int - 1 };
    Box::into_raw(list).cast()
}

pub(crate) unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: C's contract. The list is a leaked box that ends with null.
    unsafe {
        let mut len = 0;
        while !(*list.add(len)).is_null() {
            free(*list.add(len));
            len += 1;
        }
        drop(Box::from_raw(ptr::slice_from_raw_parts_mut(list, len + 1)));
    }
}

pub(crate) unsafe extern "C" fn ibv_get_device_index(device: *mut ibv_device) -> c_int {
    // SAFETY: C's contract.
    unsafe { tag(device) }.nic as c_int
}

pub(crate) unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    // SAFETY: C's contract.
    let device = unsafe { tag(device) };
    or_null(Events::new().and_then(|events| {
        let mut world = device.fabric.lock();
        let handle = world.devices.new_handle();
        let nic = &mut world.devices.nics[device.nic];
        if nic.is_removed {
            return Err(Errno::ENODEV);
        }
        let context = bare_context(device.sibling(handle), &nic.name);
        // SAFETY: it was just made.
        let raw = unsafe { &mut *context };
        raw.async_fd = events.descriptor();
        // Any descriptor serves for commands, since none is ever written to it.
        raw.cmd_fd = events.descriptor();
        posting::fill(&mut raw.ops);
        nic.contexts.insert(handle, events);
        Ok(context)
    }))
}

pub(crate) unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: C's contract.
    unsafe {
        let tag = tag(context);
        tag.fabric.lock().devices.nics[tag.nic].contexts.remove(&tag.handle);
        free_context(context);
    }
    0
}

pub(crate) unsafe extern "C" fn ibv_query_device(
    context: *mut ibv_context,
    out: *mut sys::ibv_device_attr,
) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(context) };
    // SAFETY: C's contract.
    let out = unsafe { &mut *out };
    or_number(tag.command().map(|world| {
        let windows = capability::IBV_DEVICE_MEM_WINDOW | capability::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        *out = sys::ibv_device_attr {
            fw_ver: text("simulated"),
            node_guid: world.devices.nics[tag.nic].guid.to_be(),
            vendor_id: sys::SIMULATED_VENDOR,
            device_cap_flags: windows.0,
            atomic_cap: IBV_ATOMIC_HCA,
            phys_port_cnt: 1,
            max_pkeys: 1,
            max_mr_size: world.devices.nics[tag.nic].max_region_len as u64,
            max_qp: 1 << 17,
            max_qp_wr: MAX_DEPTH as c_int,
            max_sge: MAX_SEGMENTS as c_int,
            max_sge_rd: MAX_SEGMENTS as c_int,
            max_qp_rd_atom: MAX_READS.into(),
            max_qp_init_rd_atom: MAX_READS.into(),
            max_cq: 1 << 17,
            max_cqe: MAX_COMPLETIONS,
            max_pd: 1 << 17,
            max_mr: 1 << 20,
            max_mw: 1 << 20,
            max_ah: 1 << 20,
            max_srq: 1 << 17,
            max_srq_wr: MAX_DEPTH as c_int,
            max_srq_sge: MAX_SEGMENTS as c_int,
            max_mcast_grp: 1 << 13,
            ..sys::zeroed()
        };
    }))
}

pub(crate) unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut sys::_compat_ibv_port_attr,
) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(context) };
    // SAFETY: C's contract. The library passes the whole struct.
    let out = unsafe { &mut *out.cast::<sys::ibv_port_attr>() };
    or_number(require(port == 1).and(tag.command()).map(|world| {
        *out = sys::ibv_port_attr {
            state: if world.devices.nics[tag.nic].is_up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            max_mtu: IBV_MTU_4096,
            active_mtu: IBV_MTU_4096,
            gid_tbl_len: GID_TABLE_LEN,
            max_msg_sz: MAX_MESSAGE_LEN,
            pkey_tbl_len: 1,
            link_layer: sys::LINK_LAYER_ETHERNET,
            flags: sys::PORT_GRH_REQUIRED,
            ..sys::zeroed()
        };
    }))
}

pub(crate) unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    out: *mut sys::ibv_gid_entry,
    room: usize,
    _flags: u32,
    _entry_size: usize,
) -> isize {
    // SAFETY: C's contract.
    let tag = unsafe { tag(context) };
    // SAFETY: C's contract. The library's entries are of this size, and initialised.
    let out = unsafe { slice::from_raw_parts_mut(out, room) };
    let filled = tag.command().and_then(|world| {
        let nic = &world.devices.nics[tag.nic];
        require(nic.addresses.len() <= room)?;
        for ((entry, &address), gid_index) in out.iter_mut().zip(&nic.addresses).zip(0..) {
            *entry = sys::ibv_gid_entry {
                gid: sys::ibv_gid { raw: gid(address) },
                gid_index,
                port_num: 1,
                gid_type: IBV_GID_TYPE_ROCE_V2,
                ndev_ifindex: nic.interface,
            };
        }
        Ok(nic.addresses.len() as isize)
    });
    filled.unwrap_or_else(|errno| -(errno as isize))
}

pub(crate) unsafe extern "C" fn ibv_get_pkey_index(_: *mut ibv_context, port: u8, key: u16) -> c_int {
    or_minus_one(require(port == 1 && key == DEFAULT_PARTITION))
}

pub(crate) unsafe extern "C" fn ibv_get_async_event(
    context: *mut ibv_context,
    out: *mut ibv_async_event,
) -> c_int {
    // SAFETY: C's contract.
    let context = unsafe { tag(context) };
    // SAFETY: C's contract.
    let out = unsafe { &mut *out };
    let world = context.fabric.lock();
    or_minus_one(context.device_events(&world).pop().map(|event| {
        out.event_type = event.code;
        match event.object {
            Some(address) => {
                // All the pointers of the union lie in one place.
                out.element.qp = ptr::with_exposed_provenance_mut(address);
                // SAFETY: destroying the object would have discarded the event, under the lock that we hold.
                unsafe { tag(out.element.qp) }.await_acknowledgement();
            }
            None => out.element.port_num = 1,
        }
    }))
}

pub(crate) unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: C's contract. All other events concern an object, and have been counted in its tag.
    unsafe {
        if !matches!((*event).event_type, IBV_EVENT_DEVICE_FATAL | IBV_EVENT_PORT_ACTIVE | IBV_EVENT_PORT_ERR)
        {
            acknowledge((*event).element.qp, 1);
        }
    }
}

/// A fork cannot divert the writes of a device that is in the process.
pub(crate) unsafe extern "C" fn ibv_fork_init() -> c_int {
    0
}

pub(crate) unsafe extern "C" fn ibv_is_fork_initialized() -> c_uint {
    sys::IBV_FORK_UNNEEDED
}
