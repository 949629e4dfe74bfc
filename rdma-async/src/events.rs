//! Device events: their effect on connections, and a stream of them.

use std::fmt;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{self, Poll, Waker};
use std::time::Duration;

use futures::stream::{self, Stream, StreamExt};
use parking_lot::Mutex;
use rdma_core_safe::internal::{ContextExt, ErrorExt};
use rdma_core_safe::{
    Context, DeviceEvent, DeviceEventKind, Error, ErrorKind, EventSubject, Result, device_names,
};

use crate::clock::Clock;
use crate::driver::Driver;
use crate::mailbox::Mailbox;
use crate::reactor::{Reactor, Source};
use crate::wake::{callback, release};

/// The most events that a stream keeps unread, and that one wake-up handles.
const BACKLOG: usize = 1024;

/// Reads a context's events, whether or not anybody waits for them.
pub(crate) struct Watcher {
    context: Context,
    source: Source<Context>,
    waker: Waker,
    state: Mutex<WatcherState>,
    /// For all the resources on the context.
    clock: Arc<Clock>,
}

#[derive(Default)]
struct WatcherState {
    drivers: Vec<Weak<Driver>>,
    streams: Vec<Weak<Mailbox<DeviceEvent>>>,
    failure: Option<Error>,
    /// Whether it was opened as the default device.
    is_default: bool,
}

impl Watcher {
    pub(crate) fn new(context: &Context) -> Result<Arc<Self>> {
        let source = Source::new(context.clone(), Reactor::AsyncIo)?;
        let clock = Clock::new()?;
        let watcher = Arc::new_cyclic(|this| Self {
            context: context.clone(),
            source,
            waker: callback(this.clone(), Self::on_ready),
            state: Mutex::default(),
            clock,
        });
        watcher.source.watch(&watcher.waker)?;
        Ok(watcher)
    }

    /// The process's one watcher and context for a device, or for the default one. A further connection then costs
    /// no descriptors for them.
    pub(crate) fn shared(device: Option<&str>) -> Result<Arc<Self>> {
        static SHARED: Mutex<Vec<Weak<Watcher>>> = Mutex::new(Vec::new());
        let known = SHARED.lock().clone();
        let usable = || {
            let watchers = known.iter().filter_map(Weak::upgrade);
            watchers.filter(|watcher| watcher.source.is_ours() && !watcher.has_failed())
        };
        // A device that was removed can come back under its name before its watcher has heard. It then fails the query.
        let find = |name: &str| {
            usable().find(|watcher| {
                watcher.context.current_name().eq_ignore_ascii_case(name) && watcher.context.port(1).is_ok()
            })
        };
        let found = match device {
            Some(name) => find(name),
            None => usable().find(|watcher| watcher.is_still_default()),
        };
        if let Some(watcher) = found {
            return Ok(watcher);
        }
        let context = device.map_or_else(Context::open, Context::open_named)?;
        let watcher = match find(context.name()) {
            Some(watcher) => watcher,
            None => {
                let watcher = Self::new(&context)?;
                let mut shared = SHARED.lock();
                // Another thread has opened a device meanwhile, and that may be the same one.
                if shared.last().is_some_and(|last| !known.iter().any(|other| other.ptr_eq(last))) {
                    drop(shared);
                    return Self::shared(device);
                }
                shared.retain(|watcher| watcher.strong_count() != 0);
                shared.push(Arc::downgrade(&watcher));
                watcher
            }
        };
        watcher.state.lock().is_default |= device.is_none();
        Ok(watcher)
    }

    /// Whether it was the default, and is still the first device and has an address. Finding the default again would
    /// open a context, which is slow on a NIC.
    fn is_still_default(&self) -> bool {
        let was_default = self.state.lock().is_default;
        was_default
            && device_names().is_ok_and(|names| names.first().is_some_and(|name| name == self.context.name()))
            && self.context.default_port().is_ok_and(|port| port.ip().is_some_and(|ip| !is_link_local(ip)))
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        self.source.check_process()
    }

    pub(crate) fn add(&self, driver: &Arc<Driver>) {
        let drivers = &mut self.state.lock().drivers;
        drivers.retain(|driver| driver.strong_count() != 0);
        drivers.push(Arc::downgrade(driver));
    }

    pub(crate) fn clock(&self) -> &Arc<Clock> {
        &self.clock
    }

    fn has_failed(&self) -> bool {
        self.state.lock().failure.is_some()
    }

    pub(crate) fn subscribe(self: &Arc<Self>) -> DeviceEvents {
        let mailbox = Mailbox::new();
        let mut state = self.state.lock();
        state.streams.retain(|stream| stream.strong_count() != 0);
        state.streams.push(Arc::downgrade(&mailbox));
        let failure = state.failure.clone();
        drop(state);
        if let Some(error) = failure {
            mailbox.deliver(Err(error));
        }
        let events = stream::unfold(mailbox, async |mailbox| Some((mailbox.next().await.ok()?, mailbox)));
        DeviceEvents { events: Box::pin(events.fuse()), watcher: self.clone() }
    }

    fn on_ready(self: &Arc<Self>) {
        let read = || {
            for _ in 0..BACKLOG {
                let Some(event) = self.context.wait_event(Some(Duration::ZERO))? else { break };
                self.apply(event)?;
            }
            self.source.watch(&self.waker)
        };
        if let Err(error) = read() {
            self.state.lock().failure = Some(error.clone());
            for stream in self.streams() {
                stream.deliver(Err(error.clone()));
            }
            self.for_each_driver(|driver| driver.fail(&error));
        }
    }

    /// Passes an event on. An error means that the whole device has failed.
    fn apply(&self, event: DeviceEvent) -> Result<()> {
        for stream in self.streams() {
            stream.deliver_latest(event, BACKLOG);
        }
        let name = self.context.name();
        let (kind, cause) = match event.kind {
            DeviceEventKind::DeviceFatal => return Err(removed(name)),
            DeviceEventKind::CompletionQueueError => (ErrorKind::Other, "its completion queue failed"),
            DeviceEventKind::QueuePairFatal => (ErrorKind::Other, "the device failed its queue pair"),
            DeviceEventKind::InvalidRequest => (ErrorKind::Protocol, "the peer sent an invalid request"),
            DeviceEventKind::AccessViolation => {
                (ErrorKind::PermissionDenied, "the peer broke the access rules")
            }
            // With a shared receive queue there are no flushes to tell of it.
            DeviceEventKind::LastReceiveReached => (ErrorKind::Cancelled, "its queue pair went to ERR"),
            _ => return Ok(()),
        };
        let error = Error::new(kind, format_args!("a connection on {name} failed: {cause}"))
            .with_device(&self.context);
        self.for_each_driver(|driver| match event.subject {
            EventSubject::CompletionQueue(id) if id == driver.completions().id() => driver.fail(&error),
            EventSubject::QueuePair(number) => driver.on_failure_event(number, &error),
            _ => {}
        });
        Ok(())
    }

    fn for_each_driver(&self, visit: impl Fn(&Driver)) {
        let drivers = Vec::from_iter(self.state.lock().drivers.iter().filter_map(Weak::upgrade));
        for driver in drivers {
            visit(&driver);
            release(driver);
        }
    }

    fn streams(&self) -> Vec<Arc<Mailbox<DeviceEvent>>> {
        self.state.lock().streams.iter().filter_map(Weak::upgrade).collect()
    }
}

pub(crate) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

pub(crate) fn removed(device: &str) -> Error {
    let message =
        format_args!("{device} was removed or has failed; drop all that uses it, and connect again");
    Error::new(ErrorKind::DeviceRemoved, message).with_device_named(device)
}

/// The events of a device, from [`Resources::events`](crate::Resources::events).
///
/// Each stream sees every event after its creation, but keeps only the latest 1,024 unread ones. It
/// ends when the device fails, and in a forked child. Cancelling `next` loses no event.
pub struct DeviceEvents {
    events: Pin<Box<dyn Stream<Item = DeviceEvent> + Send + Sync>>,
    watcher: Arc<Watcher>,
}

impl Stream for DeviceEvents {
    type Item = DeviceEvent;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Option<DeviceEvent>> {
        self.events.poll_next_unpin(context)
    }
}

impl fmt::Debug for DeviceEvents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DeviceEvents").field(&self.watcher.context.name()).finish()
    }
}
