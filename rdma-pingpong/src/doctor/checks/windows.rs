//! Memory windows. A window's key must work while it is bound, and no longer.

use rdma_core_safe::{Access, Exposed, MemoryWindow, RemoteRegion, Request, Result, WindowKind};

use super::data::{expect, expect_contents, sample};
use super::rig::{Rig, next, run};
use super::target::Target;
use crate::wiring::End;

const LEN: usize = 64;

struct Fixture {
    rig: Rig,
    near: End,
    far: End,
    memory: Exposed,
    window: MemoryWindow,
}

impl Fixture {
    fn new(target: &Target, kind: WindowKind) -> Result<Self> {
        let rig = Rig::open(target)?;
        let ((near, far), memory) = (rig.pair()?, rig.expose(&[0; LEN], Access::BIND_WINDOW)?);
        Ok(Self { window: MemoryWindow::new(&memory, kind)?, rig, near, far, memory })
    }

    /// Binds the window at the far end, and checks that the near end can write through it.
    fn bind(&self) -> Result<RemoteRegion> {
        let Self { rig, near, far, memory, window } = self;
        memory.write_at(&[0; LEN], 0)?;
        let remote = far.bind_window(window, .., Access::REMOTE_WRITE, 0)?;
        next(far.send_completions())?;
        run(near, Request::write(rig.pool.copy_from(&sample(LEN))?, remote))?;
        rig.exchange(near, far)?;
        expect_contents(memory, &sample(LEN)).map(|()| remote)
    }

    fn expect_ended(&self, remote: RemoteRegion) -> Result<()> {
        self.rig.expect_denied(&self.near, remote)?;
        expect_contents(&self.memory, &sample(LEN))
    }
}

pub(super) fn type_1(target: &Target) -> Result<()> {
    let fixture = Fixture::new(target, WindowKind::Type1)?;
    let first = fixture.bind()?;
    fixture.bind()?;
    fixture.expect_ended(first)
}

pub(super) fn type_2(target: &Target) -> Result<()> {
    let fixture = Fixture::new(target, WindowKind::Type2)?;
    let Fixture { rig, near, far, .. } = &fixture;
    // The second bind is legal only if the owner's own invalidation took effect.
    run(far, Request::invalidate(fixture.bind()?.key()))?;
    let remote = fixture.bind()?;
    far.post_receive(rig.pool.zeroed(8)?, 0)?;
    run(near, Request::send(rig.pool.zeroed(8)?).invalidating(remote.key()))?;
    let invalidated = next(far.receive_completions())?.invalidated_key();
    expect("the key that a SEND invalidated", invalidated, Some(remote.key()))?;
    fixture.expect_ended(remote)
}
