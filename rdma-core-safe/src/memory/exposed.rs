//! Buffers that a peer may access.

use std::ops::Deref;

use super::access::Access;
use super::buffer::Buffer;
use super::region::Region;
use super::remote::RemoteRegion;
use crate::device::ProtectionDomain;
use crate::error::{Error, Failed, Result};

/// A [`Region`] whose owner is a buffer. Its key covers exactly the buffer's selected bytes.
///
/// A peer can write at any moment, whatever it has promised, so the bytes are only ever copied in
/// and out. Revoking or dropping it removes the key before the memory is used again.
///
/// ```
/// # use rdma_core_safe::*;
/// # let domain = ProtectionDomain::new(&Context::open()?)?;
/// # let pool = BufferPool::new(&domain);
/// let exposed = Exposed::new(&domain, pool.zeroed(4096)?, Access::REMOTE_READ)?;
/// exposed.write_at(b"hello", 8)?;
/// let for_the_peer = exposed.remote().to_bytes();
/// let buffer = exposed.revoke()?;
/// assert_eq!(&buffer[8..13], b"hello");
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Exposed(Region);

impl Exposed {
    /// Opens `buffer` to the peers of every queue pair in `domain` that learn or guess its key.
    ///
    /// The buffer may be from any domain, but may not be a chain. This registers memory, which is a system call.
    #[doc(alias = "ibv_reg_mr")]
    pub fn new(
        domain: &ProtectionDomain,
        buffer: Buffer,
        mut access: Access,
    ) -> Result<Self, Failed<Buffer>> {
        if buffer.is_chain() {
            let message =
                "cannot expose a chain of buffers, since a key covers one range; expose each segment";
            return Err(Failed::new(Error::invalid(message), buffer));
        }
        if buffer.is_relaxed_for_peers() {
            access |= Access::RELAXED_ORDERING;
        }
        Region::from_buffer(domain, buffer, access).map(Self)
    }

    /// The description to give to a peer.
    pub fn remote(&self) -> RemoteRegion {
        self.0.remote()
    }

    /// It never is.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Removes the key for good, and then gives the buffer back.
    ///
    /// Fails while a [`MemoryWindow`](crate::MemoryWindow), a request or a clone of its region has the memory.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn revoke(self) -> Result<Buffer, Failed<Self>> {
        self.0.into_owner().map_err(|failed| {
            let (error, region) = failed.into_parts();
            Failed::new(error, Self(region))
        })
    }
}

impl Deref for Exposed {
    type Target = Region;

    #[inline]
    fn deref(&self) -> &Region {
        &self.0
    }
}
