//! Managed connections.

use futures::{AsyncReadExt, AsyncWriteExt, TryFutureExt, try_join};
use rdma_async::managed::{ByteStream, Connection, Listener, LoanEnd, Options};
use rdma_async::{Access, Error, ErrorKind, Result};

use super::data::{IMMEDIATE, LONG, expect, expect_bytes, sample};
use super::target::Target;

/// A buffer that is longer than this is sent from where it is.
const LARGE: usize = 256 << 10;

async fn pair(target: &Target) -> Result<(Connection, Connection)> {
    let (ip, raw) = target.addressed()?;
    let options = Options::new().raw(|_| raw);
    let listener = Listener::bind_with((ip, 0), &options).await?;
    let (client, (server, _)) =
        try_join!(Connection::connect_with(listener.local_addr(), &options), listener.accept())?;
    Ok((client, server))
}

/// Sends a message of each length in each direction, and closes.
async fn messages(target: &Target, lens: impl Iterator<Item = usize>) -> Result<()> {
    let (client, server) = pair(target).await?;
    for bytes in lens.map(sample) {
        for (from, to) in [(&client, &server), (&server, &client)] {
            let send = from.send(from.pool().copy_from(&bytes)?).immediate(IMMEDIATE).err_into::<Error>();
            let (_, message) = try_join!(send, to.recv())?;
            expect("a message's immediate", message.immediate(), Some(IMMEDIATE))?;
            expect_bytes("a message", &message, &bytes)?;
        }
    }
    client.close().await?;
    let ending = server.recv().await.err().map(|error| error.kind());
    expect("the server's error after the client closed", ending, Some(ErrorKind::Closed))
}

pub(super) async fn small_messages(target: &Target) -> Result<()> {
    // These are more than the first credits, and lie on both sides of any device's inline limit.
    messages(target, (0..=4096).step_by(64)).await
}

pub(super) async fn large_messages(target: &Target) -> Result<()> {
    messages(target, [4097, LARGE, LARGE + 1].into_iter()).await
}

pub(super) async fn leases(target: &Target) -> Result<()> {
    let (owner, borrower) = pair(target).await?;
    let bytes = sample(LONG);
    let mut loan = owner.lend(owner.pool().copy_from(&bytes)?, Access::REMOTE_READ).await?;
    let remote = borrower.recv_lent().await?;
    remote.renew().await?;
    expect_bytes("lent memory", &remote.read(borrower.pool().zeroed(LONG)?, 0).await?, &bytes)?;
    remote.hand_back()?;
    expect("the loan's end", loan.ended().await?.1, LoanEnd::HandedBack)?;

    let remote = borrower.request_memory(LONG, Access::REMOTE_WRITE).await?;
    remote.write(&bytes, 0).await?;
    remote.hand_back()?;
    expect_bytes("memory that was handed back", &owner.recv_handed_back().await?, &bytes)
}

pub(super) async fn byte_stream(target: &Target) -> Result<()> {
    let (client, server) = pair(target).await?;
    let mut client = ByteStream::new(client);
    let mut server = ByteStream::new(server);
    pour(&mut client, &mut server).await?;
    pour(&mut server, &mut client).await
}

/// Writes to one direction of a stream and ends it, while the other end reads.
async fn pour(from: &mut ByteStream, to: &mut ByteStream) -> Result<()> {
    let bytes = sample(LARGE);
    let mut received = Vec::new();
    let write = async {
        from.write_all(&bytes).await?;
        from.close().await
    };
    try_join!(write, to.read_to_end(&mut received))
        .map_err(|error| error.downcast().unwrap_or_else(|error| Error::new(ErrorKind::Other, error)))?;
    expect_bytes("the stream", &received, &bytes)
}
