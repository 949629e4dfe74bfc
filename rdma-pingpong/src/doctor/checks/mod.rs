//! The checks of `--self-test`. Each moves data between two ends on one port, and compares it.
//!
//! They wait without limit, because each runs in a process that is ended when its time is up.

mod asynchronous;
mod contract;
mod data;
mod extended;
mod managed;
mod memory;
mod queues;
mod rig;
mod states;
mod target;
mod verbs;
mod windows;

use async_io::block_on;
use rdma_core_safe::Result;
use rdma_core_safe::transport::{Rc, Uc};

pub(super) use target::Target;

/// One operation of one layer.
pub(super) struct Check {
    /// The layer and the operation, as `layer/operation`. Scripts may match on it.
    pub(super) name: &'static str,
    pub(super) run: fn(&Target) -> Result<()>,
}

const fn check(name: &'static str, run: fn(&Target) -> Result<()>) -> Check {
    Check { name, run }
}

/// Simple ones come first, so that the first failure is the likeliest cause of the rest.
pub(super) const ALL: &[Check] = &[
    check("verbs/send", verbs::send::<Rc>),
    check("verbs/send-inline", verbs::send_inline),
    check("verbs/chains", verbs::chains),
    check("verbs/immediates", verbs::immediates),
    check("verbs/write", verbs::write::<Rc>),
    check("verbs/read", verbs::read),
    check("verbs/compare-and-swap", verbs::compare_and_swap),
    check("verbs/fetch-and-add", verbs::fetch_and_add),
    check("verbs/unsignalled", verbs::unsignalled),
    check("verbs/batches", verbs::batches),
    check("verbs/regions", memory::regions),
    check("verbs/single-owner", extended::single_owner),
    check("verbs/uc-send", verbs::send::<Uc>),
    check("verbs/uc-write", verbs::write::<Uc>),
    check("verbs/ud", verbs::datagrams),
    check("verbs/shared-receive-queue", queues::shared_receives),
    check("verbs/completion-queue-resize", queues::resize),
    check("verbs/completion-events", queues::events),
    check("verbs/window-type-1", windows::type_1),
    check("verbs/window-type-2", windows::type_2),
    check("verbs/error-flush", states::error_flush),
    check("verbs/reset-and-reconnect", states::reset_and_reconnect),
    check("verbs/send-queue-drain", states::send_queue_drain),
    check("verbs/access-fence", states::access_fence),
    check("async/send", |target| block_on(asynchronous::send(target))),
    check("async/chains", |target| block_on(asynchronous::chains(target))),
    check("async/write", |target| block_on(asynchronous::write(target))),
    check("async/read", |target| block_on(asynchronous::read(target))),
    check("async/atomics", |target| block_on(asynchronous::atomics(target))),
    check("async/unsignalled", |target| block_on(asynchronous::unsignalled(target))),
    check("async/pages", |target| block_on(memory::pages(target))),
    check("async/uc-send", |target| block_on(asynchronous::unreliable_send(target))),
    check("async/uc-write", |target| block_on(asynchronous::unreliable_write(target))),
    check("async/ud", |target| block_on(asynchronous::datagrams(target))),
    check("async/shared-receive-queue", |target| block_on(asynchronous::shared_receives(target))),
    check("async/sleeping", asynchronous::sleeping),
    check("contract/revoked-descriptor", |target| block_on(contract::revoked_descriptor(target))),
    check("contract/fence", |target| block_on(contract::fence(target))),
    check("extended/atomic-write", |target| block_on(extended::atomic_write(target))),
    check("extended/flush", |target| block_on(extended::flush(target))),
    check("extended/timestamps", extended::timestamps),
    check("extended/single-threaded", extended::single_threaded),
    check("extended/thread-domain", extended::thread_domain),
    check("cm/connection", |target| block_on(asynchronous::connection(target))),
    check("cm/datagram-lookup", |target| block_on(asynchronous::lookup(target))),
    check("cm/multicast", |target| block_on(asynchronous::multicast(target))),
    check("managed/small-messages", |target| block_on(managed::small_messages(target))),
    check("managed/large-messages", |target| block_on(managed::large_messages(target))),
    check("managed/leases", |target| block_on(managed::leases(target))),
    check("managed/byte-stream", |target| block_on(managed::byte_stream(target))),
    check("rails/transfer", |target| block_on(memory::rails(target))),
];
