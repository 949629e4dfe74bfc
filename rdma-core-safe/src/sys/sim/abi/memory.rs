//! Protection domains, and the regions, windows and address handles in them.

use std::ffi::{c_int, c_uint, c_void};

use nix::errno::Errno;

use super::object::{free, tag};
use super::{or_null, or_number, require};
use crate::sys::ibv_mw_type::{IBV_MW_TYPE_1, IBV_MW_TYPE_2};
use crate::sys::sim::memory::{Domain, Extent};
use crate::sys::{ibv_ah, ibv_ah_attr, ibv_context, ibv_mr, ibv_mw, ibv_pd};

pub(crate) unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: C's contract.
    let parent = unsafe { tag(context) };
    or_null(parent.command().map(|mut world| {
        let handle = world.devices.new_handle();
        world.devices.domains.insert(handle, Domain::default());
        parent.sibling(handle).attach(ibv_pd { context })
    }))
}

pub(crate) unsafe extern "C" fn ibv_dealloc_pd(domain: *mut ibv_pd) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(domain) };
    let removed = tag.destroying().and_then(|mut world| {
        if !world.devices.domain(tag.handle).is_empty() {
            return Err(Errno::EBUSY);
        }
        world.devices.domains.remove(&tag.handle);
        Ok(())
    });
    // SAFETY: C's contract.
    or_number(removed.map(|()| unsafe { free(domain) }))
}

pub(crate) unsafe extern "C" fn ibv_reg_mr_iova2(
    domain: *mut ibv_pd,
    start: *mut c_void,
    len: usize,
    address: u64,
    access: c_uint,
) -> *mut ibv_mr {
    // SAFETY: C's contract.
    let parent = unsafe { tag(domain) };
    let extent = Extent { start: start.expose_provenance(), len, address, access };
    or_null(extent.pin().and_then(|()| {
        let mut world = parent.command()?;
        let devices = &mut world.devices;
        require(len <= devices.nics[parent.nic].max_region_len)?;
        let locked = devices.lock_memory(parent.nic, extent.start, len)?;
        let mut random = devices.random.fork();
        // SAFETY: it was just pinned, and by C's contract it stays mapped.
        let (lkey, rkey) = unsafe { devices.domain(parent.handle).register(extent, locked, &mut random) };
        let region =
            ibv_mr { context: parent.context, pd: domain, addr: start, length: len, handle: 0, lkey, rkey };
        // A region and a window are found by their keys, so their tags name their domain.
        Ok(parent.sibling(parent.handle).attach(region))
    }))
}

pub(crate) unsafe extern "C" fn ibv_reg_dmabuf_mr(
    _: *mut ibv_pd,
    _: u64,
    _: usize,
    _: u64,
    _: c_int,
    _: c_int,
) -> *mut ibv_mr {
    or_null(Err(Errno::EOPNOTSUPP))
}

pub(crate) unsafe extern "C" fn ibv_dereg_mr(region: *mut ibv_mr) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(region) };
    // SAFETY: C's contract.
    let key = unsafe { (*region).rkey };
    let removed = tag.destroying().and_then(|mut world| {
        let locked = world.devices.domain(tag.handle).deregister(key)?;
        world.devices.unlock_memory(tag.nic, locked);
        Ok(())
    });
    // SAFETY: C's contract.
    or_number(removed.map(|()| unsafe { free(region) }))
}

pub(super) unsafe extern "C" fn alloc_mw(domain: *mut ibv_pd, kind: c_uint) -> *mut ibv_mw {
    // SAFETY: C's contract.
    let parent = unsafe { tag(domain) };
    or_null(require(matches!(kind, IBV_MW_TYPE_1 | IBV_MW_TYPE_2)).and(parent.command()).map(|mut world| {
        let mut random = world.devices.random.fork();
        let rkey = world.devices.domain(parent.handle).add_window(kind == IBV_MW_TYPE_2, &mut random);
        parent.sibling(parent.handle).attach(ibv_mw { context: parent.context, pd: domain, rkey })
    }))
}

pub(super) unsafe extern "C" fn dealloc_mw(window: *mut ibv_mw) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(window) };
    // SAFETY: C's contract.
    let key = unsafe { (*window).rkey };
    let removed = tag.destroying().map(|mut world| world.devices.domain(tag.handle).remove_window(key));
    // SAFETY: C's contract.
    or_number(removed.map(|()| unsafe { free(window) }))
}

pub(crate) unsafe extern "C" fn ibv_create_ah(domain: *mut ibv_pd, vector: *mut ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: C's contract.
    let parent = unsafe { tag(domain) };
    // SAFETY: C's contract.
    let vector = unsafe { &*vector };
    or_null(parent.command().and_then(|mut world| {
        let path = world.devices.nics[parent.nic].path(vector)?;
        let handle = world.devices.new_handle();
        world.devices.address_handles.insert(handle, path);
        Ok(parent.sibling(handle).attach(ibv_ah { context: parent.context }))
    }))
}

pub(crate) unsafe extern "C" fn ibv_destroy_ah(handle: *mut ibv_ah) -> c_int {
    // SAFETY: C's contract.
    let tag = unsafe { tag(handle) };
    let removed = tag.destroying().map(|mut world| world.devices.address_handles.remove(&tag.handle));
    // SAFETY: C's contract.
    or_number(removed.map(|_| unsafe { free(handle) }))
}
