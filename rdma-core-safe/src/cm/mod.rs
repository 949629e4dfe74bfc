//! The RDMA connection manager, which finds peers by IP address and connects queue pairs.
//!
//! You own the queue pair. An [`Id`] supplies the [`Transition`](crate::Transition)s that connect
//! it, and you may adjust each before you take it. Calls start a step, and its outcome arrives as an
//! [`Event`] on the id's [`EventChannel`].
//!
//! | client | server |
//! | --- | --- |
//! | [`resolve_address`](Id::resolve_address), [`resolve_route`](Id::resolve_route) | [`bind`](Id::bind), [`listen`](Id::listen) |
//! | [`reset_to_init`](Id::reset_to_init), post receives, [`connect`](Id::connect) | [`EventKind::ConnectRequest`] brings a new id |
//! | | [`reset_to_init`](Id::reset_to_init), post receives, [`init_to_rtr`](Id::init_to_rtr), [`rtr_to_rts`](Id::rtr_to_rts), [`accept`](Id::accept) |
//! | [`EventKind::ConnectResponse`], [`init_to_rtr`](Id::init_to_rtr), [`rtr_to_rts`](Id::rtr_to_rts), [`establish`](Id::establish) | [`EventKind::Established`] |
//!
//! The same steps connect on iWARP, where they are the only way.
//!
//! ```
//! use rdma_core_safe::{cm::*, transport::Rc, *};
//!
//! let context = Context::open()?;
//! let address = (context.default_port()?.ip().unwrap(), 0).into();
//! let (domain, completions) = (ProtectionDomain::new(&context)?, CompletionQueue::new(&context)?);
//! let new = || QueuePair::<Rc>::builder(&domain, &completions).build().map(QueuePair::erase);
//! let (ours, theirs) = (new()?, new()?);
//!
//! let channel = EventChannel::new()?;
//! let (listener, client) = (Id::new(&channel, Service::Connection)?, Id::new(&channel, Service::Connection)?);
//! listener.bind(address)?;
//! listener.listen(16)?;
//! client.resolve_address(None, listener.local_addr().unwrap())?;
//! let mut accepted = None;
//! while let Some(event) = channel.wait(None)? {
//!     match event.kind {
//!         EventKind::AddressResolved => client.resolve_route()?,
//!         EventKind::RouteResolved => {
//!             ours.modify(client.reset_to_init(&context, Access::empty())?)?;
//!             client.connect(&Parameters::new(&ours).private_data(b"hello"))?;
//!         }
//!         EventKind::ConnectRequest { id, offer, .. } => {
//!             assert!(offer.private_data.starts_with(b"hello"));
//!             theirs.modify(id.reset_to_init(&context, Access::empty())?)?;
//!             theirs.modify(id.init_to_rtr()?)?;
//!             theirs.modify(id.rtr_to_rts()?)?;
//!             id.accept(&Parameters::new(&theirs))?;
//!             accepted = Some(id);
//!         }
//!         EventKind::ConnectResponse(_) => {
//!             ours.modify(client.init_to_rtr()?)?;
//!             ours.modify(client.rtr_to_rts()?)?;
//!             client.establish()?;
//!         }
//!         EventKind::Established => break,
//!         other => panic!("unexpected {other:?}"),
//!     }
//! }
//! assert_eq!(accepted.unwrap().peer_addr(), client.local_addr());
//! # Ok::<(), Error>(())
//! ```

mod addresses;
mod channel;
mod edges;
mod event;
pub(crate) mod host;
mod id;
mod parameters;
mod ports;
mod raw_id;

pub use channel::EventChannel;
pub use event::{Event, EventKind};
pub use id::{Id, IdKey, Service};
pub use parameters::{Offer, Parameters};
