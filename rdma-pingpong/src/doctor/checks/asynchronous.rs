//! The raw connections and datagram sockets of `rdma-async`, without and with the connection manager.

use std::convert::identity;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use futures::try_join;
use rdma_async::transport::{Connected, Uc};
use rdma_async::{
    Access, Connection, DatagramSocket, Destination, ErrorKind, Listener, Options, Result, Transfer,
};

use super::data::{IMMEDIATE, LONG, expect, expect_bytes, expect_contents, sample};
use super::target::{Target, connections};

/// This fits the receives of a connection with the default options.
const MESSAGE_LEN: usize = 4096;

fn unreliable_pair(target: &Target) -> Result<(Connection<Uc>, Connection<Uc>)> {
    let options = target.options()?;
    let near = Connection::unconnected(&options)?;
    let far = Connection::unconnected(&options)?;
    near.connect_to(&far.endpoint()?)?;
    far.connect_to(&near.endpoint()?)?;
    Ok((near, far))
}

fn carries_immediates<T: Connected>(end: &Connection<T>) -> bool {
    end.resources().context().quirks().carries_immediates()
}

/// Sends borrowed bytes and buffers, short and long.
async fn exchange<T: Connected>(near: &Connection<T>, far: &Connection<T>) -> Result<()> {
    for bytes in [0, 1, 64, MESSAGE_LEN].map(sample) {
        // The receive is polled first, so it has to sleep and be woken.
        let (message, ()) = try_join!(far.recv(), near.send(&bytes))?;
        expect_bytes("a message", &message, &bytes)?;
        let immediate = carries_immediates(near).then_some(IMMEDIATE);
        immediate.into_iter().fold(near.send(near.pool().copy_from(&bytes)?), Transfer::immediate).await?;
        let message = far.recv().await?;
        expect("a message's immediate", message.immediate(), immediate)?;
        expect_bytes("a message", &message, &bytes)?;
    }
    Ok(())
}

pub(super) async fn send(target: &Target) -> Result<()> {
    let (near, far) = target.pair(identity).await?;
    exchange(&near, &far).await
}

pub(super) async fn unreliable_send(target: &Target) -> Result<()> {
    let (near, far) = unreliable_pair(target)?;
    exchange(&near, &far).await
}

pub(super) async fn chains(target: &Target) -> Result<()> {
    let (near, far) = target.pair(|options| options.send_segments(2)).await?;
    for bytes in [24, MESSAGE_LEN].map(sample) {
        near.send(near.pool().copy_from(&bytes[..9])?.chain(near.pool().copy_from(&bytes[9..])?)).await?;
        expect_bytes("a message", &far.recv().await?, &bytes)?;
    }
    Ok(())
}

pub(super) async fn write(target: &Target) -> Result<()> {
    write_between(target.pair(identity).await?).await
}

pub(super) async fn unreliable_write(target: &Target) -> Result<()> {
    write_between(unreliable_pair(target)?).await
}

async fn write_between<T: Connected>((near, far): (Connection<T>, Connection<T>)) -> Result<()> {
    let memory = far.resources().expose(far.pool().zeroed(LONG)?, Access::REMOTE_WRITE)?;
    let bytes = sample(LONG);
    near.write(&bytes[..8], memory.remote()).await?;
    let rest = near.write(&bytes[8..], memory.remote().slice(8..)?);
    if carries_immediates(&near) {
        rest.immediate(IMMEDIATE).await?;
        let notice = far.recv().await?;
        let found = (notice.immediate(), notice.written_len());
        expect("a WRITE's immediate and length", found, (Some(IMMEDIATE), Some(LONG - 8)))?;
    } else {
        rest.await?;
        try_join!(near.send(b""), far.recv())?;
    }
    expect_contents(&memory, &bytes)
}

async fn read_from(near: &Connection, far: &Connection) -> Result<()> {
    let memory = far.resources().expose(far.pool().copy_from(&sample(LONG))?, Access::REMOTE_READ)?;
    expect_bytes(
        "a READ's data",
        &near.read(near.pool().zeroed(LONG)?, memory.remote()).await?,
        &sample(LONG),
    )
}

pub(super) async fn read(target: &Target) -> Result<()> {
    let (near, far) = target.pair(identity).await?;
    read_from(&near, &far).await
}

pub(super) async fn atomics(target: &Target) -> Result<()> {
    let (near, far) = target.pair(identity).await?;
    let word = far.resources().expose(far.pool().zeroed(8)?, Access::REMOTE_ATOMIC)?;
    expect("the value before an addition", near.fetch_and_add(word.remote(), 300).await?, 0)?;
    expect("the value before a swap", near.compare_and_swap(word.remote(), 300, 7).await?, 300)?;
    expect("the value after a swap", near.fetch_and_add(word.remote(), 0).await?, 7)
}

pub(super) async fn unsignalled(target: &Target) -> Result<()> {
    let (near, far) = target.pair(|options| options.send_depth(8)).await?;
    // These go round both the send queue and the peer's receives more than once.
    for number in 0..100_u32 {
        near.send(&number.to_be_bytes()).unsignalled().await?;
        expect_bytes("a message", &far.recv().await?, &number.to_be_bytes())?;
    }
    Ok(())
}

pub(super) async fn shared_receives(target: &Target) -> Result<()> {
    let resources = target.resources().shared_receive_queue(8, MESSAGE_LEN).open()?;
    let (near, far) = connections(&resources, &Options::new().resources(&resources)).await?;
    exchange(&near, &far).await?;
    exchange(&far, &near).await
}

/// The other checks sleep in the reactor. This one sleeps on the completion queue itself.
pub(super) fn sleeping(target: &Target) -> Result<()> {
    let (near, far) = async_io::block_on(target.pair(identity))?;
    near.resources().block_on(exchange(&near, &far))
}

/// Sends a datagram of the largest size, and answers its sender.
async fn echo(near: &DatagramSocket, far: &DatagramSocket, to_far: &Destination) -> Result<()> {
    let bytes = sample(near.max_message_len());
    near.send_to(&bytes, to_far).await?;
    let (message, sender) = far.recv_from().await?;
    far.send_to(message.into_buffer(), &far.destination(&sender).await?).await?;
    expect_bytes("an echoed datagram", &near.recv_from().await?.0, &bytes)
}

pub(super) async fn datagrams(target: &Target) -> Result<()> {
    let options = target.options()?;
    let near = DatagramSocket::unbound(&options)?;
    let far = DatagramSocket::unbound(&options)?;
    echo(&near, &far, &near.destination(&far.endpoint()?).await?).await
}

pub(super) async fn lookup(target: &Target) -> Result<()> {
    let (ip, options) = target.addressed()?;
    let near = DatagramSocket::unbound(&options)?;
    let far = DatagramSocket::bind_with((ip, 0), &options).await?;
    let address = far.local_addr().expect("a bound socket has an address");
    echo(&near, &far, &near.lookup(address).await?).await
}

pub(super) async fn multicast(target: &Target) -> Result<()> {
    let (ip, options) = target.addressed()?;
    // Both groups are of the site alone, and are registered to nobody.
    let group: IpAddr = match ip {
        IpAddr::V4(_) => Ipv4Addr::new(239, 255, 72, 84).into(),
        IpAddr::V6(_) => Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0, 0x4854).into(),
    };
    let (near, far) = (DatagramSocket::unbound(&options)?, DatagramSocket::unbound(&options)?);
    let (membership, _far) = try_join!(near.join_multicast(group), far.join_multicast(group))?;
    near.send_to(&sample(64), membership.destination()).await?;
    expect_bytes("the group's datagram", &far.recv_from().await?.0, &sample(64))
}

pub(super) async fn connection(target: &Target) -> Result<()> {
    let (ip, options) = target.addressed()?;
    let options = options.private_data(&sample(16));
    let greeting = sample(16);
    let listener = Listener::bind_with((ip, 0), &options).await?;
    let (client, (server, _)) =
        try_join!(Connection::connect_with(listener.local_addr(), &options), listener.accept())?;
    for end in [&client, &server] {
        // The connection manager pads private data.
        expect("the private data", end.peer_private_data().get(..greeting.len()), Some(&greeting[..]))?;
    }
    exchange(&client, &server).await?;
    exchange(&server, &client).await?;
    read_from(&client, &server).await?;
    client.close().await?;
    let ending = server.recv().await.err().map(|error| error.kind());
    expect("the server's error after the client closed", ending, Some(ErrorKind::Disconnected))
}
