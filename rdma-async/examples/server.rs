//! The other end of the `client` example: `server ADDR:PORT`.
//!
//! `ADDR` must belong to an RDMA device, or be a wildcard such as `0.0.0.0`.

use std::io;
use std::process::ExitCode;

use rdma_async::Access;
use rdma_async::managed::{Connection, Listener};

fn main() -> ExitCode {
    let [address] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        eprintln!("usage: server ADDR:PORT");
        return ExitCode::from(2);
    };
    // Any executor would do.
    if let Err(error) = async_io::block_on(async { serve(Listener::bind(address.as_str()).await?).await }) {
        eprintln!("server: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

pub(crate) async fn serve(listener: Listener) -> io::Result<()> {
    println!("listening on {}", listener.local_addr());
    let (first, peer) = listener.accept().await?;
    answer(&first).await?;
    println!("served {peer}");

    // These options share the first connection's device, completion queue, domain and pool.
    let shared = first.options();
    for _ in 0..3 {
        let request = listener.next_request().await?;
        let peer = request.peer_addr();
        let further = request.accept(&shared)?;
        answer(&further).await?;
        further.close().await?;
        println!("served {peer} on shared resources");
    }
    Ok(first.close().await?)
}

/// Answers the client's six steps.
async fn answer(connection: &Connection) -> io::Result<()> {
    // 1. A message derefs to its bytes.
    let message = connection.recv().await?;
    assert_eq!((&message[..], message.immediate()), (&b"hello, server"[..], None));

    // 2. It may come with an immediate.
    let message = connection.recv().await?;
    assert_eq!((&message[..], message.immediate()), (&b"with a number"[..], Some(42)));

    // 3. Read the memory that the client lends, change it, and hand it back.
    let remote = connection.recv_lent().await?;
    let mut text = remote.read(connection.pool().zeroed(remote.len() as usize)?, 0).await?;
    assert_eq!(&text[..], b"lent by the client");
    text.make_ascii_uppercase();
    remote.write(text, 0).await?;
    remote.hand_back()?;

    // 4. The library grants the client's request by itself. We see the memory when it comes back.
    let buffer = connection.recv_handed_back().await?;
    assert_eq!(buffer.split_at(32), (&[0; 32][..], &[7; 32][..]));

    // 5. A WRITE goes unnoticed, unless it has an immediate. Lent memory can change at any moment,
    // so we copy from it.
    let mailbox = connection.lend(connection.pool().zeroed(64)?, Access::REMOTE_WRITE).await?;
    let mut letter = vec![0; connection.recv_immediate().await? as usize];
    mailbox.read_at(&mut letter, 0)?;
    assert_eq!(letter, b"you have mail");

    // 6. Only the first of the client's two swaps took effect.
    if connection.resources().context().attributes().atomics {
        let word = connection.recv_handed_back().await?;
        assert_eq!(word[..], 1u64.to_ne_bytes());
    }
    Ok(())
}
