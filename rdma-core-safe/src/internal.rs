//! What only `rdma-async` needs of this crate. It is no part of the public API, and may change in any release.
//!
//! All of it is safe to call. Each trait makes some private methods of one type callable, and those have the documentation.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::address::Destination;
pub use crate::cm::host::on_callers_host;
use crate::device::{Context, ProtectionDomain};
use crate::error::{Error, Failed, Result};
pub use crate::memory::{Alias, Leftover, Tether, Watch};
use crate::memory::{Buffer, BufferPool, Region, RemoteKey, RemoteRegion, SharedBuffer, Span};
pub use crate::process::Process;
use crate::queue::{CompletionQueue, QueuePairKey, Queues, SharedReceiveQueue};
pub use crate::queue::{QueueGuard, QueueMutex, SendChain};
use crate::queue_pair::{QueuePair, QueuePairBuilder};
use crate::transport::{Rc, Transport, Ud};
pub use crate::work::Erased;
use crate::work::{Completion, Payload, Request};

/// Marks an error as having [ended its connection](Error::ended_connection).
pub const fn ended(error: Error) -> Error {
    error.ending()
}

/// Declares a trait whose methods call the private ones of the same names.
macro_rules! expose {
    ($(impl[$($generics:tt)*] $name:ident $(<$($parameter:tt),*>)? for $type:ty {
        $(fn $method:ident $([$($own:tt)*])? ($($argument:ident: $of:ty),*) $(-> $result:ty)?;)*
    })*) => {$(
        pub trait $name<$($generics)*> {
            $(fn $method $(<$($own)*>)? ($($argument: $of),*) $(-> $result)?;)*
        }

        impl<$($generics)*> $name $(<$($parameter),*>)? for $type {
            $(
                #[cfg_attr(not(debug_assertions), inline(always))]
                fn $method $(<$($own)*>)? ($($argument: $of),*) $(-> $result)? {
                    Self::$method($($argument),*)
                }
            )*
        }
    )*};
}

/// The length of a request that was posted, or `None` if there was no room for it.
pub type Posted = Result<Option<usize>, Failed<Option<Buffer>>>;

expose! {
    impl[] ErrorExt for Error {
        fn with_device(self: Self, context: &Context) -> Self;
        fn with_device_named(self: Self, name: &str) -> Self;
        fn with_peer(self: Self, address: impl Into<Arc<SocketAddr>>) -> Self;
        fn with_posted(self: Self, count: usize) -> Self;
    }

    impl[] BufferExt for Buffer {
        fn recycle(self: Self) -> Option<Leftover>;
        fn select_to_overwrite(self: &mut Self, len: usize) -> &mut [u8];
        fn tether(self: &mut Self) -> Tether;
    }

    impl[] ContextExt for Context {
        fn lock_account(self: &Self) -> usize;
        fn current_name(self: &Self) -> String;
    }

    impl[] DestinationExt for Destination {
        fn is_stale(self: &Self) -> bool;
        fn current(self: &Self) -> Result<&Self>;
    }

    impl['a] UdRequestExt<'a> for Request<'a, Ud> {
        fn send_to_stale(payload: Payload<'a>, destination: &Destination) -> Self;
    }

    impl[] BufferPoolExt for BufferPool {
        fn unregistered(domain: &ProtectionDomain) -> Self;
    }

    impl[] RegionExt for Region {
        fn make_alias(self: &Self, domain: &ProtectionDomain) -> Result<Alias<Region>>;
        fn alias_in(self: &Self, domain: &ProtectionDomain) -> Option<Region>;
        fn recycle(self: Self) -> Option<Leftover>;
    }

    impl[] CompletionExt for Completion {
        fn buffer_mut(self: &mut Self) -> &mut Option<Buffer>;
    }

    impl['a, T] RequestExt<'a, T> for Request<'a, T> {
        fn erase_transport(self: Self) -> Request<'a, Erased>;
        fn is_fenced(self: &Self) -> bool;
        fn is_signalled(self: &Self) -> bool;
        fn remote(self: &Self) -> Option<RemoteRegion>;
        fn borrowed(self: &Self) -> &'a [u8];
        fn buffer(self: &Self) -> Option<&Buffer>;
        fn shared(self: &Self) -> Option<&SharedBuffer>;
        fn span(self: &Self) -> Option<Span<'_>>;
        fn plain_immediate(self: &Self) -> Result<Option<u32>>;
        fn set_destination(self: &mut Self, destination: Destination);
        fn set_fenced(self: &mut Self);
        fn set_immediate(self: &mut Self, value: u32);
        fn set_invalidating(self: &mut Self, key: RemoteKey);
        fn set_solicited(self: &mut Self);
        fn set_unsignalled(self: &mut Self);
        fn replace_buffer(self: &mut Self, buffer: Buffer) -> Option<Buffer>;
        fn take_buffer(self: &mut Self) -> Option<Buffer>;
        fn take_owned(self: &mut Self) -> Request<'static, T>;
        fn with_bytes['b](self: Self, bytes: &'b [u8]) -> Request<'b, T>;
        fn recycle(self: Self) -> (Option<Buffer>, Option<Leftover>);
    }

    impl[] RcRequestExt for Request<'_, Rc> {
        fn compare_and_swap_unpinned(remote: RemoteRegion, expected: u64, new: u64) -> Self;
        fn fetch_and_add_unpinned(remote: RemoteRegion, addend: u64) -> Self;
        fn read_unpinned(remote: RemoteRegion) -> Self;
    }

    impl[T] QueuePairKeyExt<T> for QueuePairKey<T> {
        fn erase_transport(self: Self) -> QueuePairKey<Erased>;
    }

    impl[T: Transport] QueuePairBuilderExt<T> for QueuePairBuilder<T> {
        fn completion_entries(self: &Self) -> usize;
        fn build_on_shared(self: Self, queue: &CompletionQueue, shared: Option<&SharedReceiveQueue<Rc>>) -> Result<QueuePair<T>>;
    }

    impl[] QueuesExt for Queues {
        fn check_send[T](self: &mut Self, key: QueuePairKey<T>, request: &Request<'_, T>) -> Result<()>;
        fn post_send_in_place[T](self: &mut Self, key: QueuePairKey<T>, request: &mut Request<'_, T>, tag: u64) -> Posted;
        fn gather[T](self: &mut Self, key: QueuePairKey<T>, request: &mut Request<'_, T>, tag: u64) -> Posted;
        fn post_gathered[T](self: &mut Self, key: QueuePairKey<T>) -> Result<()>;
        fn has_backlog(self: &Self) -> bool;
        fn send_chain[T](self: &mut Self, key: QueuePairKey<T>) -> Result<SendChain<'_, T>>;
        fn take_leftover(self: &mut Self) -> Option<Leftover>;
    }
}
