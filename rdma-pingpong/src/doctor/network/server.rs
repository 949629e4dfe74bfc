//! The listener. It serves one client at a time, and lends it some memory for each trial.

use std::pin::pin;
use std::thread;

use async_io::block_on;
use futures::channel::oneshot;
use futures::future;
use rdma_async::{Access, Connection, Endpoint, Error, ErrorKind, Exposed, Listener};

use super::nics::{Counters, Settings};
use super::wire::{ADVICE, Channel, MEMORY_LEN, MOST_NICS, Nic, Offer, Refusal, Request, Way, trial_limit};
use crate::failure::{Failure, Result, say};
use crate::tcp;

/// Serves until it is interrupted, and tells `complain` of each client that fails. With `once` the first is the last.
pub(in crate::doctor) fn serve(
    settings: &Settings<'_>,
    once: bool,
    complain: impl Fn(Failure),
) -> Result<()> {
    // What can be refused without a client is refused before one is kept waiting.
    settings.nics()?;
    let listener = tcp::Listener::bind(settings.port)?;
    say(format_args!("listening on TCP port {}", settings.port))?;
    loop {
        let stream = listener.accept(settings.timeout, ADVICE)?;
        let peer = stream.peer;
        let outcome = Channel::greet(stream, settings.timeout)
            .and_then(|channel| answer(channel, settings))
            .and_then(|trials| say(format_args!("{peer} has made {trials} trials")));
        if once {
            return outcome;
        }
        outcome.unwrap_or_else(&complain);
    }
}

/// Returns the number of trials.
fn answer(mut channel: Channel, settings: &Settings<'_>) -> Result<usize> {
    let nics = settings.nics()?;
    channel.send(&nics)?;
    let most = MOST_NICS * nics.len();
    for trials in 0..=most {
        let cause = match channel.receive("its next request", settings.timeout)? {
            Request::Leave => return Ok(trials),
            Request::Try { nic, way } => match nics.get(nic) {
                Some(_) if trials == most => break,
                Some(nic) => {
                    lend(&mut channel, settings, nic, &way)?;
                    continue;
                }
                None => format!("it asks for NIC {nic} of {}", nics.len()),
            },
            Request::End => "it ends a trial that has not begun".into(),
        };
        return Err(channel.stream.failure(cause));
    }
    Err(channel.stream.failure(format_args!("it asks for more than {most} trials")))
}

/// One trial, from the offer to the counters.
fn lend(channel: &mut Channel, settings: &Settings<'_>, nic: &Nic, way: &Way) -> Result<()> {
    let counters = Counters::read(nic);
    let (offer, loan) = match block_on(Loan::new(settings, nic, way)) {
        Ok(made) => made,
        Err(error) => {
            let is_unreachable = matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::TimedOut);
            return channel.send(&Err::<Offer, _>(Refusal { cause: error.to_string(), is_unreachable }));
        }
    };
    channel.send(&Ok::<_, Refusal>(offer))?;
    let request = thread::scope(|scope| {
        let (_running, ended) = oneshot::channel::<()>();
        scope.spawn(|| drop(block_on(future::select(pin!(loan.hold()), ended))));
        // The client's own limit starts a little later than ours.
        channel.receive("the end of its trial", trial_limit(settings.timeout) + settings.timeout)
    })?;
    match request {
        Request::End => channel.send(&counters.moved()),
        _ => Err(channel.stream.failure("it has not ended its trial")),
    }
}

/// What one trial reaches.
struct Loan {
    listener: Option<Listener>,
    _connection: Option<Connection>,
    _memory: Exposed,
}

impl Loan {
    async fn new(settings: &Settings<'_>, nic: &Nic, way: &Way) -> Result<(Offer, Self), Error> {
        let (resources, options) = settings.open(nic)?;
        let rights = Access::REMOTE_WRITE | Access::REMOTE_READ;
        let (options, memory) =
            (options.access(rights), resources.expose(resources.pool().zeroed(MEMORY_LEN)?, rights)?);
        let (way, listener, connection) = match way {
            Way::Address(address) if nic.addresses.contains(&address.ip()) => {
                let listener = Listener::bind_with((address.ip(), 0), &options).await?;
                (Way::Address(listener.local_addr()), Some(listener), None)
            }
            Way::Address(address) => {
                let message = format_args!("{} is not an address of {}", address.ip(), nic.device);
                return Err(Error::new(ErrorKind::AddressNotAvailable, message));
            }
            Way::Endpoint(bytes) => {
                let connection = Connection::unconnected(&options)?;
                connection.connect_to(&Endpoint::from_bytes(bytes)?)?;
                (Way::Endpoint(connection.endpoint()?.to_bytes().into()), None, Some(connection))
            }
        };
        let offer = Offer { way, memory: memory.remote().to_bytes().into() };
        Ok((offer, Self { listener, _connection: connection, _memory: memory }))
    }

    /// Accepts one connection, if it listens, and keeps it. A failure shows at the client.
    async fn hold(&self) {
        let _accepted = future::OptionFuture::from(self.listener.as_ref().map(Listener::accept)).await;
        future::pending().await
    }
}
