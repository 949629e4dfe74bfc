//! Learning the administrator's class from the kernel's connection manager.
//!
//! The kernel shows its default class only to root, and its map from classes to levels to nobody. But it applies both to
//! any route, so this resolves one from an address to itself, which sends no packet. It speaks the kernel's own interface,
//! of `rdma_user_cm.h`, because librdmacm would open the device a second time and keep it open for good.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::slice;

use nix::errno::Errno;
use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use crate::sys::{self, rdma_cm_event_type as event};
use crate::values::ServiceLevel;

const CREATE_ID: u32 = 0;
const RESOLVE_IP: u32 = 3;
const RESOLVE_ROUTE: u32 = 4;
const QUERY_ROUTE: u32 = 5;
const GET_EVENT: u32 = 12;
const SET_OPTION: u32 = 14;

const MILLISECONDS: [u8; 4] = 2_000_u32.to_ne_bytes();

/// Room for the longest answer.
type Answer = [u8; 512];

/// The class and the service level of traffic from `address`, which asks for `class` or for none.
pub(super) fn route_to_itself(address: SocketAddr, class: Option<u8>) -> Result<(u8, ServiceLevel), Errno> {
    // Closing it destroys the id.
    let manager = Manager(sys::open_manager_node()?);
    let space = (sys::rdma_port_space::RDMA_PS_TCP as u16).to_ne_bytes();
    // An id whose tag is 0 gets no events.
    // SAFETY: `rdma_ucm_create_id` has the address of its answer after the tag, and no other.
    let id = unsafe { manager.ask(CREATE_ID, &[1; 8], &[&space[..], &[0; 6]].concat()) }?;
    let id = &id[..4];
    if let Some(class) = class {
        let value = (&raw const class).expose_provenance() as u64;
        let option = [sys::OPTION_LEVEL_ID, sys::OPTION_TYPE_OF_SERVICE, 1].map(i32::to_ne_bytes);
        // SAFETY: the only address in `rdma_ucm_set_option` is the value's, and the kernel reads the one byte
        // of `class` there.
        unsafe { manager.tell(SET_OPTION, &[&value.to_ne_bytes(), id, option.as_flattened()]) }?;
    }

    let storage = SockaddrStorage::from(address);
    // SAFETY: that many bytes hold the address, which has no padding.
    let mut address =
        unsafe { slice::from_raw_parts(storage.as_ptr().cast::<u8>(), storage.len() as usize) }.to_vec();
    address.resize(size_of::<nix::libc::sockaddr_in6>(), 0);
    // SAFETY: `rdma_ucm_resolve_ip` names no memory.
    unsafe { manager.tell(RESOLVE_IP, &[&address, &address, id, &MILLISECONDS]) }?;
    manager.expect(event::RDMA_CM_EVENT_ADDR_RESOLVED)?;
    // SAFETY: `rdma_ucm_resolve_route` names no memory.
    unsafe { manager.tell(RESOLVE_ROUTE, &[id, &MILLISECONDS]) }?;
    manager.expect(event::RDMA_CM_EVENT_ROUTE_RESOLVED)?;

    // SAFETY: `rdma_ucm_query` starts with the address of its answer, and has no other.
    let answer = unsafe { manager.ask(QUERY_ROUTE, &[], &[id, &[0; 4]].concat()) }?;
    // The first `ib_user_path_rec` follows the device's GUID.
    let path = &answer[8..];
    Ok((path[55], ServiceLevel(path[57] & 15)))
}

struct Manager(OwnedFd);

impl Manager {
    /// Gives a command that has these fields.
    ///
    /// # Safety
    ///
    /// The kernel follows each address that the command has among them. One for an answer must have room for an
    /// [`Answer`], and any other must be valid for what the command does there.
    unsafe fn tell(&self, command: u32, fields: &[&[u8]]) -> Result<(), Errno> {
        let fields = fields.concat();
        let lens = [fields.len() as u16, size_of::<Answer>() as u16].map(u16::to_ne_bytes);
        let message = [&command.to_ne_bytes(), lens.as_flattened(), &fields].concat();
        loop {
            match nix::unistd::write(&self.0, &message) {
                Err(Errno::EINTR) => {}
                written => return written.map(drop),
            }
        }
    }

    /// Gives a command that has the address for its answer between these fields.
    ///
    /// # Safety
    ///
    /// That is where the command has it, and the command has no other address.
    unsafe fn ask(&self, command: u32, before: &[u8], after: &[u8]) -> Result<Answer, Errno> {
        let mut answer = [0; size_of::<Answer>()];
        let address = answer.as_mut_ptr().expose_provenance() as u64;
        // SAFETY: the caller's promise. The address is exposed, and nothing else uses `answer` during the call.
        unsafe { self.tell(command, &[before, &address.to_ne_bytes(), after]) }.map(|()| answer)
    }

    /// Waits for the outcome of a step.
    fn expect(&self, wanted: u32) -> Result<(), Errno> {
        loop {
            // SAFETY: `rdma_ucm_get_event` is only the address of its answer.
            let answer = unsafe { self.ask(GET_EVENT, &[], &[]) }?;
            let words = answer.as_chunks().0;
            match (u32::from_ne_bytes(words[3]), i32::from_ne_bytes(words[4])) {
                (event::RDMA_CM_EVENT_ADDR_CHANGE, _) => {}
                (kind, 0) if kind == wanted => return Ok(()),
                (_, 0) => return Err(Errno::ENODEV),
                (_, status) => return Err(Errno::from_raw(status.wrapping_abs())),
            }
        }
    }
}
