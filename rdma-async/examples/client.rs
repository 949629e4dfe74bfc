//! A tour of managed connections: start the `server` example, and then `client ADDR:PORT`.

use std::alloc::Layout;
use std::io::{self, Write};
use std::process::ExitCode;

use rdma_async::Access;
use rdma_async::managed::{Connection, LoanEnd};

fn main() -> ExitCode {
    let [address] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        eprintln!("usage: client ADDR:PORT");
        return ExitCode::from(2);
    };
    // Any executor would do.
    if let Err(error) = async_io::block_on(visit(address)) {
        eprintln!("client: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

pub(crate) async fn visit(address: &str) -> io::Result<()> {
    let first = Connection::connect(address).await?;
    tour(&first).await?;
    println!("finished on the first connection");

    // These options share the first connection's device, completion queue, domain and pool.
    let shared = first.options();
    for number in 1..=3 {
        let further = Connection::connect_with(address, &shared).await?;
        tour(&further).await?;
        // Closing delivers all that was sent.
        further.close().await?;
        println!("finished on shared connection {number}");
    }
    Ok(first.close().await?)
}

/// Six steps, each of which the server checks.
async fn tour(connection: &Connection) -> io::Result<()> {
    // 1. Fill registered memory, and send it. The call gives the buffer back.
    let mut buffer = connection.pool().with_capacity(64)?;
    buffer.write_all(b"hello, server")?;
    let mut buffer = connection.send(buffer).await?;

    // 2. A slice can be sent too, and any message can carry a 32-bit immediate.
    connection.send(b"with a number").immediate(42).await?;

    // 3. Lend the buffer. We get it back once the server can no longer reach it.
    buffer.clear();
    buffer.write_all(b"lent by the client")?;
    let mut loan = connection.lend(buffer, Access::REMOTE_READ | Access::REMOTE_WRITE).await?;
    let (buffer, end) = loan.ended().await?;
    assert_eq!((&buffer[..], end), (&b"LENT BY THE CLIENT"[..], LoanEnd::HandedBack));

    // 4. Ask the server for zeroed memory, write to its second half, and hand it back.
    let remote = connection.request_memory(64, Access::REMOTE_WRITE).await?;
    remote.write(&[7; 32], 32).await?;
    remote.hand_back()?;

    // 5. Write to memory that the server lends. The immediate wakes it, and here says how much to read.
    let (mailbox, letter) = (connection.recv_lent().await?, b"you have mail");
    mailbox.write(letter, 0).immediate(letter.len() as u32).await?;
    // Dropping remote memory releases it.
    drop(mailbox);

    // 6. Compare-and-swap returns the earlier value, whether or not it swapped. Not every device has it.
    if !connection.resources().context().attributes().atomics {
        return Ok(());
    }
    let word = connection.request_layout(Layout::new::<u64>(), Access::REMOTE_ATOMIC).await?;
    assert_eq!(word.compare_and_swap(0, 0, 1).await?, 0);
    assert_eq!(word.compare_and_swap(0, 0, 2).await?, 1);
    Ok(word.hand_back()?)
}
