//! Noticing a READ that Soft-RoCE cut short.
//!
//! If a READ of several packets is repeated while its earlier responses still arrive, that device can
//! fail the queue pair and yet report the half-filled READ as a success. Two things give that away:
//!
//! - It fills a buffer in order, so a secret word at the buffer's end survives. That costs nothing on the wire.
//! - Whatever follows the READ is flushed. So where there is no place for a word, as in a region, the READ goes
//!   unsignalled and a second one reads its last bytes again. That has the same id, and completes for both.

use std::ptr;

use smallvec::SmallVec;

use crate::memory::Buffer;
use crate::sys;
use crate::values::Mtu;

const WORD: usize = 8;
const SIGNALLED: u32 = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;

/// How many places a request may take in the device's send queue, and in its completion queue.
pub(crate) const PLACES_WITH_PROOF: u8 = 2;

#[derive(Clone, Copy)]
pub(crate) struct Canary(u64);

impl Canary {
    pub(crate) fn new() -> Self {
        Self(fastrand::u64(..))
    }

    /// It differs for each request, since a failed READ's buffer may find its way to the peer.
    fn word(self, id: u64) -> [u8; WORD] {
        self.0.wrapping_add(id).to_ne_bytes()
    }

    /// Marks the buffer of the READ with this id, and tells whether it had a place for that.
    pub(crate) fn plant(self, id: u64, buffer: &mut Buffer) -> bool {
        place(buffer).map(|word| *word = self.word(id)).is_some()
    }

    pub(crate) fn survives(self, id: u64, buffer: &mut Buffer) -> bool {
        place(buffer).is_some_and(|word| *word == self.word(id))
    }

    /// Calls `post` with a second READ behind each that needs one. An unsignalled READ does not, since the completion
    /// that stands for it is a later request's.
    ///
    /// # Safety
    ///
    /// `first` heads a staged chain, which is ours until this returns. The device's queue has two places for each request.
    pub(crate) unsafe fn post_with_proofs(
        first: *mut sys::ibv_send_wr,
        bad: &mut *mut sys::ibv_send_wr,
        has_canary: impl Fn(u64) -> bool,
        post: impl FnOnce(&mut *mut sys::ibv_send_wr) -> i32,
    ) -> i32 {
        let mut proofs = SmallVec::<[Proof; 32]>::new();
        let mut next = first;
        // SAFETY: the caller's promise. `proofs` does not move from when its entries are linked until they are unlinked.
        unsafe {
            while let Some(request) = next.as_ref() {
                let is_exposed = request.opcode == sys::ibv_wr_opcode::IBV_WR_RDMA_READ
                    && request.send_flags & SIGNALLED != 0
                    && !has_canary(request.wr_id);
                if is_exposed {
                    proofs.extend(proof_of(next));
                }
                next = request.next;
            }
            for proof in &mut proofs {
                proof.request.sg_list = &raw mut proof.segment;
                (*proof.read).next = &raw mut proof.request;
                (*proof.read).send_flags &= !SIGNALLED;
            }
            let code = post(bad);
            for proof in &mut proofs {
                (*proof.read).next = proof.request.next;
                if *bad == &raw mut proof.request {
                    // The READ itself is queued, so no request of the caller's was refused.
                    *bad = ptr::null_mut();
                }
            }
            code
        }
    }
}

/// The last word of a READ that can take several packets, if all of that word comes in the last.
fn place(buffer: &mut Buffer) -> Option<&mut [u8; WORD]> {
    let len = buffer.chain_len();
    let packet = Mtu::MIN.bytes();
    let is_in_last_packet = len > packet && !(1..WORD).contains(&(len % packet));
    buffer.last_segment().last_chunk_mut().filter(|_| is_in_last_packet)
}

/// A second READ, and the request that it follows.
struct Proof {
    read: *mut sys::ibv_send_wr,
    request: sys::ibv_send_wr,
    segment: sys::ibv_sge,
}

/// A READ of the last word of `read`, if that can take several packets. A whole word, so that it tears none.
///
/// # Safety
///
/// `read` is a staged READ.
unsafe fn proof_of(read: *mut sys::ibv_send_wr) -> Option<Proof> {
    // SAFETY: the caller's promise.
    let (mut request, segments) =
        unsafe { (read.read(), std::slice::from_raw_parts((*read).sg_list, (*read).num_sge as usize)) };
    let len: u64 = segments.iter().map(|segment| u64::from(segment.length)).sum();
    let last = segments.last().filter(|_| len > Mtu::MIN.bytes() as u64)?;
    // SAFETY: that is a READ's member of the union.
    let end = unsafe { request.wr.rdma.remote_addr } + len;
    let length = last.length.min(((end - 1) % WORD as u64 + 1) as u32);
    request.wr.rdma.remote_addr = end - u64::from(length);
    request.num_sge = 1;
    request.send_flags = SIGNALLED;
    let segment = sys::ibv_sge { addr: last.addr + u64::from(last.length - length), length, lkey: last.lkey };
    Some(Proof { read, request, segment })
}
