//! An untrusted peer: a raw connection that writes its frames by hand, from `docs/wire-format.md`.

use std::cell::Cell;

use rdma_async::managed::{self, Listener, Options};
use rdma_async::{Access, Connection, ErrorKind, RemoteRegion, Result};

use crate::imitation::{Need, has};
use crate::support::{host, options};

pub const MESSAGE: u8 = 1;
pub const LARGE: u8 = 2;
pub const CREDITS: u8 = 3;
pub const FETCHED: u8 = 4;
pub const FINISH: u8 = 5;
pub const PING: u8 = 6;
pub const PONG: u8 = 7;
pub const LEND: u8 = 8;
pub const REQUEST: u8 = 9;
pub const RENEW: u8 = 10;
pub const RENEWED: u8 = 11;
pub const REFUSE: u8 = 12;
pub const RELEASE: u8 = 13;
pub const REVOKED: u8 = 14;
pub const CLOSE: u8 = 15;
pub const START: u8 = 16;
pub const PART: u8 = 17;
pub const PIECE: u8 = 18;
pub const ABORT: u8 = 19;
pub const BYTES: u8 = 20;
pub const PROGRESS: u8 = 21;
pub const NOTICE: u8 = 23;

/// What follows [`HELLO`] to announce the bulk extension.
pub const BULK: &[u8] = b"\x01\0\0\0\x40\0\0\0";

/// Version 1, with the highest limits there are.
pub const HELLO: &[u8] = b"rdmamc\0\x01\0\x10\0\0\x40\0\0\0\x10\0\x10\0\x10\0\x10\0";

pub fn frame(kind: u8, credits: [u16; 3], body: &[u8]) -> Vec<u8> {
    [&[kind, 0], credits.map(u16::to_be_bytes).as_flattened(), body].concat()
}

/// The body of an unasked `LEND` of 8 bytes that do not exist.
pub fn offer(lease: u32) -> Vec<u8> {
    [&[0, 0][..], &lease.to_be_bytes(), &[4], &[0xff; 8], &nowhere(8)].concat()
}

pub fn nowhere(len: u64) -> [u8; RemoteRegion::ENCODED_LEN] {
    RemoteRegion::new(0, len, rdma_async::RemoteKey(0)).unwrap().to_bytes()
}

pub fn request(len: u64, align_log2: u8, access: Access) -> Vec<u8> {
    [&[0, 1, access.bits() as u8, align_log2][..], &len.to_be_bytes()].concat()
}

#[derive(Debug)]
pub struct Lease {
    pub number: [u8; 4],
    pub region: RemoteRegion,
}

impl Lease {
    fn from_body(body: &[u8]) -> Self {
        Self {
            number: body[2..6].try_into().unwrap(),
            region: RemoteRegion::from_bytes(&body[15..]).unwrap(),
        }
    }
}

pub struct Peer {
    pub raw: Connection,
    /// The control credits to return with the next frame.
    owed: Cell<u16>,
}

impl Peer {
    /// Connects to a managed server with these options, and returns both ends.
    pub async fn with(server: &Options) -> (Self, managed::Connection) {
        // Its hello promises more receives than it has, which only a device that waits for them forgives.
        let own = if has(Need::LateReceives) { options() } else { options().receive_depth(128) };
        Self::using(HELLO, own, server).await
    }

    pub async fn using(
        hello: &[u8],
        own: rdma_async::Options,
        server: &Options,
    ) -> (Self, managed::Connection) {
        let (listener, own) =
            (Listener::bind_with((host(), 0), server).await.unwrap(), own.private_data(hello));
        let connecting = Connection::connect_with(listener.local_addr(), &own);
        let (raw, (server, _)) = futures::try_join!(connecting, listener.accept()).unwrap();
        if raw.resources().context().quirks().client_speaks_first() {
            raw.send(&frame(CREDITS, [0; 3], b"")).await.unwrap();
        }
        (Self { raw, owed: Cell::new(0) }, server)
    }

    pub async fn send(&self, kind: u8, body: &[u8]) -> Result<()> {
        self.raw.send(&frame(kind, [0, 0, self.owed.take()], body)).await
    }

    /// The kind and body of the next frame that does more than return credits.
    pub async fn next(&self) -> Result<(u8, Vec<u8>)> {
        loop {
            let frame = self.raw.recv().await?;
            self.owed.update(|owed| owed + u16::from(frame[0] > CREDITS));
            if frame[0] != CREDITS {
                return Ok((frame[0], frame[8..].to_vec()));
            }
        }
    }

    pub async fn expect(&self, kind: u8) -> Vec<u8> {
        let next = self.next().await.unwrap();
        assert_eq!(next.0, kind);
        next.1
    }

    /// Returns once the server has dealt with all earlier frames.
    pub async fn settle(&self) {
        self.send(PING, b"").await.unwrap();
        self.expect(PONG).await;
    }

    pub async fn lent(&self) -> Lease {
        Lease::from_body(&self.expect(LEND).await)
    }

    /// Asks for memory. The error is the refusal's reason.
    pub async fn request(&self, len: u64, align_log2: u8, access: Access) -> Result<Lease, u8> {
        self.send(REQUEST, &request(len, align_log2, access)).await.unwrap();
        match self.next().await.unwrap() {
            (LEND, body) => Ok(Lease::from_body(&body)),
            (REFUSE, body) => Err(body[2]),
            other => panic!("the answer is {other:?}"),
        }
    }

    pub async fn release(&self, lease: &Lease, hand_back: bool) {
        self.send(RELEASE, &[&lease.number[..], &[hand_back.into()]].concat()).await.unwrap();
    }

    pub async fn read(&self, region: RemoteRegion) -> Result<Vec<u8>> {
        Ok(self.raw.read(self.raw.pool().zeroed(region.len() as usize)?, region).await?.to_vec())
    }

    pub async fn write(&self, region: RemoteRegion) -> Result<()> {
        self.raw.write(&vec![0xee; region.len() as usize], region).await?;
        if !has(Need::Acknowledgements) {
            self.read(RemoteRegion::default()).await?;
        }
        Ok(())
    }
}

/// Checks that the server's device refused a request of the peer's, and stopped its queue pair for that.
///
/// The server then disconnects, which can overtake the refusal. iWARP gives no reason at either end.
pub async fn assert_denied<T: std::fmt::Debug>(server: &managed::Connection, result: Result<T>) {
    use ErrorKind::{Cancelled, Disconnected, PermissionDenied, Protocol};
    let kinds = (result.unwrap_err().kind(), server.closed().await.kind());
    match has(Need::Acknowledgements) {
        // The event that names the cause races with the flushes, which name none.
        true if has(Need::AccessEvents) => {
            assert!(
                matches!(kinds, (PermissionDenied | Disconnected, PermissionDenied | Protocol | Cancelled)),
                "{kinds:?}"
            )
        }
        true => assert!(matches!(kinds, (PermissionDenied | Disconnected, Cancelled)), "{kinds:?}"),
        false => assert_eq!(kinds, (Disconnected, Disconnected)),
    }
}

/// Checks that the server has ended the connection, and why.
pub async fn assert_broken(server: &managed::Connection, cause: &str) {
    let error = server.recv_handed_back().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(cause), "{cause}: {error:?}");
}
