//! Making, changing and destroying queues of each kind.

use std::collections::VecDeque;
use std::ffi::{c_int, c_uint, c_void};
use std::net::{IpAddr, Ipv6Addr};
use std::ptr;
use std::sync::Arc;

use nix::errno::Errno;

use super::object::{acknowledge, free, tag};
use super::*;
use crate::sys::ibv_qp_type::{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};
use crate::sys::sim::completions::{Channel, CompletionQueue};
use crate::sys::sim::constants::IBV_QPS_RTR;
use crate::sys::sim::queue_pair::{QueuePair, Settings};
use crate::sys::sim::receives::{ReceiveQueue, SharedQueue};
use crate::sys::{self, ibv_comp_channel, ibv_context, ibv_cq, ibv_pd, ibv_qp, ibv_qp_attr, ibv_srq};

/// What a NIC pins for each entry of a queue, which counts against the limit on locked memory.
const COMPLETION_LEN: usize = 64;
const SEND_LEN: usize = 64;
const SEGMENT_LEN: usize = 16;

#[repr(C)]
struct CompletionChannelObject {
    raw: ibv_comp_channel,
    events: Arc<Channel>,
}

/// # Safety
///
/// `channel` is live during `'a`.
unsafe fn events_of<'a>(channel: *mut ibv_comp_channel) -> &'a Arc<Channel> {
    // SAFETY: the caller's promise, and every channel starts such an object.
    unsafe { &(*channel.cast::<CompletionChannelObject>()).events }
}

pub(crate) unsafe extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    // SAFETY: C's contract.
    let parent = unsafe { tag(context) };
    or_null(parent.command().and_then(|_| Channel::new()).map(|events| {
        let raw = ibv_comp_channel { context, fd: events.descriptor() };
        parent.sibling(0).attach(CompletionChannelObject { raw, events }).cast()
    }))
}

pub(crate) unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: C's contract, and every channel starts such an object.
    unsafe { free(channel.cast::<CompletionChannelObject>()) };
    0
}

pub(crate) unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    entries: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    // SAFETY: C's contract.
    let parent = unsafe { tag(context) };
    // SAFETY: C's contract.
    let events = unsafe { (!channel.is_null()).then(|| events_of(channel).clone()) };
    or_null(parent.command().and_then(|mut world| {
        require((1..=MAX_COMPLETIONS).contains(&entries) && (0..VECTORS).contains(&vector))?;
        let locked = world.devices.lock_memory(parent.nic, 0, entries as usize * COMPLETION_LEN)?;
        let handle = world.devices.new_handle();
        let raw =
            parent.sibling(handle).attach(ibv_cq { context, channel, cq_context, handle, cqe: entries });
        let queue = CompletionQueue {
            entries: VecDeque::new(),
            capacity: entries as usize,
            armed: None,
            channel: events,
            reporter: parent.reporter(&world, raw),
            locked,
            has_overrun: false,
        };
        world.devices.completion_queues.insert(handle, queue);
        Ok(raw)
    }))
}

pub(crate) unsafe extern "C" fn ibv_resize_cq(raw: *mut ibv_cq, entries: c_int) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    or_number(tag.command().and_then(|mut world| {
        let devices = &mut world.devices;
        let capacity = entries as usize;
        let held = devices.completion_queue(tag.handle).entries.len();
        require((1..=MAX_COMPLETIONS).contains(&entries) && held <= capacity)?;
        let locked = devices.lock_memory(tag.nic, 0, capacity * COMPLETION_LEN)?;
        let queue = devices.completion_queue(tag.handle);
        queue.capacity = capacity;
        let old = std::mem::replace(&mut queue.locked, locked);
        devices.unlock_memory(tag.nic, old);
        // SAFETY: C's contract, by which this call writes that field.
        unsafe { (*raw).cqe = entries };
        Ok(())
    }))
}

pub(crate) unsafe extern "C" fn ibv_destroy_cq(raw: *mut ibv_cq) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    let removed = tag.destroying().map(|mut world| {
        let queue = world.devices.completion_queues.remove(&tag.handle).expect("its C object is alive");
        world.devices.unlock_memory(tag.nic, queue.locked);
        queue.reporter.discard_unread();
        if let Some(channel) = queue.channel {
            channel.discard(|&address| address == raw.addr());
        }
    });
    // SAFETY: C's contract, and its unread events are gone.
    or_number(removed.map(|()| unsafe { free(raw) }))
}

pub(crate) unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    queue: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: C's contract. Destroying the queue would have discarded its event, under the lock that we hold.
    unsafe {
        let _world = tag(channel).fabric.lock();
        or_minus_one(events_of(channel).pop().map(|address| {
            *queue = ptr::with_exposed_provenance_mut(address);
            *cq_context = (**queue).cq_context;
            tag(*queue).await_acknowledgement();
        }))
    }
}

pub(crate) unsafe extern "C" fn ibv_ack_cq_events(queue: *mut ibv_cq, count: c_uint) {
    // SAFETY: C's contract.
    unsafe { acknowledge(queue, count) }
}

fn receives_len(depth: u32, segments: u32) -> usize {
    depth as usize * segments as usize * SEGMENT_LEN
}

pub(crate) unsafe extern "C" fn ibv_create_srq(
    domain: *mut ibv_pd,
    wanted: *mut sys::ibv_srq_init_attr,
) -> *mut ibv_srq {
    // SAFETY: C's contract.
    let parent = unsafe { tag(domain) };
    // SAFETY: C's contract.
    let sys::ibv_srq_init_attr { srq_context, attr } = unsafe { *wanted };
    or_null(parent.command().and_then(|mut world| {
        require((1..=MAX_DEPTH).contains(&attr.max_wr) && attr.max_sge <= MAX_SEGMENTS)?;
        let locked = world.devices.lock_memory(parent.nic, 0, receives_len(attr.max_wr, attr.max_sge))?;
        let handle = world.devices.new_handle();
        let raw = parent.sibling(handle).attach(ibv_srq {
            context: parent.context,
            srq_context,
            pd: domain,
            handle,
        });
        let queue = ReceiveQueue::new(attr.max_wr, attr.max_sge, parent.handle);
        let shared = SharedQueue { queue, limit: 0, reporter: parent.reporter(&world, raw), locked };
        world.devices.shared_queues.insert(handle, shared);
        Ok(raw)
    }))
}

pub(crate) unsafe extern "C" fn ibv_modify_srq(
    raw: *mut ibv_srq,
    wanted: *mut sys::ibv_srq_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    // SAFETY: C's contract.
    let limit = unsafe { (*wanted).srq_limit };
    or_number(tag.command().and_then(|mut world| {
        require(mask as u32 == sys::ibv_srq_attr_mask::IBV_SRQ_LIMIT.0)?;
        world.devices.shared_queue(tag.handle).limit = limit as usize;
        Ok(())
    }))
}

pub(crate) unsafe extern "C" fn ibv_destroy_srq(raw: *mut ibv_srq) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    let removed = tag.destroying().map(|mut world| {
        let shared = world.devices.shared_queues.remove(&tag.handle).expect("its C object is alive");
        world.devices.unlock_memory(tag.nic, shared.locked);
        shared.reporter.discard_unread();
    });
    // SAFETY: C's contract, and its unread events are gone.
    or_number(removed.map(|()| unsafe { free(raw) }))
}

/// It grants exactly what is asked, so that a program which counts on more finds out.
pub(crate) unsafe extern "C" fn ibv_create_qp(
    domain: *mut ibv_pd,
    wanted: *mut sys::ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: C's contract.
    let parent = unsafe { tag(domain) };
    // SAFETY: C's contract.
    let wanted = unsafe { *wanted };
    let sys::ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, .. } = wanted;
    // SAFETY: C's contract.
    let send_completions = unsafe { tag(send_cq).handle };
    // SAFETY: C's contract.
    let receive_completions = unsafe { tag(recv_cq).handle };
    // SAFETY: C's contract.
    let shared_queue = unsafe { (!srq.is_null()).then(|| tag(srq).handle) };
    or_null(parent.command().and_then(|mut world| {
        require(matches!(qp_type, IBV_QPT_RC | IBV_QPT_UC | IBV_QPT_UD))?;
        require(cap.max_send_wr.max(cap.max_recv_wr) <= MAX_DEPTH)?;
        require(
            cap.max_send_sge.max(cap.max_recv_sge) <= MAX_SEGMENTS && cap.max_inline_data <= MAX_INLINE_LEN,
        )?;
        let len = cap.max_send_wr as usize * SEND_LEN + receives_len(cap.max_recv_wr, cap.max_recv_sge);
        let locked = world.devices.lock_memory(parent.nic, 0, len)?;
        let handle = world.devices.new_handle();
        let qp_num = world.devices.nics[parent.nic].number_queue_pair(handle);
        let context = parent.context;
        let raw = ibv_qp {
            context,
            qp_context,
            pd: domain,
            send_cq,
            recv_cq,
            srq,
            handle,
            qp_num,
            state: 0,
            qp_type,
        };
        let raw = parent.sibling(handle).attach(raw);
        let settings = Settings {
            handle,
            number: qp_num,
            nic: parent.nic,
            domain: parent.handle,
            transport: qp_type,
            send_completions,
            receive_completions,
            shared_queue,
            capacities: cap,
            signals_all: wanted.sq_sig_all != 0,
            reporter: parent.reporter(&world, raw),
            locked,
        };
        world.queue_pairs.insert(handle, QueuePair::new(settings));
        Ok(raw)
    }))
}

/// No queue pair has the extended verbs.
pub(crate) unsafe extern "C" fn ibv_qp_to_qp_ex(_: *mut ibv_qp) -> *mut sys::extended::ibv_qp_ex {
    ptr::null_mut()
}

pub(crate) unsafe extern "C" fn ibv_modify_qp(
    raw: *mut ibv_qp,
    wanted: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    // SAFETY: C's contract.
    let wanted = unsafe { &*wanted };
    or_number(tag.command().and_then(|mut world| {
        // Reconnecting a real queue pair takes far longer than a packet does. Its last connection's packets must not
        // reach the next one unless a test has delayed them.
        if wanted.qp_state == IBV_QPS_RTR {
            world.catch_up();
        }
        let (queue_pair, devices) = world.queue_pair(tag.handle);
        queue_pair.modify(wanted, sys::ibv_qp_attr_mask(mask as u32), devices)?;
        // SAFETY: C's contract, by which this call writes that field.
        unsafe { (*raw).state = queue_pair.state() };
        Ok(())
    }))
}

pub(crate) unsafe extern "C" fn ibv_query_qp(
    raw: *mut ibv_qp,
    out: *mut ibv_qp_attr,
    _mask: c_int,
    _creation: *mut sys::ibv_qp_init_attr,
) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    // SAFETY: C's contract.
    let out = unsafe { &mut *out };
    or_number(tag.command().map(|world| *out = world.queue_pairs[&tag.handle].query()))
}

pub(crate) unsafe extern "C" fn ibv_destroy_qp(raw: *mut ibv_qp) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    // SAFETY: C's contract.
    let number = unsafe { (*raw).qp_num };
    let removed = tag.destroying().and_then(|mut world| {
        if world.devices.nics[tag.nic].attachments.iter().any(|&(_, attached)| attached == number) {
            return Err(Errno::EBUSY);
        }
        let mut queue_pair = world.queue_pairs.remove(&tag.handle).expect("its C object is alive");
        queue_pair.reset(&mut world.devices);
        queue_pair.settings.reporter.discard_unread();
        world.devices.nics[tag.nic].queue_pairs.remove(&number);
        world.devices.unlock_memory(tag.nic, queue_pair.settings.locked);
        Ok(())
    });
    // SAFETY: C's contract, and its unread events are gone.
    or_number(removed.map(|()| unsafe { free(raw) }))
}

/// # Safety
///
/// Both pointers are valid.
unsafe fn attachment(raw: *mut ibv_qp, group: *const sys::ibv_gid) -> Result<(IpAddr, u32), Errno> {
    // SAFETY: the caller's promise, and both members of the union are 16 plain bytes.
    let group = unsafe { (*group).raw };
    // SAFETY: the caller's promise.
    let transport = unsafe { (*raw).qp_type };
    // SAFETY: the caller's promise.
    let number = unsafe { (*raw).qp_num };
    let group = Ipv6Addr::from(group).to_canonical();
    require(group.is_multicast() && transport == IBV_QPT_UD).map(|()| (group, number))
}

pub(crate) unsafe extern "C" fn ibv_attach_mcast(
    raw: *mut ibv_qp,
    group: *const sys::ibv_gid,
    _: u16,
) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    // SAFETY: C's contract.
    let attachment = unsafe { attachment(raw, group) };
    or_number(tag.command().and_then(|mut world| {
        world.devices.nics[tag.nic].attachments.insert(attachment?);
        Ok(())
    }))
}

pub(crate) unsafe extern "C" fn ibv_detach_mcast(
    raw: *mut ibv_qp,
    group: *const sys::ibv_gid,
    _: u16,
) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(raw) };
    // SAFETY: C's contract.
    let attachment = unsafe { attachment(raw, group) };
    or_number(
        tag.destroying()
            .and_then(|mut world| require(world.devices.nics[tag.nic].attachments.remove(&attachment?))),
    )
}

pub(crate) unsafe extern "C" fn ibv_query_ece(_: *mut sys::ibv_qp, _: *mut sys::ibv_ece) -> c_int {
    Errno::EOPNOTSUPP as c_int
}

pub(crate) use ibv_query_ece as ibv_set_ece;
