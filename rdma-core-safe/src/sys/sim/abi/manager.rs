//! The connection manager's functions.
//!
//! As in librdmacm, an id's struct is written only when it gets an address, and destroying an id waits until the event
//! that is being read has been acknowledged.

use std::ffi::{c_int, c_uint, c_void};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{ptr, slice};

use nix::errno::Errno;
use nix::libc::sockaddr;
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use parking_lot::{Mutex, MutexGuard};

use super::devices::{bare_context, free_context};
use super::object::{Tag, free, tag};
use super::{or_minus_one, or_null, require};
use crate::sys::rdma_port_space::{RDMA_PS_TCP, RDMA_PS_UDP};
use crate::sys::sim::devices::Devices;
use crate::sys::sim::events::Events;
use crate::sys::sim::manager::{Event, EventData, EventSink, Id, Manager};
use crate::sys::sim::message::Offer;
use crate::sys::sim::packet::address_vector;
use crate::sys::sim::{Fabric, Handle, World, current_host};
use crate::sys::{self, rdma_cm_event, rdma_cm_id, rdma_conn_param, rdma_event_channel};

/// The key of every datagram service.
const QUEUE_KEY: u32 = 0x0123_4567;

/// A channel belongs to no network, so it has no tag.
#[repr(C)]
struct EventChannelObject {
    raw: rdma_event_channel,
    events: Arc<ChannelEvents>,
    /// Held by an event until it is acknowledged.
    reading: Mutex<()>,
}

/// A channel can serve the ids of several networks, so it keeps each event with the network that it came from.
type ChannelEvents = Events<(Weak<Fabric>, Event)>;

/// A channel, as the ids of one network report to it.
struct ChannelSink {
    events: Arc<ChannelEvents>,
    fabric: Weak<Fabric>,
}

impl EventSink for ChannelSink {
    fn push(&self, event: Event) {
        self.events.push((self.fabric.clone(), event));
    }

    fn discard(&self, id: Handle) {
        self.events.discard(|(fabric, event)| event.id == id && fabric.ptr_eq(&self.fabric));
    }
}

#[repr(C)]
struct EventObject<'a> {
    raw: rdma_cm_event,
    /// What `raw` points to.
    private_data: Vec<u8>,
    _reading: MutexGuard<'a, ()>,
}

/// There are no contexts of librdmacm's own to let go of, so the list is empty.
pub(crate) unsafe extern "C" fn rdma_get_devices(_: *mut c_int) -> *mut *mut sys::ibv_context {
    or_null(Err(Errno::ENODEV))
}

pub(crate) unsafe extern "C" fn rdma_free_devices(_: *mut *mut sys::ibv_context) {}

pub(crate) unsafe extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    or_null(Events::new().map(|events| {
        let raw = rdma_event_channel { fd: events.descriptor() };
        Box::into_raw(Box::new(EventChannelObject { raw, events, reading: Mutex::new(()) })).cast()
    }))
}

pub(crate) unsafe extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: C's contract, and every channel starts such a box.
    drop(unsafe { Box::from_raw(channel.cast::<EventChannelObject>()) });
}

/// Gives an id its struct.
fn attach(
    fabric: &Arc<Fabric>,
    handle: Handle,
    id: &mut Id,
    channel: *mut rdma_event_channel,
) -> *mut rdma_cm_id {
    let raw =
        Tag::new(fabric.clone(), handle, 0).attach(rdma_cm_id { channel, ps: id.space, ..sys::zeroed() });
    id.object = Some(raw.expose_provenance());
    raw
}

/// Brings an id's struct up to date.
///
/// # Safety
///
/// The id is live, and nothing else uses its device or its addresses.
unsafe fn publish(raw: *mut rdma_cm_id, world: &mut World) {
    // SAFETY: the caller's promise.
    let tag = unsafe { tag(raw) };
    let id = world.manager.id(tag.handle);
    // SAFETY: the caller's promise. Each place has room for any address.
    unsafe {
        if let Some(nic) = id.nic.filter(|_| (*raw).verbs.is_null()) {
            (*raw).verbs = bare_context(Tag::new(tag.fabric.clone(), 0, nic), &world.devices.nics[nic].name);
            (*raw).port_num = 1;
        }
        let places = [&raw mut (*raw).route.addr.src_addr_union, &raw mut (*raw).route.addr.dst_addr_union];
        for (address, place) in [id.local, id.remote].into_iter().zip(places) {
            if let Some(address) = address.map(SockaddrStorage::from) {
                ptr::copy_nonoverlapping(address.as_ptr().cast::<u8>(), place.cast(), address.len() as usize);
            }
        }
    }
}

/// Makes a call on an id.
///
/// # Safety
///
/// As for [`publish`].
unsafe fn call(
    raw: *mut rdma_cm_id,
    call: impl FnOnce(&mut Manager, Handle, &mut Devices) -> Result<(), Errno>,
) -> c_int {
    // SAFETY: the caller's promise.
    let tag = unsafe { tag(raw) };
    let result = {
        let world = &mut *tag.fabric.lock();
        let addresses = |id: &mut Id| (id.local, id.remote);
        let before = addresses(world.manager.id(tag.handle));
        let result = call(&mut world.manager, tag.handle, &mut world.devices);
        if addresses(world.manager.id(tag.handle)) != before {
            // SAFETY: the caller's promise.
            unsafe { publish(raw, world) };
        }
        result
    };
    or_minus_one(result)
}

/// # Safety
///
/// `address` is null, or a socket address.
unsafe fn socket_address(address: *mut sockaddr) -> Result<SocketAddr, Errno> {
    // SAFETY: the caller's promise.
    let storage = unsafe { SockaddrStorage::from_raw(address, None) }.ok_or(Errno::EINVAL)?;
    let v4 = storage.as_sockaddr_in().map(|&v4| v4.into());
    v4.or_else(|| storage.as_sockaddr_in6().map(|&v6| v6.into())).ok_or(Errno::EAFNOSUPPORT)
}

/// # Safety
///
/// `start` has `len` bytes, unless that is 0.
unsafe fn private_data(start: *const c_void, len: u8) -> Vec<u8> {
    // SAFETY: the caller's promise.
    if len == 0 { Vec::new() } else { unsafe { slice::from_raw_parts(start.cast(), len.into()) }.into() }
}

/// # Safety
///
/// `raw` and its private data are valid.
unsafe fn offer(raw: *mut rdma_conn_param) -> Offer {
    // SAFETY: the caller's promise.
    let raw = unsafe { *raw };
    Offer {
        // SAFETY: the caller's promise.
        private_data: unsafe { private_data(raw.private_data, raw.private_data_len) },
        queue_pair: raw.qp_num,
        sequence: 0,
        initiator_depth: raw.initiator_depth,
        responder_depth: raw.responder_resources,
        retries: raw.retry_count,
        rnr_retries: raw.rnr_retry_count,
    }
}

impl<'a> EventObject<'a> {
    fn new(
        event: Event,
        id: *mut rdma_cm_id,
        listen_id: *mut rdma_cm_id,
        reading: MutexGuard<'a, ()>,
    ) -> Self {
        let mut raw =
            rdma_cm_event { id, listen_id, event: event.code, status: event.status, ..sys::zeroed() };
        let private_data = match event.detail {
            EventData::None => Vec::new(),
            EventData::Offer(offer) => {
                // The peer's depths are given as the limits on ours.
                raw.param.conn.responder_resources = offer.initiator_depth;
                raw.param.conn.initiator_depth = offer.responder_depth;
                raw.param.conn.qp_num = offer.queue_pair;
                offer.private_data
            }
            EventData::Destination { address, traffic_class, offer } => {
                raw.param.ud.ah_attr = address_vector(address, traffic_class);
                raw.param.ud.qp_num = offer.queue_pair;
                raw.param.ud.qkey = QUEUE_KEY;
                offer.private_data
            }
        };
        // Both members of the union start with the private data, so writing one serves for either.
        raw.param.conn.private_data = private_data.as_ptr().cast();
        raw.param.conn.private_data_len = private_data.len() as u8;
        Self { raw, private_data, _reading: reading }
    }
}

pub(crate) unsafe extern "C" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_event,
) -> c_int {
    // SAFETY: C's contract, and every channel starts such an object.
    let EventChannelObject { events, reading, .. } = unsafe { &*channel.cast() };
    let reading = reading.lock();
    or_minus_one(events.pop().map(|(fabric, event)| {
        let fabric = fabric.upgrade().expect("its id, or that id's listener, keeps the network");
        let mut world = fabric.lock();
        let object = |id: &mut Id| id.object.map(ptr::with_exposed_provenance_mut);
        let listener = world.manager.take_listener(event.id);
        let listen_id = listener.and_then(|listener| object(world.manager.id(listener)));
        let id = world.manager.id(event.id);
        let raw = object(id).unwrap_or_else(|| attach(&fabric, event.id, id, channel));
        let event = EventObject::new(event, raw, listen_id.unwrap_or_default(), reading);
        // SAFETY: C's contract. Destroying the id would have discarded its event.
        unsafe {
            if listener.is_some() {
                publish(raw, &mut world);
            }
            *out = Box::into_raw(Box::new(event)).cast();
        }
    }))
}

pub(crate) unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    // SAFETY: C's contract, and every event starts such a box.
    drop(unsafe { Box::from_raw(event.cast::<EventObject<'_>>()) });
    0
}

pub(crate) unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    out: *mut *mut rdma_cm_id,
    context: *mut c_void,
    space: c_uint,
) -> c_int {
    let host = require(matches!(space, RDMA_PS_TCP | RDMA_PS_UDP)).and(current_host().or(Err(Errno::EINVAL)));
    or_minus_one(host.map(|host| {
        let world = &mut *host.fabric.lock();
        // SAFETY: C's contract, and every channel starts such an object. Nothing else has the new id yet.
        unsafe {
            let events = (*channel.cast::<EventChannelObject>()).events.clone();
            let sink = Arc::new(ChannelSink { events, fabric: Arc::downgrade(&host.fabric) });
            let handle = world.manager.create(host.index, space, sink, &mut world.devices);
            *out = attach(&host.fabric, handle, world.manager.id(handle), channel);
            (**out).context = context;
        }
    }))
}

pub(crate) unsafe extern "C" fn rdma_destroy_id(raw: *mut rdma_cm_id) -> c_int {
    // SAFETY: C's contract. Its context is its own, and the lock is released before either is freed.
    unsafe {
        {
            let _acknowledged = (*(*raw).channel.cast::<EventChannelObject>()).reading.lock();
            let world = &mut *tag(raw).fabric.lock();
            world.manager.destroy(tag(raw).handle, &mut world.devices);
        }
        if !(*raw).verbs.is_null() {
            free_context((*raw).verbs);
        }
        free(raw);
    }
    0
}

pub(crate) unsafe extern "C" fn rdma_set_option(
    raw: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: C's contract, and each value is read with the length that was given.
    unsafe {
        call(raw, |manager, handle, _| {
            let options = &mut manager.id(handle).options;
            require(level == sys::OPTION_LEVEL_ID)?;
            match (name, len) {
                (sys::OPTION_TYPE_OF_SERVICE, 1) => options.type_of_service = *value.cast(),
                (sys::OPTION_ACK_TIMEOUT, 1) => options.ack_timeout = *value.cast(),
                (sys::OPTION_REUSE_ADDRESS, 4) => options.reuses_address = *value.cast::<c_int>() != 0,
                (sys::OPTION_ONE_FAMILY, 4) => options.is_only_v6 = *value.cast::<c_int>() != 0,
                _ => return Err(Errno::EINVAL),
            }
            Ok(())
        })
    }
}

pub(crate) unsafe extern "C" fn rdma_bind_addr(raw: *mut rdma_cm_id, address: *mut sockaddr) -> c_int {
    // SAFETY: C's contract.
    unsafe { call(raw, |manager, handle, devices| manager.bind(handle, socket_address(address)?, devices)) }
}

pub(crate) unsafe extern "C" fn rdma_listen(raw: *mut rdma_cm_id, backlog: c_int) -> c_int {
    // SAFETY: C's contract.
    unsafe { call(raw, |manager, handle, devices| manager.listen(handle, backlog.max(0) as usize, devices)) }
}

pub(crate) unsafe extern "C" fn rdma_resolve_addr(
    raw: *mut rdma_cm_id,
    from: *mut sockaddr,
    to: *mut sockaddr,
    milliseconds: c_int,
) -> c_int {
    let timeout = Duration::from_millis(milliseconds.max(0) as u64);
    // SAFETY: C's contract.
    unsafe {
        call(raw, |manager, handle, devices| {
            manager.resolve_address(handle, socket_address(from).ok(), socket_address(to)?, timeout, devices)
        })
    }
}

pub(crate) unsafe extern "C" fn rdma_resolve_route(raw: *mut rdma_cm_id, _: c_int) -> c_int {
    // SAFETY: C's contract.
    unsafe { call(raw, |manager, handle, _| manager.resolve_route(handle)) }
}

pub(crate) unsafe extern "C" fn rdma_init_qp_attr(
    raw: *mut rdma_cm_id,
    out: *mut sys::ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    // SAFETY: C's contract.
    unsafe {
        call(raw, |manager, handle, devices| {
            let (attributes, bits) = manager.attributes(handle, (*out).qp_state, devices)?;
            *out = attributes;
            *mask = bits.0 as c_int;
            Ok(())
        })
    }
}

/// The device has no options to negotiate, so the library has none to set.
pub(crate) unsafe extern "C" fn rdma_set_local_ece(_: *mut rdma_cm_id, _: *mut sys::ibv_ece) -> c_int {
    or_minus_one(Err(Errno::EINVAL))
}

pub(crate) unsafe extern "C" fn rdma_get_remote_ece(_: *mut rdma_cm_id, out: *mut sys::ibv_ece) -> c_int {
    // SAFETY: C's contract.
    unsafe { *out = sys::zeroed() };
    0
}

pub(crate) unsafe extern "C" fn rdma_connect(
    raw: *mut rdma_cm_id,
    parameters: *mut rdma_conn_param,
) -> c_int {
    // SAFETY: C's contract.
    unsafe { call(raw, |manager, handle, devices| manager.connect(handle, offer(parameters), devices)) }
}

pub(crate) unsafe extern "C" fn rdma_establish(raw: *mut rdma_cm_id) -> c_int {
    // SAFETY: C's contract.
    unsafe { call(raw, Manager::establish) }
}

pub(crate) unsafe extern "C" fn rdma_accept(raw: *mut rdma_cm_id, parameters: *mut rdma_conn_param) -> c_int {
    // SAFETY: C's contract.
    unsafe { call(raw, |manager, handle, devices| manager.accept(handle, offer(parameters), devices)) }
}

pub(crate) unsafe extern "C" fn rdma_reject(raw: *mut rdma_cm_id, reason: *const c_void, len: u8) -> c_int {
    // SAFETY: C's contract.
    unsafe {
        call(raw, |manager, handle, devices| manager.reject(handle, private_data(reason, len), devices))
    }
}

pub(crate) unsafe extern "C" fn rdma_disconnect(raw: *mut rdma_cm_id) -> c_int {
    // SAFETY: C's contract.
    unsafe { call(raw, Manager::disconnect) }
}

pub(crate) unsafe extern "C" fn rdma_join_multicast(
    raw: *mut rdma_cm_id,
    group: *mut sockaddr,
    _: *mut c_void,
) -> c_int {
    // SAFETY: C's contract.
    unsafe { call(raw, |manager, handle, _| manager.join(handle, socket_address(group)?.ip())) }
}

/// Joining has left nothing to undo. A group's datagrams go to the queue pairs that are attached to it.
pub(crate) unsafe extern "C" fn rdma_leave_multicast(_: *mut rdma_cm_id, _: *mut sockaddr) -> c_int {
    0
}
