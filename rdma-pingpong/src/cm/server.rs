//! The server: many clients on one thread, each with a protection domain of its own.

use std::cell::Cell;
use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use async_io::Timer;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, future, select_biased};
use rdma_async::{Access, ConnectRequest, Connection, Error, ErrorKind, Listener};

use super::arguments::{Arguments, PROGRAM};
use super::wire::{ECHO, GREETING, Operation, Plan};
use crate::common::Common;
use crate::failure::{During, Failure, Result, say};
use crate::pattern;
use crate::watchdog::within;

/// This bounds the memory that clients can make it take.
const MOST_CLIENTS: usize = 256;

pub(super) async fn run(address: &str, arguments: &Arguments) -> Result<()> {
    let listener =
        Listener::bind_with(address, &arguments.common.class.options()).await.during("listening")?;
    say(format_args!("listening on {}", listener.local_addr()))?;
    if arguments.once {
        let request = listener.next_request().await.during("listening")?;
        let serving = serve(request, &arguments.common);
        let refusing = async {
            loop {
                match listener.next_request().await {
                    Ok(request) => refuse(request, "the server takes only one client").print(PROGRAM),
                    Err(error) => return Err(Failure::new("listening", error)),
                }
            }
        };
        return future::select(pin!(serving), pin!(refusing)).await.factor_first().0;
    }
    let mut clients = FuturesUnordered::new();
    loop {
        select_biased! {
            outcome = clients.select_next_some() => {
                Result::unwrap_or_else(outcome, |failure: Failure| failure.print(PROGRAM));
            }
            request = listener.next_request().fuse() => match request.during("listening")? {
                request if clients.len() < MOST_CLIENTS => clients.push(serve(request, &arguments.common)),
                request => refuse(request, &format!("the server has its {MOST_CLIENTS} clients")).print(PROGRAM),
            },
        }
    }
}

fn refuse(request: ConnectRequest, reason: &str) -> Failure {
    let failure = Failure::new(format_args!("rejected {}", request.peer_addr()), reason);
    // This fails only if the client has already left.
    let _ = request.reject(reason.as_bytes());
    failure
}

async fn serve(request: ConnectRequest, common: &Common) -> Result<()> {
    let (peer, timeout) = (request.peer_addr(), common.timeout);
    let plan = match Plan::decode(request.private_data()) {
        Ok(plan) => plan,
        Err(reason) => return Err(refuse(request, &reason)),
    };
    // New options open new resources, so no client can reach another's memory.
    let options = common.class.options().timeout(timeout).send_depth(1).receive_depth(1);
    let options = match plan.operation {
        Operation::Send => options.receive_len(plan.size),
        _ => options.private_data(GREETING),
    };
    let connection = request.accept(&options).during(format_args!("accepting {peer}"))?;
    say(format_args!("{peer} connected for {}", plan.operation))?;
    let Err(error) = match plan.operation {
        Operation::Send => echo(&connection, timeout).await,
        _ => lend(&connection, plan, timeout).await,
    };
    match error.kind() {
        ErrorKind::Disconnected => say(format_args!("{peer} left")),
        _ => Err(Failure::new(format_args!("serving {peer}"), error)),
    }
}

/// One timer for each `timeout` notices silence, instead of one for each message.
async fn echo(connection: &Connection, timeout: Duration) -> Result<Infallible, Error> {
    let active = Cell::new(false);
    let echoing = async {
        loop {
            let message = connection.recv().await?;
            if message.immediate() != Some(ECHO) {
                let found = message.immediate().map_or("missing".into(), |value| format!("{value:#010x}"));
                let cause = format!("a message's immediate is {found}, not {ECHO:#010x}");
                return Err(Error::new(ErrorKind::Protocol, cause));
            }
            connection.send(message.into_buffer()).await?;
            active.set(true);
        }
    };
    let watching = async {
        loop {
            Timer::after(timeout).await;
            if !active.replace(false) {
                let cause = format!("timed out after {timeout:?} with no round trip");
                return Err(Error::new(ErrorKind::TimedOut, cause));
            }
        }
    };
    future::select(pin!(echoing), pin!(watching)).await.factor_first().0
}

/// One-sided work is invisible here, so an empty WRITE now and then shows that the client still exists.
async fn lend(connection: &Connection, plan: Plan, timeout: Duration) -> Result<Infallible, Error> {
    let mut memory = connection.pool().zeroed(plan.size)?;
    let access = match plan.operation {
        Operation::Write => Access::REMOTE_WRITE | Access::REMOTE_READ,
        Operation::Read => {
            pattern::fill(&mut memory, 0);
            Access::REMOTE_READ
        }
        _ => Access::REMOTE_ATOMIC,
    };
    let exposed = connection.resources().expose(memory, access)?;
    if connection.resources().context().quirks().client_speaks_first() {
        within(timeout, "the client's opening message", connection.recv()).await?;
    }
    within(timeout, "the client to take the memory", connection.send(&exposed.remote().to_bytes())).await?;
    let nowhere = rdma_async::RemoteRegion::new(0, 0, rdma_async::RemoteKey(0))?;
    loop {
        match within(timeout, "the client to leave", connection.recv()).await {
            Ok(_) => return Err(Error::new(ErrorKind::Protocol, "the client sent an unexpected message")),
            Err(error) if error.kind() == ErrorKind::TimedOut => connection.write(&[0; 0], nowhere).await?,
            Err(error) => return Err(error),
        }
    }
}
