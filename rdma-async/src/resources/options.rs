//! Choosing or opening the resources for each new connection.

use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rdma_core_safe::internal::ContextExt;
use rdma_core_safe::{Context, Error, ErrorKind, Port, Result};

use super::builder::ResourcesBuilder;
use super::handle::{Inner, Resources, addresses_on};
use crate::events::Watcher;
use crate::reactor::Reactor;

/// What options say of their connections' resources. It is plain data.
#[derive(Clone, Debug, Default)]
pub(crate) struct ResourceOptions {
    /// These take the place of `settings`.
    pub(crate) given: Option<Resources>,
    pub(crate) settings: ResourcesBuilder,
    /// These three have calls of their own. They prevail over `settings`, and must agree with `given`.
    pub(crate) device: Option<String>,
    pub(crate) reactor: Option<Reactor>,
    pub(crate) spin: Option<Duration>,
    /// Whether to stay out of a domain that could be shared.
    pub(crate) keeps_apart: bool,
}

/// Whether a new queue pair takes its receives from a shared queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReceiveSharing {
    Own,
    /// From that of the resources, if they have one.
    AsResources,
    /// From one of this depth and length, if the device can make a sender wait for it.
    Shared(usize, usize),
}

impl ResourceOptions {
    /// Fails if a setting contradicts the resources that were given.
    pub(crate) fn check(&self) -> Result<()> {
        let Some(given) = &self.given else { return Ok(()) };
        let theirs = &given.0.settings;
        let agrees = |ours: Reactor| {
            ours == theirs.reactor
                || ours == Reactor::Auto
                || theirs.reactor == Reactor::Auto && ours.is_at_hand()
        };
        let setting = if self.device.as_deref().is_some_and(|name| !self.is_on(name)) {
            "device"
        } else if self.reactor.is_some_and(|reactor| !agrees(reactor)) {
            "reactor"
        } else if self.spin.is_some_and(|spin| spin != theirs.spin) {
            "spin"
        } else {
            return Ok(());
        };
        let message = format_args!(
            "cannot apply the option `{setting}`: the resources that were given have another; set it on their builder"
        );
        Err(Error::new(ErrorKind::InvalidInput, message))
    }

    /// The device that the program has named, if it has. Given resources have the name under which they were opened.
    pub(crate) fn device(&self) -> Option<&str> {
        match &self.given {
            Some(resources) => Some(resources.context().name()),
            None => self.device.as_deref().or(self.settings.device.as_deref()),
        }
    }

    /// Whether that device has `name` now.
    pub(crate) fn is_on(&self, name: &str) -> bool {
        match &self.given {
            Some(given) => given.context().current_name().eq_ignore_ascii_case(name),
            None => self.device().is_some_and(|ours| ours.eq_ignore_ascii_case(name)),
        }
    }

    /// The depth and length of the shared receive queue that its resources have.
    pub(crate) fn shared_receives(&self) -> Option<(usize, usize)> {
        self.given.as_ref().map_or(self.settings.shared, Resources::shared_receives)
    }

    /// The addresses of its device, or of the default one.
    pub(crate) fn addresses(&self) -> Result<Vec<IpAddr>> {
        if let Some(resources) = &self.given {
            return Ok(resources.addresses());
        }
        let watcher = Watcher::shared(self.device())?;
        Ok(addresses_on(watcher.context(), &self.settings.port_of(watcher.context())?))
    }

    /// Resources on `device`, or on its own, for one queue pair. Call [`check`](Self::check) first.
    pub(crate) fn get(
        &self,
        device: Option<&str>,
        receives: ReceiveSharing,
        queues: &QueueCache,
    ) -> Result<Resources> {
        if let (Some(ours), Some(needed)) = (self.device(), device)
            && !self.is_on(needed)
        {
            let message = format_args!(
                "cannot use resources on {ours}: the address is on {needed}; open that device, or choose a source address"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        match &self.given {
            Some(given) => self.derive(given, receives),
            None => self.open(Watcher::shared(device.or(self.device()))?, receives, queues),
        }
    }

    fn derive(&self, given: &Resources, receives: ReceiveSharing) -> Result<Resources> {
        let Some((depth, len)) = self.asked_shape(receives, given.context()) else {
            return if self.keeps_apart { given.with_own_domain() } else { Ok(given.clone()) };
        };
        let sharing = given.with_shared_receive_queue(depth, len)?;
        if self.keeps_apart { sharing.apart(given.port().clone(), true) } else { Ok(sharing) }
    }

    fn open(
        &self,
        watcher: Arc<Watcher>,
        receives: ReceiveSharing,
        queues: &QueueCache,
    ) -> Result<Resources> {
        let context = watcher.context();
        let settings = ResourcesBuilder {
            device: None,
            reactor: self.reactor.unwrap_or(self.settings.reactor),
            spin: self.spin.unwrap_or(self.settings.spin),
            shared: match receives {
                ReceiveSharing::AsResources => self.settings.shared,
                _ => self.asked_shape(receives, context),
            },
            ..self.settings.clone()
        };
        let port = settings.port_of(context)?;
        let shares = settings.shared.is_some();
        let joins = shares && context.quirks().shares_within_domain();
        let common = queues.get(settings, &watcher, &port)?;
        if joins { Ok(common) } else { common.apart(port, shares) }
    }

    /// The shared receive queue that `receives` names itself, if the device lets this connection use one.
    fn asked_shape(&self, receives: ReceiveSharing, context: &Context) -> Option<(usize, usize)> {
        let ReceiveSharing::Shared(depth, len) = receives else { return None };
        let is_possible = context.attributes().max_shared_receive_depth != 0
            && context.quirks().retries_when_receiver_not_ready()
            && !(self.keeps_apart && context.quirks().shares_within_domain());
        is_possible.then_some((depth, len))
    }
}

/// The completion queues and shared receive queues of connections that were given no resources. Those are no boundary
/// of trust, so connections with equal settings use the same ones. Each is closed with its last user.
#[derive(Debug)]
pub(crate) struct QueueCache {
    open: Mutex<Vec<Weak<Inner>>>,
    /// How many to open for equal settings, before any has a second user.
    spread: usize,
    /// A completion queue's first size, unless the settings give one.
    capacity: Option<usize>,
}

impl QueueCache {
    /// For all of a listener's connections together.
    pub(crate) fn of_listener() -> Self {
        Self { open: Mutex::default(), spread: 1, capacity: None }
    }

    /// For clients and datagram sockets. The first have a small queue and a lock each, and thousands take few descriptors.
    pub(crate) fn of_process() -> &'static Self {
        static QUEUES: QueueCache =
            QueueCache { open: Mutex::new(Vec::new()), spread: 64, capacity: Some(511) };
        &QUEUES
    }

    fn get(&self, mut settings: ResourcesBuilder, watcher: &Arc<Watcher>, port: &Port) -> Result<Resources> {
        settings.capacity = settings.capacity.or(self.capacity);
        let spread = if settings.shared.is_some() { 1 } else { self.spread };
        // The lock is kept while new ones are opened, or two connections could each open a shared receive queue.
        // Only those who make a queue pair wait for it.
        let mut open = self.open.lock();
        open.retain(|common| common.strong_count() != 0);
        let live = Vec::from_iter(open.iter().filter_map(Weak::upgrade));
        let fitting = live.iter().filter(|common| {
            Arc::ptr_eq(&common.watcher, watcher)
                && common.settings == settings
                && common.port.gid() == port.gid()
        });
        let found = match fitting.clone().min_by_key(|common| Arc::strong_count(common)) {
            Some(least_used) if fitting.count() >= spread => Ok(Resources(least_used.clone())),
            _ => settings
                .open_on(watcher.clone(), port.clone())
                .inspect(|new| open.push(Arc::downgrade(&new.0))),
        };
        // One of those that are live may have lost its last user meanwhile, and closing it is slow.
        drop(open);
        found
    }
}
