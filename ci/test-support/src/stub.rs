//! Hooks on the data-path operations of one open context, to inject faults, imitate hardware or count.
//!
//! ```ignore
//! let stub = Stub::new(&context);
//! stub.on_post_send(|post| post.refuse_from(0, ENOMEM));
//! stub.on_poll(|poll| { /* look, or inject */ poll.forward() });
//! stub.clear();
//! ```
//!
//! Hooks run inside the library's call, so all but `on_arm`'s hold the completion queue's lock. A
//! panic in one aborts the process. Calling a hook allocates nothing.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, RwLock};
use std::{iter, ptr, slice};

use rdma_core_safe::Context;
use rdma_sys::{ibv_context, ibv_cq, ibv_qp, ibv_recv_wr, ibv_send_wr, ibv_srq, ibv_wc};

type PostFn<Queue, Request> = unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int;
type PollFn = unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int;
type ArmFn = unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int;

/// A provider's function, and the closure that stands in for it.
struct Hook<Original, Call> {
    original: Original,
    closure: Option<Closure<Call>>,
}
type Closure<Call> = Arc<dyn Fn(&mut Call) -> c_int + Send + Sync>;

impl<Original: Copy, Call> Hook<Original, Call> {
    fn replacing(entry: &mut Option<Original>, ours: Original) -> Self {
        Self { original: entry.replace(ours).expect("libibverbs fills every entry"), closure: None }
    }
}

struct Hooks {
    send: Hook<PostFn<ibv_qp, ibv_send_wr>, Post<ibv_qp, ibv_send_wr>>,
    receive: Hook<PostFn<ibv_qp, ibv_recv_wr>, Post<ibv_qp, ibv_recv_wr>>,
    shared_receive: Hook<PostFn<ibv_srq, ibv_recv_wr>, Post<ibv_srq, ibv_recv_wr>>,
    poll: Hook<PollFn, Poll>,
    arm: Hook<ArmFn, Arm>,
}

/// By the context's address. An entry outlives its stub, because the context still calls us.
static HOOKS: RwLock<BTreeMap<usize, Hooks>> = RwLock::new(BTreeMap::new());

/// The hooks of one context. Each passes calls through until it is set, and again once this drops.
pub struct Stub(Context);

macro_rules! hooks {
    ($($setter:ident $field:ident $entry:ident $call:ident$(<$($generic:ty),*>)?
        ($queue:ident: $kind:ty $(, $argument:ident: $type:ty)*);)*) => {
        $(unsafe extern "C" fn $entry($queue: *mut $kind $(, $argument: $type)*) -> c_int {
            // SAFETY: the library passes a live queue.
            let context = unsafe { (*$queue).context }.addr();
            let (original, closure) = {
                let hook = &HOOKS.read().unwrap()[&context].$field;
                (hook.original, hook.closure.clone())
            };
            let mut call = $call { original, $queue $(, $argument)* };
            match closure {
                Some(closure) => closure(&mut call),
                None => call.forward(),
            }
        })*

        impl Stub {
            /// Takes over a context, once in its life, and before another thread uses it.
            pub fn new(context: &Context) -> Self {
                // SAFETY: the context is open, and nothing else reads its table now.
                let table = unsafe { &mut (*context.as_raw().cast::<ibv_context>()).ops };
                let hooks = Hooks { $($field: Hook::replacing(&mut table.$entry, $entry)),* };
                let _stale = HOOKS.write().unwrap().insert(context.as_raw().addr(), hooks);
                Self(context.clone())
            }

            $(
            #[doc = concat!("Replaces `", stringify!($entry), "`. The closure returns what that does.")]
            pub fn $setter(&self, hook: impl Fn(&mut $call$(<$($generic),*>)?) -> c_int + Send + Sync + 'static) {
                let _old = self.with(|hooks| hooks.$field.closure.replace(Arc::new(hook)));
            }
            )*

            /// Removes every hook.
            pub fn clear(&self) {
                // Dropped outside the lock, since what they hold may call the device.
                let _old = self.with(|hooks| ($(hooks.$field.closure.take()),*));
            }

            fn with<R>(&self, change: impl FnOnce(&mut Hooks) -> R) -> R {
                change(HOOKS.write().unwrap().get_mut(&self.0.as_raw().addr()).unwrap())
            }
        }
    };
}

hooks! {
    on_post_send send post_send Post<ibv_qp, ibv_send_wr>
        (queue: ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr);
    on_post_receive receive post_recv Post<ibv_qp, ibv_recv_wr>
        (queue: ibv_qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr);
    on_post_shared_receive shared_receive post_srq_recv Post<ibv_srq, ibv_recv_wr>
        (queue: ibv_srq, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr);
    on_poll poll poll_cq Poll(queue: ibv_cq, room: c_int, out: *mut ibv_wc);
    on_arm arm req_notify_cq Arm(queue: ibv_cq, solicited_only: c_int);
}

impl Stub {
    /// Runs `step` while the device shows no completion, and then removes every hook.
    pub fn stalled<T>(&self, step: impl FnOnce() -> T) -> T {
        self.on_poll(|_| 0);
        let result = step();
        self.clear();
        result
    }
}

impl Drop for Stub {
    fn drop(&mut self) {
        self.clear();
    }
}

/// A C work request.
pub trait Linked: Sized {
    /// The next of its chain, or null.
    fn next(&self) -> *mut Self;
    /// Sets that.
    fn set_next(&mut self, next: *mut Self);
}

macro_rules! linked {
    ($($request:ty),*) => {$(
        impl Linked for $request {
            fn next(&self) -> *mut Self {
                self.next
            }
            fn set_next(&mut self, next: *mut Self) {
                self.next = next;
            }
        }
    )*};
}
linked!(ibv_send_wr, ibv_recv_wr);

/// A call that posts a chain. Return 0 without forwarding to swallow it, or an error number to fail
/// it without naming a request.
pub struct Post<Queue, Request> {
    original: PostFn<Queue, Request>,
    queue: *mut Queue,
    first: *mut Request,
    bad: *mut *mut Request,
}

impl<Queue, Request: Linked> Post<Queue, Request> {
    /// The queue, to compare with a handle's `as_raw`.
    pub fn queue(&self) -> *mut c_void {
        self.queue.cast()
    }

    /// The chain.
    pub fn requests(&self) -> impl Iterator<Item = &Request> {
        // SAFETY: the chain is valid during the call, which `self` does not outlive.
        unsafe { iter::successors(self.first.as_ref(), |request| request.next().as_ref()) }
    }

    /// Makes the real call.
    pub fn forward(&mut self) -> c_int {
        // SAFETY: these are the library's own arguments.
        unsafe { (self.original)(self.queue, self.first, self.bad) }
    }

    /// Posts the requests before `index`, and names that one as refused. A shorter chain succeeds.
    pub fn refuse_from(&mut self, index: usize, errno: c_int) -> c_int {
        if self.requests().count() <= index {
            return self.forward();
        }
        // SAFETY: the chain is longer than `index`, and its requests are ours to write during the call.
        unsafe {
            let (mut last, mut refused) = (ptr::null_mut::<Request>(), self.first);
            for _ in 0..index {
                (last, refused) = (refused, (*refused).next());
            }
            if !last.is_null() {
                (*last).set_next(ptr::null_mut());
                assert_eq!(self.forward(), 0);
                (*last).set_next(refused);
            }
            *self.bad = refused;
        }
        errno
    }
}

/// A call that polls. Return how many entries are filled, or a negative number to fail.
pub struct Poll {
    original: PollFn,
    queue: *mut ibv_cq,
    room: c_int,
    out: *mut ibv_wc,
}

impl Poll {
    /// The queue, to compare with a handle's `as_raw`.
    pub fn queue(&self) -> *mut c_void {
        self.queue.cast()
    }

    /// All the room for completions. Entries hold leftovers until they are filled.
    pub fn entries(&mut self) -> &mut [ibv_wc] {
        // SAFETY: the library passes that many initialised entries.
        unsafe { slice::from_raw_parts_mut(self.out, self.room as usize) }
    }

    /// Makes entry `index` a success with this `wr_id` and nothing else, and returns it.
    pub fn fill(&mut self, index: usize, id: u64) -> &mut ibv_wc {
        let entry = &mut self.entries()[index];
        // SAFETY: it holds only integers.
        *entry = unsafe { std::mem::zeroed() };
        entry.wr_id = id;
        entry
    }

    /// Makes the real call.
    pub fn forward(&mut self) -> c_int {
        // SAFETY: these are the library's own arguments.
        unsafe { (self.original)(self.queue, self.room, self.out) }
    }
}

/// A call that arms a completion queue. Return 0 or an error number.
pub struct Arm {
    original: ArmFn,
    queue: *mut ibv_cq,
    solicited_only: c_int,
}

impl Arm {
    /// The queue, to compare with a handle's `as_raw`.
    pub fn queue(&self) -> *mut c_void {
        self.queue.cast()
    }

    /// Makes the real call.
    pub fn forward(&mut self) -> c_int {
        // SAFETY: these are the library's own arguments.
        unsafe { (self.original)(self.queue, self.solicited_only) }
    }
}
