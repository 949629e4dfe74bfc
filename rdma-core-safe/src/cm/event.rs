//! Connection-manager events.

use std::os::fd::AsFd;
use std::time::Duration;
use std::{ptr, slice};

use nix::errno::Errno;

use super::addresses::usable_addresses;
use super::channel::{EventChannel, Message, State};
use super::id::{Id, IdKey, NOTHING_LISTENS, Service, service_of};
use super::parameters::{Offer, REJECTION_LEN, REQUEST_LEN};
use super::raw_id::Fields;
use crate::address::{Endpoint, Path};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{self, rdma_cm_event_type as code};
use crate::values::{QueueKey, QueuePairNumber};
use crate::wait;

/// Reasons for a rejection, from the InfiniBand specification.
const NO_LISTENER: i32 = 8;
const STALE_CONNECTION: i32 = 10;
const REJECTED_BY_PROGRAM: i32 = 28;
const NO_DATAGRAM_SERVICE: i32 = 1;
const DATAGRAM_REJECTED: i32 = 2;

/// Something that happened to an [`Id`]. It is already acknowledged.
#[derive(Debug)]
#[doc(alias = "rdma_cm_event")]
#[non_exhaustive]
pub struct Event {
    /// The id that it concerns; for a request, the listener.
    pub key: IdKey,
    /// What happened.
    pub kind: EventKind,
}

/// What an [`Event`] reports.
#[derive(Debug)]
#[doc(alias = "rdma_cm_event_type")]
#[non_exhaustive]
pub enum EventKind {
    /// The id has a device.
    AddressResolved,
    /// The id can connect.
    RouteResolved,
    /// A client wants to connect, or looks up a datagram service.
    #[non_exhaustive]
    ConnectRequest {
        /// A new id on the listener's channel. Accept or reject with it; dropping it rejects.
        id: Id,
        /// What the client said.
        offer: Offer,
    },
    /// The server accepted. Move the queue pair to RTS, and [`establish`](Id::establish).
    ConnectResponse(Offer),
    /// The client completed the connection. On iWARP this follows the accept at once, and the server
    /// must still [wait for the client to speak](crate::Quirks::client_speaks_first).
    Established,
    /// A datagram service was found.
    #[non_exhaustive]
    ServiceFound {
        /// Its queue pair.
        endpoint: Endpoint,
        /// What it said.
        offer: Offer,
    },
    /// A group was joined. Attach a queue pair to this endpoint, or send to it.
    MulticastJoined(Endpoint),
    /// The connection ended. Except on iWARP, the queue pair is still in RTS with nothing flushed. Move it to
    /// ERR to get every buffer back.
    Disconnected,
    /// The last connection's packets have died out, so its queue pair can be reused.
    TimeWaitEnded,
    /// The network interface behind the id's address changed.
    AddressChanged,
    /// The device is being removed. With some drivers, that waits until everything on it is dropped.
    DeviceRemoved,
    /// A step failed. [`Refused`](ErrorKind::Refused), [`Rejected`](ErrorKind::Rejected),
    /// [`Unreachable`](ErrorKind::Unreachable) and [`TimedOut`](ErrorKind::TimedOut) tell how.
    Failed(Error),
    /// An event that this library does not know.
    Unknown,
}

impl EventChannel {
    /// Takes the next event, waiting up to `timeout`, or for ever if that is `None`.
    #[doc(alias = "rdma_get_cm_event", alias = "rdma_ack_cm_event")]
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        self.process().check()?;
        wait::until_taken(self.as_fd(), timeout, || self.take_event())
    }

    fn take_event(&self) -> Result<Option<Event>> {
        let _events = self.lock_events();
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive and non-blocking, and we hold the lock of its events.
        match sys::minus_one(|| unsafe { sys::rdma_get_cm_event(self.raw(), &mut raw) }) {
            // SAFETY: the event is valid until we acknowledge it, which we do last and once.
            Ok(()) => unsafe {
                let event = self.decode(&*raw, &mut self.lock());
                sys::rdma_ack_cm_event(raw);
                Ok(Some(event))
            },
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
            Err(errno) => Err(Error::os("read a connection-manager event", errno)),
        }
    }

    /// # Safety
    ///
    /// `raw` is an unacknowledged event of this channel, which keeps its ids alive.
    unsafe fn decode(&self, raw: &sys::rdma_cm_event, state: &mut State) -> Event {
        let request = raw.event == code::RDMA_CM_EVENT_CONNECT_REQUEST;
        let subject = if request { raw.listen_id } else { raw.id };
        // SAFETY: the caller's promise, and these two fields never change.
        let (key, service) = unsafe { (IdKey((*subject).context.addr()), service_of(subject)) };
        let failed = |status, data| {
            // SAFETY: the caller's promise. We hold the lock of the events, which a call that writes takes while its id
            // is resolving or has joined a group. No other call writes to an id that has its route.
            let subject = unsafe { Fields::of(subject) };
            failure(raw.event, status, subject, data).map(|error| EventKind::Failed(subject.locate(error)))
        };
        // SAFETY: both members of the union are plain data, zeroed where the event leaves them unset.
        // They start alike, with the private data, which is null or as long as they say.
        let (connection, datagram, private_data) = unsafe {
            let connection = raw.param.conn;
            let start = connection.private_data.cast::<u8>();
            let joined =
                matches!(raw.event, code::RDMA_CM_EVENT_MULTICAST_JOIN | code::RDMA_CM_EVENT_MULTICAST_ERROR);
            let len = if start.is_null() || joined { 0 } else { connection.private_data_len.into() };
            (
                connection,
                raw.param.ud,
                if len == 0 { Vec::new() } else { slice::from_raw_parts(start, len).to_vec() },
            )
        };
        let mut offer = Offer { private_data, ..Offer::default() };
        if service == Service::Connection {
            offer.initiator_depth = connection.initiator_depth;
            offer.responder_depth = connection.responder_resources;
        }
        let endpoint = || Endpoint {
            queue_key: QueueKey(datagram.qkey),
            ..Endpoint::new(Path::from_raw(&datagram.ah_attr), QueuePairNumber(datagram.qp_num & 0xff_ffff))
        };
        let kind = match raw.event {
            code::RDMA_CM_EVENT_ADDR_RESOLVED => EventKind::AddressResolved,
            code::RDMA_CM_EVENT_ROUTE_RESOLVED => EventKind::RouteResolved,
            code::RDMA_CM_EVENT_CONNECT_REQUEST => {
                // SAFETY: a request hands us a new id of this channel.
                let id = unsafe { Id::adopt(raw.id, self, state) };
                state.id(id.key().0).unanswered = Some(Message::Request);
                EventKind::ConnectRequest { id, offer: offer.padded(REQUEST_LEN) }
            }
            code::RDMA_CM_EVENT_CONNECT_RESPONSE => {
                state.id(key.0).unanswered = Some(Message::Response);
                EventKind::ConnectResponse(offer)
            }
            code::RDMA_CM_EVENT_ESTABLISHED if service == Service::Datagram => {
                EventKind::ServiceFound { endpoint: endpoint(), offer }
            }
            code::RDMA_CM_EVENT_ESTABLISHED => match state.id(key.0).asked.take() {
                // That is how an iWARP client hears the server's answer.
                Some(asked) => {
                    state.id(key.0).unanswered = Some(Message::Response);
                    EventKind::ConnectResponse(asked.correct(offer))
                }
                None => EventKind::Established,
            },
            code::RDMA_CM_EVENT_REJECTED if state.id(key.0).asked.take().is_some() => {
                // iWARP gives an error number for a reason. A rejection with no data can look like a refusal.
                let is_refused = raw.status == -(Errno::ECONNREFUSED as i32) && offer.private_data.is_empty();
                let reason = if is_refused { NO_LISTENER } else { REJECTED_BY_PROGRAM };
                failed(reason, offer.padded(REJECTION_LEN).private_data).unwrap_or(EventKind::Unknown)
            }
            code::RDMA_CM_EVENT_MULTICAST_JOIN => EventKind::MulticastJoined(endpoint()),
            code::RDMA_CM_EVENT_DISCONNECTED => EventKind::Disconnected,
            code::RDMA_CM_EVENT_TIMEWAIT_EXIT => EventKind::TimeWaitEnded,
            code::RDMA_CM_EVENT_ADDR_CHANGE => EventKind::AddressChanged,
            code::RDMA_CM_EVENT_DEVICE_REMOVAL => {
                state.device_removed = true;
                EventKind::DeviceRemoved
            }
            _ => failed(raw.status, offer.private_data).unwrap_or(EventKind::Unknown),
        };
        if (code::RDMA_CM_EVENT_ADDR_RESOLVED..=code::RDMA_CM_EVENT_ROUTE_ERROR).contains(&raw.event) {
            state.id(key.0).is_resolving = false;
        }
        let offered = match &kind {
            EventKind::ConnectRequest { id, offer } => Some((id.key(), offer)),
            EventKind::ConnectResponse(offer) => Some((key, offer)),
            _ => None,
        };
        if let Some((key, offer)) = offered {
            state.id(key.0).offered_depths = Some((offer.initiator_depth, offer.responder_depth));
        }
        Event { key, kind }
    }
}

/// The error that an event stands for. A negative status is an error number, and others are the wire's.
fn failure(event: u32, status: i32, id: &Fields, data: Vec<u8>) -> Option<Error> {
    let peer = id.peer_addr().map_or("the peer".into(), |peer| peer.to_string());
    let errno = Errno::from_raw(status.wrapping_abs());
    let (kind, cause) = match (event, status) {
        (code::RDMA_CM_EVENT_REJECTED, REJECTED_BY_PROGRAM)
        | (code::RDMA_CM_EVENT_UNREACHABLE, DATAGRAM_REJECTED) => {
            let reason = match &data[..data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)] {
                [] => String::new(),
                text => format!(": \"{}\"", text.escape_ascii()),
            };
            return Some(Error::rejected(
                format!("cannot connect to {peer}: it rejected the request{reason}"),
                data,
            ));
        }
        (code::RDMA_CM_EVENT_REJECTED, NO_LISTENER)
        | (code::RDMA_CM_EVENT_UNREACHABLE, NO_DATAGRAM_SERVICE) => {
            (ErrorKind::Refused, NOTHING_LISTENS.into())
        }
        (code::RDMA_CM_EVENT_REJECTED, STALE_CONNECTION) => {
            let message = format_args!(
                "cannot connect to {peer}: it still had a connection to this queue-pair number, from before a restart; \
                 connect again with a new queue pair"
            );
            return Some(Error::new(ErrorKind::Disconnected, message).caused_by(Errno::ESTALE));
        }
        (code::RDMA_CM_EVENT_REJECTED, _) => (
            ErrorKind::Disconnected,
            format!("its connection manager gave up the attempt, with reason {status}"),
        ),
        (code::RDMA_CM_EVENT_UNREACHABLE, _) if status < 0 && errno == Errno::ETIMEDOUT => {
            (ErrorKind::TimedOut, "it never answered".into())
        }
        (code::RDMA_CM_EVENT_ADDR_ERROR, _) if errno == Errno::ENODEV => {
            (ErrorKind::Unreachable, format!("the route to it has no RDMA device; {}", usable_addresses()))
        }
        (
            code::RDMA_CM_EVENT_ADDR_ERROR
            | code::RDMA_CM_EVENT_ROUTE_ERROR
            | code::RDMA_CM_EVENT_UNREACHABLE,
            _,
        ) => (
            ErrorKind::Unreachable,
            format!("it is unreachable (status {status}); check the address, the route and the link"),
        ),
        (code::RDMA_CM_EVENT_CONNECT_ERROR, _) => {
            return Some(Error::os(format_args!("connect to {peer}"), errno));
        }
        (code::RDMA_CM_EVENT_MULTICAST_ERROR, _) => {
            return Some(Error::os("join or stay in a multicast group", errno));
        }
        _ => return None,
    };
    // Where nothing answers, the choice of our own address may be what is wrong.
    let is_silent = matches!(kind, ErrorKind::TimedOut | ErrorKind::Unreachable);
    let source = id.local_addr().map(|local| local.ip()).filter(|ip| is_silent && !ip.is_unspecified());
    let source = source.map(|ip| format!(" from {ip}")).unwrap_or_default();
    let error = Error::new(kind, format_args!("cannot connect to {peer}{source}: {cause}"));
    Some(if status < 0 { error.caused_by(errno) } else { error })
}
