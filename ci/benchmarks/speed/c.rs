//! Running the loops of `baseline.c`.

use std::env;
use std::ffi::c_void;
use std::sync::LazyLock;

use libloading::Library;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rdma_async::Buffer;

use crate::ends::End;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: it is `baseline.c`, which has no initialisers.
    env::var_os("RDMA_BENCH_BASELINE").map(|path| unsafe { Library::new(path) }.unwrap())
});

pub fn is_available() -> bool {
    LIBRARY.is_some()
}

/// Mirrors `struct link` in `baseline.c`.
#[repr(C)]
pub struct Link {
    queue_pair: *mut c_void,
    completions: *mut c_void,
    address: u64,
    remote_address: u64,
    len: u32,
    key: u32,
    remote_key: u32,
    inline_len: u32,
    depth: u32,
    receives_posted: u32,
    unacknowledged: u32,
    armed: bool,
}

/// A queue pair that C drives.
pub struct Baseline {
    link: Link,
    /// Dropped before the buffer, which the device may use until then.
    _end: End,
    _buffer: Buffer,
}

impl Baseline {
    pub fn new(end: End, len: usize, depth: usize) -> Self {
        let completions = end.queue_pair.send_completions();
        fcntl(completions.channel().unwrap(), FcntlArg::F_SETFL(OFlag::empty())).unwrap();
        let mut buffer = end.pool.zeroed(2 * len).unwrap();
        let link = Link {
            queue_pair: end.queue_pair.as_raw(),
            completions: completions.as_raw(),
            address: buffer.as_mut_ptr().expose_provenance() as u64,
            remote_address: end.remote.address(),
            len: len as u32,
            key: buffer.local_key().get(),
            remote_key: end.remote.key().0,
            inline_len: end.queue_pair.capacities().inline_len as u32,
            depth: depth as u32,
            receives_posted: 0,
            unacknowledged: 0,
            armed: false,
        };
        Self { link, _end: end, _buffer: buffer }
    }

    /// Makes a workload of one of its functions.
    pub fn workload(mut self, name: &str) -> impl FnMut(u64) + use<> {
        let function = function(name);
        move |count| self.run(function, count)
    }

    pub fn call(&mut self, name: &str, count: u64) {
        self.run(function(name), count);
    }

    pub fn run(&mut self, function: Function, count: u64) {
        // SAFETY: we own the queues and the buffer that the link names, and nothing else uses them.
        unsafe { function(&mut self.link, count) }
    }
}

pub type Function = unsafe extern "C" fn(*mut Link, u64);

pub fn function(name: &str) -> Function {
    // SAFETY: every function there has this signature, and the library stays loaded.
    *unsafe { LIBRARY.as_ref().unwrap().get(name.as_bytes()) }.unwrap()
}

impl Drop for Baseline {
    fn drop(&mut self) {
        self.call("finish", 0);
    }
}
