//! The client: timed operations, each followed by an untimed check.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rdma_async::{Access, Connection, Error, ErrorKind, RemoteRegion};
use serde_json::json;

use super::arguments::Arguments;
use super::wire::{ECHO, GREETING, Operation, Plan};
use crate::failure::{During, Failure, Result, say};
use crate::pattern;
use crate::report::Report;
use crate::statistics::Statistics;
use crate::watchdog::{supervise, within};

pub(super) fn run(server: &str, plan: Plan, arguments: &Arguments) -> Result<()> {
    let Plan { operation, size } = plan;
    let common = &arguments.common;
    let (connection, region) = async_io::block_on(connect(server, plan, arguments))?;
    let text = |address: Option<SocketAddr>| address.map_or("unknown".into(), |address| address.to_string());
    let local = text(connection.local_addr());
    let remote = text(connection.peer_addr());
    if !common.json {
        say(format_args!("  local address:  {local}\n  remote address: {remote}"))?;
    }

    let mut statistics = Statistics::new(arguments.each);
    let suspects = "the server has stopped, or is another program";
    let elapsed = supervise(common.schedule(), suspects, Some(connection.resources()), async |progress| {
        let mut elapsed = Duration::ZERO;
        for round in 0..common.iters {
            let time =
                round_trip(&connection, plan, region, round).await.map_err(|error| error.to_string())?;
            statistics.record(time);
            elapsed += time;
            progress.set_finished(round + 1);
        }
        if let Some(region) = region.filter(|_| operation.is_atomic()) {
            let last = connection.fetch_and_add(region, 0).await;
            last.and_then(|last| check_word(last, common.iters)).map_err(|error| error.to_string())?;
        }
        Ok(elapsed)
    })?;

    let object = json!({
        "op": operation.to_string(),
        "device": connection.resources().context().name(),
        "local": local,
        "remote": remote,
    });
    let bytes_per_iter = size as u64 * if operation == Operation::Send { 2 } else { 1 };
    Report { size, bytes_per_iter, elapsed, statistics }.print(common, object)
}

/// There is a region for every operation but a SEND.
async fn connect(
    server: &str,
    plan: Plan,
    arguments: &Arguments,
) -> Result<(Connection, Option<RemoteRegion>)> {
    let timeout = arguments.common.timeout;
    let mut options = arguments
        .common
        .class
        .options()
        .timeout(timeout)
        .private_data(&plan.encode())
        .receive_depth(1)
        .receive_len(plan.size.max(RemoteRegion::ENCODED_LEN))
        // The server's empty probes need this right. It opens nothing, since the client exposes no memory.
        .access(Access::REMOTE_WRITE);
    if let Some(source) = arguments.source {
        options = options.source(source);
    }
    let connection = Connection::connect_with(server, &options).await.during("connecting")?;
    if plan.operation == Operation::Send {
        return Ok((connection, None));
    }
    let stage = format!("handshake with {server}");
    if !connection.peer_private_data().starts_with(GREETING) {
        return Err(Failure::new(stage, "it is not cm-pingpong, so only --op send can work"));
    }
    if connection.resources().context().quirks().client_speaks_first() {
        within(timeout, "the opening message to leave", connection.send(b"")).await.during(&stage)?;
    }
    let message = within(timeout, "the server's memory", connection.recv()).await.during(&stage)?;
    let region = RemoteRegion::from_bytes(&message).and_then(|region| region.slice(..plan.size as u64));
    Ok((connection, Some(region.during(&stage)?)))
}

async fn round_trip(
    connection: &Connection,
    Plan { operation, size }: Plan,
    region: Option<RemoteRegion>,
    round: u32,
) -> Result<Duration, Error> {
    if let Some(region) = region.filter(|_| operation.is_atomic()) {
        let start = Instant::now();
        let old = match operation {
            Operation::Cas => connection.compare_and_swap(region, round.into(), u64::from(round) + 1).await?,
            _ => connection.fetch_and_add(region, 1).await?,
        };
        let time = start.elapsed();
        return check_word(old, round).map(|()| time);
    }

    let mut buffer = connection.pool().zeroed(size)?;
    if operation != Operation::Read {
        pattern::fill(&mut buffer, round);
    }
    let start = Instant::now();
    let mut buffer = match region {
        Some(region) if operation == Operation::Read => connection.read(buffer, region).await?,
        Some(region) => connection.write(buffer, region).await?,
        None => {
            connection.send(buffer).immediate(ECHO).await?;
            connection.recv().await?.into_buffer()
        }
    };
    let time = start.elapsed();
    if let Some(region) = region.filter(|_| operation == Operation::Write) {
        buffer.fill(0xff);
        buffer = connection.read(buffer, region).await?;
    }
    if buffer.len() != size {
        return Err(invalid(format!("the echo has {} bytes, not {size}", buffer.len())));
    }
    pattern::check(&buffer, if operation == Operation::Read { 0 } else { round }).map_err(invalid)?;
    Ok(time)
}

fn check_word(found: u64, expected: u32) -> Result<(), Error> {
    match found == u64::from(expected) {
        true => Ok(()),
        false => Err(invalid(format!("invalid data: the counter is {found}, not {expected}"))),
    }
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::Protocol, cause)
}
