//! One end of a managed exchange: `serve ADDR:PORT` or `visit ADDR:PORT`.
//!
//! `ci/check-compatibility` builds this with a release's library and with today's, and runs one against
//! the other. So it may use only the API of the oldest release. Each end takes both parts of every
//! exchange, and panics if the other does not behave as released.

use std::io;

use futures::{AsyncReadExt, AsyncWriteExt, try_join};
use rdma_async::managed::{ByteStream, Connection, Listener, LoanEnd};
use rdma_async::verbs::{Gid, Lid, Path, SequenceNumber};
use rdma_async::{Access, Endpoint, ErrorKind, Mtu, QueueKey, QueuePairNumber, RemoteKey, RemoteRegion};

/// These lie on both sides of the largest small message, and the last takes more than one READ.
const MESSAGE_LENS: [usize; 7] = [0, 1, 4095, 4096, 4097, 100_000, (8 << 20) + 1];
/// This is several windows, so the sender depends on credits coming back.
const BURST: u32 = 100;
const STREAM_LEN: usize = 300_000;

fn main() -> io::Result<()> {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [role, address] if role == "serve" => async_io::block_on(async {
            let listener = Listener::bind(address.as_str()).await?;
            exchange(false, async || Ok(listener.accept().await?.0)).await
        }),
        [role, address] if role == "visit" => {
            async_io::block_on(exchange(true, async || Connection::connect(address.as_str()).await))
        }
        _ => Err(io::Error::other("usage: compatibility-peer serve|visit ADDR:PORT")),
    }
}

async fn exchange(
    is_client: bool,
    connect: impl AsyncFn() -> rdma_async::Result<Connection>,
) -> io::Result<()> {
    for leads in [is_client, !is_client] {
        let connection = connect().await?;
        byte_forms(&connection).await?;
        try_join!(send_messages(&connection), receive_messages(&connection))?;
        if leads {
            own_memory(&connection).await?;
            close(&connection).await?;
        } else {
            borrow_memory(&connection).await?;
            see_close(&connection).await?;
        }
        stream(ByteStream::new(connect().await?), leads).await?;
    }
    Ok(())
}

/// The period is a prime, so bytes that are misplaced by any power of two show.
fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(1..=251).repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

/// Both ends encode the same values, in which no two fields are alike.
async fn byte_forms(connection: &Connection) -> io::Result<()> {
    let path = Path::new(Lid(0x0102), Gid(*b"0123456789abcdef"));
    let bare = Endpoint::new(path, QueuePairNumber::new(0x03_0405)?);
    let mut full = bare;
    full.sequence = SequenceNumber::new(0x06_0708)?;
    full.queue_key = QueueKey(0x090a_0b0c);
    full.mtu = Some(Mtu::new(2048)?);
    full.responder_depth = Some(13);
    for endpoint in [bare, full] {
        connection.send(&endpoint.to_bytes()).await?;
        let theirs = connection.recv().await?;
        assert_eq!(theirs[..], endpoint.to_bytes(), "the encodings of an Endpoint differ");
        assert_eq!(Endpoint::from_bytes(&theirs)?, endpoint);
    }

    let region = RemoteRegion::new(0x0102_0304_0506_0708, 0x090a_0b0c_0d0e, RemoteKey(0x1112_1314))?;
    connection.send(&region.to_bytes()).await?;
    let theirs = connection.recv().await?;
    assert_eq!(theirs[..], region.to_bytes(), "the encodings of a RemoteRegion differ");
    assert_eq!(RemoteRegion::from_bytes(&theirs)?, region);
    Ok(())
}

async fn send_messages(connection: &Connection) -> io::Result<()> {
    for len in MESSAGE_LENS {
        connection.send(connection.pool().copy_from(&pattern(len))?).immediate(len as u32).await?;
    }
    connection.send(&pattern(5000)).await?;
    for number in 0..BURST {
        connection.send(&number.to_be_bytes()).await?;
    }
    Ok(())
}

async fn receive_messages(connection: &Connection) -> io::Result<()> {
    let with_immediates = MESSAGE_LENS.map(|len| (len, Some(len as u32)));
    for (len, immediate) in with_immediates.into_iter().chain([(5000, None)]) {
        let message = connection.recv().await?;
        assert!(message[..] == pattern(len), "the message of {len} bytes arrived changed");
        assert_eq!(message.immediate(), immediate);
    }
    for number in 0..BURST {
        assert_eq!(connection.recv().await?[..], number.to_be_bytes());
    }
    Ok(())
}

/// The numbered steps match those of `borrow_memory`.
async fn own_memory(connection: &Connection) -> io::Result<()> {
    // 1. The peer renews a lease, reads, writes with an immediate, and hands the memory back.
    let buffer = connection.pool().copy_from(b"lent text")?;
    let mut loan = connection.lend(buffer, Access::REMOTE_READ | Access::REMOTE_WRITE).await?;
    assert_eq!(connection.recv_immediate().await?, 0x0102_0304);
    let (buffer, end) = loan.ended().await?;
    assert_eq!((&buffer[..], end), (&b"lent TEXT"[..], LoanEnd::HandedBack));

    // 2. The peer drops a lease.
    let mut loan = connection.lend(buffer, Access::REMOTE_READ).await?;
    let (buffer, end) = loan.ended().await?;
    assert_eq!(end, LoanEnd::Released);

    // 3. We revoke a lease that the peer holds.
    let loan = connection.lend(buffer, Access::REMOTE_READ).await?;
    assert_eq!(&connection.recv().await?[..], b"holding");
    loan.revoke()?;
    connection.send(b"revoked").await?;

    // 4. The library refuses one request and grants another, which comes back changed.
    assert_eq!(connection.recv_handed_back().await?[..], [0, 12].map(u64::to_ne_bytes).concat());
    Ok(())
}

async fn borrow_memory(connection: &Connection) -> io::Result<()> {
    // 1.
    let remote = connection.recv_lent().await?;
    assert_eq!((remote.len(), remote.access()), (9, Access::REMOTE_READ | Access::REMOTE_WRITE));
    remote.renew().await?;
    assert!((1..=60).contains(&remote.remaining().as_secs()), "the term is {:?}", remote.remaining());
    assert_eq!(&remote.read(connection.pool().zeroed(9)?, 0).await?[..], b"lent text");
    remote.write(b"TEXT", 5).immediate(0x0102_0304).await?;
    remote.hand_back()?;

    // 2.
    assert_eq!(connection.recv_lent().await?.access(), Access::REMOTE_READ);

    // 3.
    let remote = connection.recv_lent().await?;
    connection.send(b"holding").await?;
    assert_eq!(&connection.recv().await?[..], b"revoked");
    assert_eq!(remote.renew().await.map_err(|error| error.kind()), Err(ErrorKind::Expired));

    // 4.
    let refused = connection.request_memory(1 << 30, Access::REMOTE_WRITE).await;
    assert_eq!(refused.err().map(|error| error.kind()), Some(ErrorKind::LimitExceeded));
    let words = connection.request_memory(16, Access::REMOTE_ATOMIC).await?;
    assert_eq!(words.fetch_and_add(8, 5).await?, 0);
    assert_eq!(words.compare_and_swap(8, 5, 12).await?, 5);
    Ok(words.hand_back()?)
}

async fn close(connection: &Connection) -> io::Result<()> {
    connection.send(b"last words").await?;
    Ok(connection.close().await?)
}

async fn see_close(connection: &Connection) -> io::Result<()> {
    assert_eq!(&connection.recv().await?[..], b"last words");
    assert_eq!(connection.recv().await.err().map(|error| error.kind()), Some(ErrorKind::Closed));
    Ok(())
}

/// The leader ends its direction first, and the other direction must stay open for the answer.
async fn stream(mut stream: ByteStream, leads: bool) -> io::Result<()> {
    let (bytes, mut received) = (pattern(STREAM_LEN), Vec::new());
    if !leads {
        stream.read_to_end(&mut received).await?;
    }
    // A short write and a long one travel in different ways.
    stream.write_all(&bytes[..10]).await?;
    stream.flush().await?;
    stream.write_all(&bytes[10..]).await?;
    stream.close().await?;
    if leads {
        stream.read_to_end(&mut received).await?;
    }
    assert!(received == bytes, "the stream arrived changed, with {} bytes", received.len());
    Ok(stream.get_ref().close().await?)
}
