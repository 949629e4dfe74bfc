//! Posting one 64-byte WRITE and polling its completion, in C, in each of our forms and with `sideway`.
//!
//! The device works between the two steps, while the clock is stopped. So a figure is the cost of the library,
//! the provider and the doorbell.

use std::ffi::{CString, c_char, c_void};
use std::time::{Duration, Instant};
use std::{array, env, thread};

use libloading::Library;
use nix::libc;
use rdma_async::verbs::raw::{self, Segment, SendRequest};
use rdma_async::verbs::transport::Rc;
use rdma_async::verbs::{CompletionQueue, OwnedCompletionQueue, QueuePairBuilder, Request, Transition};
use rdma_async::{Access, Resources};

use crate::c::{self, Baseline};
use crate::ends::{DEPTH, End, SMALL, Target};
use crate::harness::Harness;

const SAMPLES: usize = 201;
/// Far longer than a device needs for the WRITE.
const PAUSE: Duration = Duration::from_millis(1);

pub fn run(harness: &mut Harness) {
    if c::is_available() {
        harness.other("post_and_poll/c", in_c);
    }
    harness.other("post_and_poll/raw", raw);
    harness.other("post_and_poll/owned", owned);
    harness.other("post_and_poll/shared", shared);
    if let Some(path) = env::var_os("RDMA_BENCH_SIDEWAY") {
        // SAFETY: it is `ci/sideway`, whose initialisers only load rdma-core. It is never unloaded.
        let library = Box::leak(Box::new(unsafe { Library::new(path) }.unwrap()));
        harness.other("post_and_poll/sideway_extended", || sideway(library, true));
        harness.other("post_and_poll/sideway_basic", || sideway(library, false));
    }
}

/// The median time of the two steps together, less that of reading the clock. `poll` waits for the completion.
fn measure<S>(mut state: S, mut post: impl FnMut(&mut S), mut poll: impl FnMut(&mut S)) -> f64 {
    // Soft-RoCE's doorbell wakes a kernel thread, which must not run until the post has been timed.
    set_scheduling(libc::SCHED_FIFO, 1);
    let mut samples: [_; SAMPLES] = array::from_fn(|_| {
        let posting = time(&mut || post(&mut state));
        thread::sleep(PAUSE);
        let polling = time(&mut || poll(&mut state));
        (posting + polling).saturating_sub(2 * time(&mut || {}))
    });
    set_scheduling(libc::SCHED_OTHER, 0);
    samples.sort_unstable();
    samples[SAMPLES / 2].as_nanos() as f64
}

#[inline(never)]
fn time(step: &mut dyn FnMut()) -> Duration {
    let start = Instant::now();
    step();
    start.elapsed()
}

/// Only root may do this, as in the guest. A NIC has no such thread, so there a failure does no harm.
fn set_scheduling(policy: i32, sched_priority: i32) {
    // SAFETY: the parameters are valid for the call.
    unsafe { libc::sched_setscheduler(0, policy, &libc::sched_param { sched_priority }) };
}

fn in_c() -> f64 {
    let [post, poll] = ["post_write", "poll_write"].map(c::function);
    let baseline = Baseline::new(End::to_memory(SMALL), SMALL, 1);
    measure(baseline, |baseline| baseline.run(post, 1), |baseline| baseline.run(poll, 1))
}

fn raw() -> f64 {
    let end = End::to_memory(SMALL);
    let buffer = end.pool.zeroed(SMALL).unwrap();
    let mut done: [raw::Completion; CompletionQueue::BATCH] = array::from_fn(|_| raw::Completion::default());
    let post = |(): &mut ()| {
        let segments = [Segment::new(buffer.as_ptr(), SMALL as u32, buffer.local_key())];
        // SAFETY: the data is inline, and the queue is empty.
        unsafe { end.queue_pair.post_send_raw(&mut [SendRequest::write(0, &segments, end.remote).inline()]) }
            .unwrap();
    };
    let poll = |(): &mut ()| {
        // SAFETY: only the raw path is used on this queue.
        while unsafe { end.queue_pair.send_completions().poll_raw(&mut done) }.unwrap() == 0 {}
        assert!(done[0].is_success());
    };
    measure((), post, poll)
}

fn owned() -> f64 {
    let resources = Resources::open().unwrap();
    let mut queue = OwnedCompletionQueue::new(resources.context()).unwrap();
    let builder = QueuePairBuilder::<Rc>::new(resources.domain()).send_depth(DEPTH);
    let key = queue.create_queue_pair(builder, None).unwrap();
    let end = queue.queue_pair(key).unwrap();
    end.modify(Transition::reset_to_init(resources.port(), Access::empty())).unwrap();
    let target = Target::new(&end.endpoint().unwrap(), SMALL);
    end.modify(Transition::init_to_rtr(&target.endpoint())).unwrap();
    end.modify(Transition::rtr_to_rts()).unwrap();
    let remote = target.memory.remote();
    measure(
        (queue, resources.pool().zeroed(SMALL).ok()),
        |(queue, buffer)| queue.post_send(key, Request::write(buffer.take().unwrap(), remote), 0).unwrap(),
        |(queue, buffer)| {
            while buffer.is_none() {
                queue.poll(|_, done| *buffer = done.into_result().unwrap()).unwrap();
            }
        },
    )
}

fn shared() -> f64 {
    let end = End::to_memory(SMALL);
    let mut done = Vec::new();
    measure(
        end.pool.zeroed(SMALL).ok(),
        |buffer| end.queue_pair.post_send(Request::write(buffer.take().unwrap(), end.remote), 0).unwrap(),
        |buffer| {
            while end.queue_pair.send_completions().poll(&mut done).unwrap() == 0 {}
            *buffer = done.pop().unwrap().into_result().unwrap();
        },
    )
}

/// Mirrors `Place` in `ci/sideway`.
#[repr(C)]
struct Place {
    device: *const c_char,
    port: u8,
    gid_index: u8,
}

fn sideway(library: &Library, is_extended: bool) -> f64 {
    type Open = unsafe extern "C" fn(&Place, bool) -> *mut c_void;
    type Step = unsafe extern "C" fn(*mut c_void);
    let resources = Resources::open().unwrap();
    let device = CString::new(resources.context().name()).unwrap();
    let gid_index = resources.port().gid().map_or(0, |entry| entry.index);
    let place = Place { device: device.as_ptr(), port: resources.port().number(), gid_index };
    // SAFETY: `ci/sideway` gives them these signatures. The name is a C string, and the steps are never freed.
    unsafe {
        let open = library.get::<Open>(b"sideway_open").unwrap();
        let post = library.get::<Step>(b"sideway_post").unwrap();
        let poll = library.get::<Step>(b"sideway_poll").unwrap();
        measure(open(&place, is_extended), |steps| post(*steps), |steps| poll(*steps))
    }
}
