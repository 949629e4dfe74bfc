//! Keeping a queue pair's rights on a device that [ignores them](crate::Quirks::fences_by_access).
//!
//! There only the memory's rights hold a peer back. So a domain may have queue pairs that withhold a right, or
//! memory that grants it, but never both. Whichever comes second is refused.

use super::access::Access;
use crate::device::ProtectionDomain;
use crate::error::{ErrorKind, Result};

/// The rights, in the order in which a domain counts them.
const RIGHTS: [(Access, &str); 3] = [
    (Access::REMOTE_WRITE, "REMOTE_WRITE"),
    (Access::REMOTE_READ, "REMOTE_READ"),
    (Access::REMOTE_ATOMIC, "REMOTE_ATOMIC"),
];

/// A registration's grant of some rights, or a queue pair's withholding of them. It ends when it is dropped.
#[derive(Debug)]
pub(crate) struct Claim {
    domain: ProtectionDomain,
    rights: Access,
    /// What it adds to the domain's count of each of those: 1 for a grant, and -1 otherwise.
    weight: isize,
}

impl Claim {
    /// For memory that is registered with `access`. A window on it could grant any right.
    pub(crate) fn grant(domain: &ProtectionDomain, access: Access) -> Result<Option<Self>> {
        Self::new(domain, if access.contains(Access::BIND_WINDOW) { Access::REMOTE } else { access }, 1)
    }

    pub(crate) fn withhold(domain: &ProtectionDomain, rights: Access) -> Result<Option<Self>> {
        Self::new(domain, rights, -1)
    }

    fn new(domain: &ProtectionDomain, rights: Access, weight: isize) -> Result<Option<Self>> {
        let context = domain.context();
        // In a forked child the lock of the counts may be held for good.
        context.process().check()?;
        if context.quirks().fences_by_access() {
            return Ok(None);
        }
        let rights = rights.within(context.attributes());
        let mut counts = domain.claims();
        let opposed = places(rights).find(|&place| counts[place] * weight < 0);
        if let Some(place) = opposed {
            let message = format_args!(
                "a queue pair that withholds {} cannot share a domain with memory that grants it: {} ignores a \
                 queue pair's rights; give the queue pair that right, or put the memory in another domain",
                RIGHTS[place].1,
                context.name()
            );
            return Err(context.error(ErrorKind::Unsupported, message));
        }
        for place in places(rights) {
            counts[place] += weight;
        }
        Ok(Some(Self { domain: domain.clone(), rights, weight }))
    }

    /// Whether any memory grants one of `rights`, on a device that has claims.
    pub(crate) fn is_granted(domain: &ProtectionDomain, rights: Access) -> bool {
        let counts = domain.claims();
        places(rights).any(|place| counts[place] > 0)
    }
}

fn places(rights: Access) -> impl Iterator<Item = usize> {
    (0..RIGHTS.len()).filter(move |&place| rights.contains(RIGHTS[place].0))
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.domain.context().process().is_current() {
            let mut counts = self.domain.claims();
            for place in places(self.rights) {
                counts[place] -= self.weight;
            }
        }
    }
}
