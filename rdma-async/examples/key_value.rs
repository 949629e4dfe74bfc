//! A key-value store. Clients put by message, and get by READ with no help from the server's CPU.
//!
//! A READ can overlap a put and see parts of two values, so each slot ends with a checksum, and a
//! client reads again if that does not match. This runs a server and four clients in one process.

use std::sync::{Arc, Mutex};

use rdma_async::{
    Access, Connection, Error, ErrorKind, Exposed, Listener, Options, RemoteRegion, Resources, Result,
};
use tokio::task::JoinSet;

/// A slot holds the value's length in one byte, the value, padding and the checksum.
const SLOT_LEN: usize = 256;
const CHECKSUM_AT: usize = SLOT_LEN - 8;

/// FNV-1a, but starting from 0, so that a zeroed slot is a valid empty value.
fn checksum(bytes: &[u8]) -> [u8; 8] {
    bytes.iter().fold(0, |sum, &byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)).to_be_bytes()
}

fn encode(value: &[u8]) -> Option<[u8; SLOT_LEN]> {
    let mut slot = [0; SLOT_LEN];
    let (body, sum) = slot.split_at_mut(CHECKSUM_AT);
    body.get_mut(1..=value.len())?.copy_from_slice(value);
    body[0] = value.len() as u8;
    sum.copy_from_slice(&checksum(body));
    Some(slot)
}

fn decode(slot: &[u8]) -> Option<&[u8]> {
    let (body, sum) = slot.split_at(CHECKSUM_AT);
    body.get(1..=usize::from(body[0])).filter(|_| sum == checksum(body))
}

/// Tells a client where the table is, and applies its puts until it leaves.
/// The lock keeps two puts from mixing, which would leave a slot torn for good.
async fn serve(connection: Connection, table: Arc<Mutex<Exposed>>) -> Result<()> {
    let remote = table.lock().unwrap().remote();
    connection.send(&remote.to_bytes()).await?;
    loop {
        let put = connection.recv().await?;
        let stored = put.split_first().and_then(|(&key, value)| {
            table.lock().unwrap().write_at(&encode(value)?, usize::from(key) * SLOT_LEN).ok()
        });
        connection.send(&[u8::from(stored.is_some())]).await?;
    }
}

struct Client {
    connection: Connection,
    table: RemoteRegion,
}

impl Client {
    async fn new(connection: Connection) -> Result<Self> {
        let table = RemoteRegion::from_bytes(&connection.recv().await?)?;
        Ok(Self { connection, table })
    }

    async fn put(&mut self, key: u8, value: &[u8]) -> Result<()> {
        self.connection.send(&[&[key], value].concat()).await?;
        match self.connection.recv().await?[..] {
            [1] => Ok(()),
            _ => Err(Error::new(ErrorKind::LimitExceeded, "the value does not fit in a slot")),
        }
    }

    async fn get(&self, key: u8) -> Result<Vec<u8>> {
        let remote = self.table.slice(u64::from(key) * SLOT_LEN as u64..)?;
        let mut slot = self.connection.pool().zeroed(SLOT_LEN)?;
        loop {
            slot = self.connection.read(slot, remote).await?;
            if let Some(value) = decode(&slot) {
                return Ok(value.to_vec());
            }
        }
    }
}

/// Uses a key of its own, and races with the other clients for key 0.
async fn exercise(mut client: Client, id: u8) -> Result<()> {
    assert_eq!(client.get(id).await?, b"");
    for round in 0..50 {
        let value = format!("client {id}, round {round}");
        client.put(id, value.as_bytes()).await?;
        assert_eq!(client.get(id).await?, value.as_bytes());

        client.put(0, &[id; 200]).await?;
        let shared = client.get(0).await?;
        assert_eq!(shared, [shared[0]; 200]);
    }
    assert_eq!(client.put(id, &[0; SLOT_LEN]).await.unwrap_err().kind(), ErrorKind::LimitExceeded);
    client.connection.close().await
}

#[tokio::main]
async fn main() -> Result<()> {
    // The server's connections share one domain, so one key to the table serves them all.
    let resources = Resources::builder().open_async().await?;
    let pool = resources.pool().clone();
    let slots = rdma_async::unblock(move || pool.zeroed(256 * SLOT_LEN)).await?;
    let table = resources.expose_async(slots, Access::REMOTE_READ).await?;
    let table = Arc::new(Mutex::new(table));
    let host = resources.port().ip().expect("the port has an IP address");
    let listener = Listener::bind_with((host, 0), &Options::new().resources(&resources)).await?;

    let mut clients = JoinSet::new();
    for id in 1..=4 {
        let (client, (server, _)) =
            tokio::try_join!(Connection::connect(listener.local_addr()), listener.accept())?;
        tokio::spawn(serve(server, table.clone()));
        clients.spawn(exercise(Client::new(client).await?, id));
    }
    clients.join_all().await.into_iter().collect::<Result<()>>()?;
    println!("4 clients each put and got 100 values");
    Ok(())
}

#[test]
fn it_works() {
    main().unwrap();
}
