//! Counting a thread's instructions and atomics, by having the CPU trap after each instruction.

/// What some work executed in user space, in this library and in all that it calls.
#[derive(Clone, Copy)]
pub struct Census {
    pub instructions: u64,
    /// Read-modify-writes, those of locks included.
    pub atomics: u64,
}

#[cfg(not(target_arch = "x86_64"))]
pub fn take(_: impl FnOnce()) -> Option<Census> {
    None
}

#[cfg(target_arch = "x86_64")]
pub use x86_64::take;

#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::arch::asm;
    use std::ffi::{c_int, c_void};
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use nix::libc::{REG_RIP, siginfo_t, ucontext_t};
    use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

    use super::Census;

    static ATOMICS: AtomicU64 = AtomicU64::new(0);
    static INSTRUCTIONS: AtomicU64 = AtomicU64::new(0);

    pub fn take(work: impl FnOnce()) -> Option<Census> {
        let action = SigAction::new(SigHandler::SigAction(on_step), SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler only reads code and adds to counters, and the trap flag only calls it.
        unsafe {
            sigaction(Signal::SIGTRAP, &action).unwrap();
            asm!("pushfq", "or qword ptr [rsp], 0x100", "popfq");
            work();
            asm!("pushfq", "and qword ptr [rsp], ~0x100", "popfq");
        }
        Some(Census { instructions: INSTRUCTIONS.swap(0, Relaxed), atomics: ATOMICS.swap(0, Relaxed) })
    }

    extern "C" fn on_step(_: c_int, _: *mut siginfo_t, context: *mut c_void) {
        // SAFETY: the kernel passes the thread's context.
        let mut code =
            unsafe { (*context.cast::<ucontext_t>()).uc_mcontext.gregs[REG_RIP as usize] } as *const u8;
        // SAFETY: it is asked only for bytes of the next instruction.
        let mut next = || unsafe { (code.read(), code = code.add(1)).0 };
        let mut locked = false;
        let opcode = loop {
            match next() {
                0xf0 => locked = true,
                0x40..=0x4f | 0x66 => {}
                opcode => break opcode,
            }
        };
        // An exchange with memory is atomic without the prefix.
        if locked || (matches!(opcode, 0x86 | 0x87) && next() >> 6 != 3) {
            ATOMICS.fetch_add(1, Relaxed);
        }
        INSTRUCTIONS.fetch_add(1, Relaxed);
    }
}
