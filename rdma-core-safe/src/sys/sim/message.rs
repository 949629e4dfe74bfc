//! What two connection managers say to each other.

use std::net::SocketAddr;

use super::Handle;

/// What an end says of itself.
#[derive(Clone, Default)]
pub(super) struct Offer {
    pub(super) private_data: Vec<u8>,
    pub(super) queue_pair: u32,
    pub(super) sequence: u32,
    pub(super) initiator_depth: u8,
    pub(super) responder_depth: u8,
    pub(super) retries: u8,
    pub(super) rnr_retries: u8,
}

#[derive(Clone)]
pub(super) struct Message {
    /// The id that it is for, if its sender knows that yet.
    pub(super) to: Option<Handle>,
    pub(super) kind: MessageKind,
    pub(super) resends: u32,
}

#[derive(Clone)]
pub(super) enum MessageKind {
    Request { space: u32, client: SocketAddr, server: SocketAddr, options: IdOptions, offer: Offer },
    Accept(Offer),
    Confirm,
    Reject { reason: i32, private_data: Vec<u8> },
    Disconnect,
    Disconnected,
}

/// The options of an id. A request carries its client's to the server's id.
#[derive(Clone, Copy)]
pub(super) struct IdOptions {
    pub(super) type_of_service: u8,
    pub(super) ack_timeout: u8,
    pub(super) reuses_address: bool,
    pub(super) is_only_v6: bool,
}
