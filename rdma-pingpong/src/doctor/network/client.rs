//! The client. It tries each of its NICs with each of the listener's.

use std::net::IpAddr;

use rdma_async::{Connection, Endpoint, Error, ErrorKind, RemoteRegion};
use rdma_core_safe::Gid;
use serde_json::{Value, json};

use super::nics::{Counters, Settings};
use super::probe::{Figures, Stage};
use super::wire::{ADVICE, Channel, MOST_NICS, Moved, Nic, Offer, Refusal, Request, Way, trial_limit};
use super::{causes, text};
use crate::failure::{Failure, Result, say};
use crate::tcp::Stream;
use crate::watchdog::{progress_bar, within};

pub(in crate::doctor) fn examine(host: &str, settings: &Settings<'_>, as_json: bool) -> Result<()> {
    let ours = settings.nics()?;
    let stream = Stream::connect(host, settings.port, settings.timeout, ADVICE)?;
    let mut channel = Channel::greet(stream, settings.timeout)?;
    let theirs: Vec<Nic> = channel.receive("its list of NICs", settings.timeout)?;
    if theirs.len() > MOST_NICS {
        return Err(channel
            .stream
            .failure(format_args!("it has {} NICs; the limit is {MOST_NICS}", theirs.len())));
    }

    let bar = progress_bar("pair", Some((ours.len() * theirs.len()) as u64));
    let mut pairs = Vec::new();
    for local in &ours {
        for (index, remote) in theirs.iter().enumerate() {
            bar.set_message(format!("({} to {})", local.device, remote.device.escape_debug()));
            let pair = Trial { channel: &mut channel, settings, local, remote, index }.run()?;
            if !as_json {
                bar.suspend(|| text::pair(&pair, pairs.is_empty()))?;
            }
            pairs.push(pair);
            bar.inc(1);
        }
    }
    bar.finish_and_clear();
    channel.send(&Request::Leave)?;

    let [pass, fail, skipped] = ["pass", "fail", "skipped"]
        .map(|result| pairs.iter().filter(|pair| pair["result"] == result).count());
    let problem = match (pass, fail) {
        (0, 0) => Some("the two machines have no kind of NIC in common".into()),
        (_, 0) => None,
        _ => Some(format!(
            "{fail} of {} pairs of NICs failed; the report gives the cause of each",
            pass + fail
        )),
    };
    let counts = json!({"pass": pass, "fail": fail, "skipped": skipped});
    match as_json {
        true => {
            say(json!({"passed": problem.is_none(), "problem": problem, "counts": counts, "pairs": pairs}))?
        }
        false => say(format_args!("{pass} passed, {fail} failed, {skipped} skipped"))?,
    }
    problem.map_or(Ok(()), |problem| Err(Failure::new(format_args!("the network to {host}"), problem)))
}

struct Trial<'a> {
    channel: &'a mut Channel,
    settings: &'a Settings<'a>,
    local: &'a Nic,
    remote: &'a Nic,
    /// The remote NIC's place in its list.
    index: usize,
}

impl Trial<'_> {
    /// Returns the pair's part of the report. It fails only if the listener does.
    fn run(mut self) -> Result<Value> {
        let (local, remote, route) = (self.local, self.remote, self.route());
        let mut figures = Figures::default();
        let mut moved = [Moved::new(), Moved::new()];
        let (result, error, cause) = if local.fabric != remote.fabric {
            (
                "skipped",
                None,
                Some(
                    format!("{} cannot talk to {}", json!(local.fabric), json!(remote.fabric))
                        .replace('"', ""),
                ),
            )
        } else {
            let counters = Counters::read(local);
            let outcome = self.attempt(route, &mut figures, &mut moved[1])?;
            moved[0] = counters.moved();
            match outcome {
                Ok(()) => ("pass", None, causes::of_counters(moved.iter())),
                Err(error) => {
                    let cause = causes::of_failure((local, remote), route, figures.stage, &error);
                    ("fail", Some(error.to_string()), Some(cause))
                }
            }
        };
        let end = |nic: &Nic, address: Option<IpAddr>, moved: &Moved| json!({"device": nic.device, "port": nic.port, "mtu": nic.mtu, "address": address, "counters": moved});
        let mut pair = json!(figures);
        pair["local"] = end(local, route.map(|route| route.0), &moved[0]);
        pair["remote"] = end(remote, route.map(|route| route.1), &moved[1]);
        (pair["result"], pair["error"], pair["cause"]) = (json!(result), json!(error), json!(cause));
        Ok(pair)
    }

    /// The two addresses of one IP version that have the most in common, if there are any. IPv4 is preferred.
    fn route(&self) -> Option<(IpAddr, IpAddr)> {
        let bits = |address| u128::from_be_bytes(Gid::from(address).0);
        let all =
            self.local.addresses.iter().flat_map(|&a| self.remote.addresses.iter().map(move |&b| (a, b)));
        all.filter(|(a, b)| a.is_ipv4() == b.is_ipv4())
            .min_by_key(|&(a, b)| (a.is_ipv6(), (bits(a) ^ bits(b)).checked_ilog2()))
    }

    /// The outer error is the listener's, and the inner one the pair's.
    fn attempt(
        &mut self,
        route: Option<(IpAddr, IpAddr)>,
        figures: &mut Figures,
        moved_there: &mut Moved,
    ) -> Result<Result<(), Error>> {
        let prepare = || {
            let (resources, options) = self.settings.open(self.local)?;
            Ok(match route {
                Some((source, address)) => {
                    (resources, options.source(source), None, Way::Address((address, 0).into()))
                }
                None => {
                    let connection = Connection::unconnected(&options)?;
                    let way = Way::Endpoint(connection.endpoint()?.to_bytes().into());
                    (resources, options, Some(connection), way)
                }
            })
        };
        let (resources, options, by_hand, way) = match prepare() {
            Ok(prepared) => prepared,
            Err(error) => return Ok(Err(error)),
        };
        let timeout = self.settings.timeout;
        self.channel.send(&Request::Try { nic: self.index, way })?;
        let offer = match self.channel.receive::<Result<Offer, Refusal>>("its offer", timeout)? {
            Ok(offer) => offer,
            Err(Refusal { cause, is_unreachable }) => {
                let kind = if is_unreachable { ErrorKind::Unreachable } else { ErrorKind::Other };
                return Ok(Err(Error::new(
                    kind,
                    format_args!("the listener says: {}", cause.escape_debug()),
                )));
            }
        };

        let work = async {
            figures.stage = Stage::Connecting;
            let connection = match (offer.way, by_hand, route) {
                (Way::Address(address), _, Some((_, ip))) => {
                    Connection::connect_with((ip, address.port()), &options).await?
                }
                (Way::Endpoint(bytes), Some(connection), _) => {
                    connection.connect_to(&Endpoint::from_bytes(&bytes)?).map(|()| connection)?
                }
                _ => {
                    return Err(Error::new(
                        ErrorKind::Protocol,
                        "the listener's offer does not fit the request",
                    ));
                }
            };
            figures
                .measure(
                    &connection,
                    RemoteRegion::from_bytes(&offer.memory)?,
                    self.local.mtu.min(self.remote.mtu),
                )
                .await
        };
        let outcome = resources.block_on(within(trial_limit(timeout), "an answer", work));
        self.channel.send(&Request::End)?;
        *moved_there = self.channel.receive("its counters", timeout)?;
        Ok(outcome)
    }
}
