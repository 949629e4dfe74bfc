//! An untrusted peer: a raw connection that writes its frames by hand, from `docs/wire-format.md`.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use rdma_async::managed::{self, Listener, Options};
use rdma_async::{Access, Connection, ErrorKind, RemoteRegion, Result};

use crate::imitation::{Need, has};
use crate::support::{host, options};

pub const MESSAGE: u8 = 1;
pub const START: u8 = 2;
pub const PART: u8 = 3;
pub const DIRECT: u8 = 4;
pub const ABORT: u8 = 5;
pub const BYTES: u8 = 6;
pub const IMMEDIATE: u8 = 7;
pub const NOTICE: u8 = 8;
pub const CREDIT: u8 = 9;
pub const FREED: u8 = 10;
pub const SHRINK: u8 = 11;
pub const PING: u8 = 12;
pub const PONG: u8 = 13;
pub const FINISH: u8 = 14;
pub const CLOSE: u8 = 15;
pub const LEND: u8 = 16;
pub const REQUEST: u8 = 17;
pub const RENEW: u8 = 18;
pub const RENEWED: u8 = 19;
pub const REFUSE: u8 = 20;
pub const RELEASE: u8 = 21;
pub const RECALL: u8 = 22;
pub const STOPPED: u8 = 23;
pub const PAD: u8 = 24;

/// Version 2, with small messages of 4 KiB, and otherwise the highest limits there are.
pub const HELLO: &[u8] = b"rdmamc\0\x02\0\0\x10\0\x40\0\0\0\x10\0\x10\0\x40\0\0\0";

/// The length of the receives that [`HELLO`] promises, and of a default server's first ones.
pub const RECEIVE_LEN: usize = 4096 + 64;

const FIRST_CREDITS: usize = 16;

/// The length of a kind's fields, or `None` if it has a payload.
pub fn fields_len(kind: u8) -> Option<usize> {
    Some(match kind {
        MESSAGE | PART | BYTES | PAD => return None,
        ABORT | SHRINK | PING | FINISH => 0,
        RENEWED => 2,
        REFUSE => 3,
        START | DIRECT | IMMEDIATE | NOTICE | PONG | CLOSE | RECALL | STOPPED => 4,
        FREED | RELEASE => 5,
        CREDIT | RENEW => 6,
        REQUEST => 12,
        LEND => 35,
        _ => panic!("there is no kind {kind}"),
    })
}

/// A record with these fields, or with this payload and its length.
pub fn record(kind: u8, body: &[u8]) -> Vec<u8> {
    match fields_len(kind) {
        Some(_) => [&[kind], body].concat(),
        None => [&numbered(kind, body.len() as u32), body].concat(),
    }
}

/// A record whose only field is a number.
pub fn numbered(kind: u8, number: u32) -> Vec<u8> {
    [&[kind][..], &number.to_be_bytes()].concat()
}

pub fn credit(count: u16, len: usize) -> Vec<u8> {
    [&[CREDIT][..], &count.to_be_bytes(), &(len as u32).to_be_bytes()].concat()
}

pub fn freed(window: u8, amount: u32) -> Vec<u8> {
    [&[FREED, window][..], &amount.to_be_bytes()].concat()
}

/// The fields of an unasked `LEND` of 8 bytes that do not exist.
pub fn offer(lease: u32) -> Vec<u8> {
    [&[0, 0][..], &lease.to_be_bytes(), &[4], &[0xff; 8], &nowhere(8)].concat()
}

pub fn nowhere(len: u64) -> [u8; RemoteRegion::ENCODED_LEN] {
    RemoteRegion::new(0, len, rdma_async::RemoteKey(0)).unwrap().to_bytes()
}

/// The fields of a `REQUEST` with the number 1.
pub fn request(len: u64, align_log2: u8, access: Access) -> Vec<u8> {
    [&[0, 1, access.bits() as u8, align_log2][..], &len.to_be_bytes()].concat()
}

fn number(bytes: &[u8]) -> usize {
    bytes.iter().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

/// Options for a peer's own end, with the receives that [`HELLO`] promises.
pub fn peer_options() -> rdma_async::Options {
    options().receive_depth(2 * FIRST_CREDITS).receive_len(RECEIVE_LEN)
}

#[derive(Debug)]
pub struct Lease {
    pub number: [u8; 4],
    pub region: RemoteRegion,
}

impl Lease {
    fn from_fields(fields: &[u8]) -> Self {
        Self {
            number: fields[2..6].try_into().unwrap(),
            region: RemoteRegion::from_bytes(&fields[15..]).unwrap(),
        }
    }
}

/// It keeps to the rules for credits, and checks that the server does. What is sent through `raw` is not counted.
pub struct Peer {
    pub raw: Connection,
    /// Whether it tells the server of the receives that it has posted again.
    pub returns_credits: Cell<bool>,
    credits: Cell<usize>,
    servers_credits: Cell<usize>,
    sends_arrived: Cell<u32>,
    /// The bytes that the server's last `DIRECT` has yet to bring.
    direct_left: Cell<usize>,
    unread: RefCell<VecDeque<(u8, Vec<u8>)>>,
}

impl Peer {
    /// Connects to a managed server with these options, and returns both ends.
    pub async fn with(server: &Options) -> (Self, managed::Connection) {
        Self::using(HELLO, peer_options(), server).await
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
        let peer = Self {
            raw,
            returns_credits: Cell::new(true),
            credits: Cell::new(FIRST_CREDITS),
            servers_credits: Cell::new(FIRST_CREDITS),
            sends_arrived: Cell::new(0),
            direct_left: Cell::new(0),
            unread: RefCell::default(),
        };
        if peer.raw.resources().context().quirks().client_speaks_first() {
            peer.send_frame(b"").await.unwrap();
        }
        (peer, server)
    }

    /// Sends these bytes as they are, once it has a credit that may be used for anything.
    pub async fn send_frame(&self, frame: &[u8]) -> Result<()> {
        while self.credits.get() <= 2 {
            self.receive_frame().await?;
        }
        self.spend(frame).await
    }

    async fn spend(&self, frame: &[u8]) -> Result<()> {
        self.credits.update(|credits| credits - 1);
        self.raw.send(frame).await
    }

    /// Sends a frame of one record.
    pub async fn send(&self, kind: u8, body: &[u8]) -> Result<()> {
        self.send_frame(&record(kind, body)).await
    }

    async fn receive_frame(&self) -> Result<()> {
        let frame = self.raw.recv().await?;
        assert_eq!(frame.immediate(), None);
        let credits = self.servers_credits.get().checked_sub(1).expect("the server has a credit");
        self.servers_credits.set(credits);
        self.sends_arrived.update(|count| count + 1);
        match self.direct_left.get() {
            0 => self.take_records(&frame),
            left => {
                assert!((1..=left).contains(&frame.len()));
                self.direct_left.set(left - frame.len());
                self.unread.borrow_mut().push_back((PART, frame.to_vec()));
            }
        }
        let unannounced = FIRST_CREDITS - credits;
        if self.returns_credits.get() && unannounced >= FIRST_CREDITS / 2 && self.credits.get() != 0 {
            self.servers_credits.set(FIRST_CREDITS);
            self.spend(&credit(unannounced as u16, RECEIVE_LEN)).await?;
        }
        Ok(())
    }

    fn take_records(&self, mut frame: &[u8]) {
        while let Some(&kind) = frame.split_off_first() {
            let len = fields_len(kind).unwrap_or_else(|| number(frame.split_off(..4).unwrap()));
            let body = frame.split_off(..len).unwrap();
            match kind {
                CREDIT => self.credits.update(|credits| credits + number(&body[..2])),
                FREED | SHRINK | PAD => {}
                _ => self.unread.borrow_mut().push_back((kind, body.to_vec())),
            }
            if kind == DIRECT {
                assert!(frame.is_empty());
                self.direct_left.set(number(body));
            }
        }
    }

    /// The kind and body of the next record that is not about flow control. Each SEND of a `DIRECT` comes as a `PART`.
    pub async fn next(&self) -> Result<(u8, Vec<u8>)> {
        loop {
            if let Some(record) = self.unread.borrow_mut().pop_front() {
                return Ok(record);
            }
            self.receive_frame().await?;
        }
    }

    /// As [`next`](Self::next), but it answers pings by itself.
    async fn next_but_pings(&self) -> (u8, Vec<u8>) {
        loop {
            match self.next().await.unwrap() {
                (PING, _) => self.pong().await.unwrap(),
                record => return record,
            }
        }
    }

    pub async fn pong(&self) -> Result<()> {
        self.send_frame(&numbered(PONG, self.sends_arrived.get())).await
    }

    pub async fn expect(&self, kind: u8) -> Vec<u8> {
        let next = self.next_but_pings().await;
        assert_eq!(next.0, kind);
        next.1
    }

    /// Returns once the server has dealt with all earlier frames.
    pub async fn settle(&self) {
        self.send(PING, b"").await.unwrap();
        self.expect(PONG).await;
    }

    /// The next message, and whether any of it came by `DIRECT`. It fails at any other record, such as one with a key.
    pub async fn message(&self) -> (Vec<u8>, bool) {
        let len = match self.next_but_pings().await {
            (MESSAGE, bytes) => return (bytes, false),
            (START, len) => number(&len),
            other => panic!("a message starts with {other:?}"),
        };
        let mut message = Vec::new();
        let mut is_direct = false;
        while message.len() < len {
            match self.next_but_pings().await {
                (PART, bytes) if !bytes.is_empty() => message.extend(bytes),
                (DIRECT, _) => is_direct = true,
                other => panic!("a message goes on with {other:?}"),
            }
        }
        assert_eq!(message.len(), len);
        (message, is_direct)
    }

    pub async fn lent(&self) -> Lease {
        Lease::from_fields(&self.expect(LEND).await)
    }

    /// Asks for memory. The error is the refusal's reason.
    pub async fn request(&self, len: u64, align_log2: u8, access: Access) -> Result<Lease, u8> {
        self.send(REQUEST, &request(len, align_log2, access)).await.unwrap();
        match self.next_but_pings().await {
            (LEND, fields) => Ok(Lease::from_fields(&fields)),
            (REFUSE, fields) => Err(fields[2]),
            other => panic!("the answer is {other:?}"),
        }
    }

    pub async fn release(&self, lease: &Lease, hand_back: bool) {
        self.send(RELEASE, &[&lease.number[..], &[hand_back.into()]].concat()).await.unwrap();
    }

    /// Waits for the recall of `lease`, and says that it has stopped using it.
    pub async fn stop(&self, lease: &Lease) {
        assert_eq!(self.expect(RECALL).await, lease.number);
        self.send(STOPPED, &lease.number).await.unwrap();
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
    use ErrorKind::{Disconnected, PermissionDenied, Protocol};
    let kinds = (result.unwrap_err().kind(), server.closed().await.kind());
    match has(Need::Acknowledgements) {
        true if has(Need::AccessEvents) => {
            assert!(
                matches!(kinds, (PermissionDenied | Disconnected, PermissionDenied | Protocol)),
                "{kinds:?}"
            )
        }
        true => assert!(matches!(kinds, (PermissionDenied | Disconnected, Disconnected)), "{kinds:?}"),
        false => assert_eq!(kinds, (Disconnected, Disconnected)),
    }
}

/// Checks that the server has ended the connection, and why.
pub async fn assert_broken(server: &managed::Connection, cause: &str) {
    let error = server.recv_handed_back().await.unwrap_err();
    assert!(error.kind() == ErrorKind::Protocol && error.to_string().contains(cause), "{cause}: {error:?}");
}
