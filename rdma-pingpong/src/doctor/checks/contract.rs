//! What the libraries' contract needs of the device.

use std::convert::identity;

use futures::future::join_all;
use futures::join;
use rdma_async::{Access, Region, Result};

use super::data::{LONG, expect_contents, expect_region, sample, wrong};
use super::target::Target;

/// A key has 8 bits that a device varies, so one that reuses its place has repeated the key by then.
const REGISTRATIONS: usize = 300;

/// Registers the same memory again until it has the revoked key, if the device ever repeats it, and then uses the old descriptor.
pub(super) async fn revoked_descriptor(target: &Target) -> Result<()> {
    let (near, far) = target.pair(identity).await?;
    let expose = |buffer| far.resources().expose(buffer, Access::REMOTE_WRITE | Access::REMOTE_READ);
    let mut memory = expose(far.pool().zeroed(64)?)?;
    let revoked = memory.remote();
    near.write(&sample(64), revoked).await?;
    near.read(near.pool().zeroed(64)?, revoked).await?;
    for _ in 0..REGISTRATIONS {
        memory = expose(memory.revoke()?)?;
        if memory.remote().key() == revoked.key() {
            break;
        }
    }
    // On iWARP a WRITE succeeds once it has left, so only what follows shows its refusal.
    let buffer = near.pool().zeroed(64)?;
    if near.write(&[0; 64], revoked).await.is_ok() && near.read(buffer, memory.remote()).await.is_ok() {
        return Err(wrong("a WRITE with a revoked descriptor succeeded"));
    }
    expect_contents(&memory, &sample(64))
}

/// Fences one end in a stream of WRITEs, clears its memory, and waits until the writer has given up.
pub(super) async fn fence(target: &Target) -> Result<()> {
    let (near, far) = target.pair(identity).await?;
    let source = Region::from_vec(near.resources().domain(), sample(LONG), Access::empty())?;
    let memory = Region::anonymous(far.resources().domain(), LONG, Access::REMOTE_WRITE)?;
    let stream = || async { while near.write(&source, memory.remote()).await.is_ok() {} };
    let cut = async {
        // This arrives behind the first WRITEs.
        near.send(b"under way").await?;
        far.recv().await?;
        expect_region(&memory, &sample(LONG))?;
        far.fence().await?;
        memory.write_at(&[0; LONG], 0)
    };
    let cut = async {
        let outcome = cut.await;
        // Without the fence, the stream would never end.
        if outcome.is_err() { near.fence().await.and(outcome) } else { outcome }
    };
    join!(join_all((0..8).map(|_| stream())), cut).1?;
    expect_region(&memory, &[0; LONG])
}
