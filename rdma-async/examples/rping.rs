//! Either end of rdma-core's `rping`.
//!
//! For each ping the client describes some text, which the server READs, and then a second buffer,
//! to which the server WRITEs the text. The server sends a go-ahead after each step.

use std::error::Error;
use std::process::ExitCode;

use rdma_async::{Access, Connection, ErrorKind, Listener, RemoteKey, RemoteRegion};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const USAGE: &str = "usage: rping -s|-c [-a ADDRESS] [-p PORT] [-C COUNT] [-S SIZE] [-V]";
/// The sizes that the stock tool takes.
const SIZES: std::ops::Range<usize> = 23..1 << 16;

fn main() -> ExitCode {
    match async_io::block_on(rping(std::env::args().skip(1))) {
        Ok(pings) => {
            println!("{pings} pings");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("rping: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Runs the program, and returns the number of pings.
pub(crate) async fn rping(mut arguments: impl Iterator<Item = String>) -> Result<u64> {
    let (mut serves, mut host, mut port) = (None, None, 7174);
    let (mut count, mut size, mut validates) = (0, 64, false);
    while let Some(flag) = arguments.next() {
        let mut value = || arguments.next().ok_or(format!("{flag} needs a value"));
        let invalid = |error| format!("bad value for {flag}: {error}");
        match flag.as_str() {
            "-s" | "-c" => serves = Some(flag == "-s"),
            "-a" => host = Some(value()?),
            "-p" => port = value()?.parse().map_err(invalid)?,
            "-C" => count = value()?.parse().map_err(invalid)?,
            "-S" => size = value()?.parse().map_err(invalid)?,
            "-V" => validates = true,
            _ => return Err(format!("unknown option {flag:?}; {USAGE}").into()),
        }
    }
    if !SIZES.contains(&size) {
        return Err(format!("-S must be from {} to {}", SIZES.start, SIZES.end - 1).into());
    }
    match (serves.ok_or(USAGE)?, host) {
        (true, host) => {
            let listener = Listener::bind((host.as_deref().unwrap_or("0.0.0.0"), port)).await?;
            serve(&listener.accept().await?.0).await
        }
        (false, Some(host)) => ping(&Connection::connect((host, port)).await?, count, size, validates).await,
        (false, None) => Err("-c needs the server's address, with -a".into()),
    }
}

/// Pings `count` times, or for ever if that is 0.
async fn ping(server: &Connection, count: u64, size: usize, validates: bool) -> Result<u64> {
    let expose = |access| Result::Ok(server.resources().expose(server.pool().zeroed(size)?, access)?);
    let (source, sink) = (expose(Access::REMOTE_READ)?, expose(Access::REMOTE_WRITE)?);
    let mut echo = vec![0; size];
    for number in (0..).take_while(|&number| count == 0 || number < count) {
        let letters = (b'A'..=b'z').cycle().skip((number % 58) as usize);
        let text = format!("rdma-ping-{number}: ").into_bytes().into_iter().chain(letters);
        let text: Vec<u8> = text.take(size - 1).chain([0]).collect();
        source.write_at(&text, 0)?;
        for region in [source.remote(), sink.remote()] {
            server.send(&encode(region)).await?;
            server.recv().await?;
        }
        sink.read_at(&mut echo, 0)?;
        if validates && echo != text {
            return Err(format!("ping {number} came back changed").into());
        }
    }
    server.close().await?;
    Ok(count)
}

/// Answers pings until the client disconnects.
async fn serve(client: &Connection) -> Result<u64> {
    let mut pings = 0;
    loop {
        let source = match client.recv().await {
            Err(error) if error.kind() == ErrorKind::Disconnected => return Ok(pings),
            message => decode(&message?)?,
        };
        let mut text = client.read(client.pool().zeroed(source.len() as usize)?, source).await?;
        client.send(&[0; 16]).await?;

        let sink = decode(&client.recv().await?)?;
        let len = text.iter().position(|&byte| byte == 0).map_or(text.len(), |end| end + 1);
        text.select(0..len);
        client.write(text, sink).await?;
        pings += 1;
        // The client may leave as soon as it has this, before its device acknowledges it.
        match client.send(&[0; 16]).await {
            Err(error) if error.kind() == ErrorKind::Disconnected => return Ok(pings),
            sent => sent?,
        }
    }
}

/// Address, key and length, big-endian.
fn encode(region: RemoteRegion) -> Vec<u8> {
    let (key, len) = (region.key().0, region.len() as u32);
    [&region.address().to_be_bytes()[..], &key.to_be_bytes(), &len.to_be_bytes()].concat()
}

fn decode(message: &[u8]) -> Result<RemoteRegion> {
    let fields = u128::from_be_bytes(message.try_into().map_err(|_| "the client's message is not 16 bytes")?);
    let (address, key, len) = ((fields >> 64) as u64, (fields >> 32) as u32, fields as u32);
    if len as usize >= SIZES.end {
        return Err(format!("the client's ping is {len} bytes, but the limit is {}", SIZES.end - 1).into());
    }
    Ok(RemoteRegion::new(address, len.into(), RemoteKey(key))?)
}
