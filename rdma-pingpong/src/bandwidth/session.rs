//! One run, from the connected queue pairs to the results. The order of its steps is perftest's.

use super::arguments::{Arguments, Operation, SAME_OPTIONS};
use super::results::Results;
use super::set_up::Link;
use super::traffic::Traffic;
use super::wire::{Measurement, Report};
use crate::failure::{During, Result};
use crate::watchdog::{Schedule, supervise};

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let mut link = Link::establish(arguments)?;
    let mut results = Results::new(arguments, link.queues.device().name());
    match arguments.op {
        Operation::Send => sends(arguments, &mut link, &mut results)?,
        _ if arguments.bidirectional => access_each_other(arguments, &mut link, &mut results)?,
        _ if arguments.is_client() => access_memory(arguments, &mut link, &mut results)?,
        _ => lend_memory(arguments, &mut link, &mut results)?,
    }
    // Over TCP, older stock tools follow this with "done", which no version reads.
    link.barrier()?;
    // The peer disconnects only after the last message has been acknowledged, so the handshake's connection can then go.
    if let Some(manager) = link.manager.take() {
        manager.close().during("disconnecting")?;
    }
    results.finish()
}

/// Both ends of a send test. Each times the traffic for itself.
fn sends(arguments: &Arguments, link: &mut Link, results: &mut Results) -> Result<()> {
    for size in arguments.sizes() {
        let mut measurement = measure(arguments, link, size)?;
        // A stock peer now looks for its peak, which takes quadratic time.
        link.control.next_timeout = Some(arguments.traffic_timeout);
        if arguments.bidirectional && arguments.duration.is_none() {
            // Half of the messages were the peer's, and it reports those.
            measurement.iters /= 2;
            measurement = add_peers(arguments, link, measurement)?;
        }
        results.add(measurement)?;
        if arguments.all {
            link.barrier()?;
        }
    }
    Ok(())
}

/// Both ends of a write or read test in both directions.
fn access_each_other(arguments: &Arguments, link: &mut Link, results: &mut Results) -> Result<()> {
    for size in arguments.sizes() {
        let measurement = measure(arguments, link, size)?;
        link.control.next_timeout = Some(arguments.traffic_timeout);
        if arguments.all {
            link.barrier()?;
        }
        results.add(add_peers(arguments, link, measurement)?)?;
    }
    Ok(())
}

/// The client of a write or read test. It reports only its last size to the server.
fn access_memory(arguments: &Arguments, link: &mut Link, results: &mut Results) -> Result<()> {
    let mut report = Report::default();
    for size in arguments.sizes() {
        let measurement = measure(arguments, link, size)?;
        results.add(measurement)?;
        report = measurement.to_report(arguments.report_gbits);
    }
    link.barrier()?;
    exchange_reports(link, report).map(drop)
}

/// The server of a write or read test. Its device does the work, so it sleeps until the client is done.
fn lend_memory(arguments: &Arguments, link: &mut Link, results: &mut Results) -> Result<()> {
    link.control.next_timeout = Some(arguments.traffic_timeout);
    link.control.receive_key("the end of its traffic (see --traffic-timeout)")?;
    // A client with `-b` takes the same steps, but starts only now. It would report our silence as a success.
    link.queues.admit(false).during("closing the memory")?;
    link.control.send_key(&link.ours[0])?;
    let report = exchange_reports(link, Report::default())?;
    results.add(Measurement::from_report(report).map_err(|cause| link.control.failure(cause))?)
}

/// Tells the peer of our direction, and returns the sum of both.
fn add_peers(arguments: &Arguments, link: &mut Link, ours: Measurement) -> Result<Measurement> {
    let report = exchange_reports(link, ours.to_report(arguments.report_gbits))?;
    let theirs = Measurement::from_report(report).and_then(|theirs| match theirs.size == ours.size {
        true => Ok(theirs),
        false => Err(format!("the peer reports messages of {} bytes, not {}", theirs.size, ours.size)),
    });
    Ok(ours.plus(theirs.map_err(|cause| link.control.failure(format_args!("{cause}; {SAME_OPTIONS}")))?))
}

fn exchange_reports(link: &mut Link, mut report: Report) -> Result<Report> {
    for field in &mut report {
        *field = link.control.exchange(*field, "its report")?;
    }
    Ok(report)
}

/// Runs this end's traffic of one size. If the peer has any too, they start together.
fn measure(arguments: &Arguments, link: &mut Link, size: usize) -> Result<Measurement> {
    let Link { control, queues, layout, ours, theirs, .. } = link;
    let traffic = Traffic::new(arguments, queues, size, *layout, theirs).during("preparing the requests")?;
    if arguments.bidirectional && !arguments.is_client() {
        control.receive_key("its start")?;
        queues.admit(true).during("opening the memory")?;
        control.send_key(&ours[0])?;
    } else if arguments.bidirectional || arguments.op == Operation::Send {
        control.exchange_keys(&ours[0])?;
    }
    let schedule = Schedule { unit: "message", count: traffic.count(), timeout: arguments.timeout };
    let suspects = format!("the peer has stopped, or its options differ: {SAME_OPTIONS}");
    let measurement = supervise(schedule, &suspects, None, async |progress| {
        traffic.run(progress).await.map_err(|error| format!("{error}; {SAME_OPTIONS}"))
    })?;
    queues.pool.trim();
    Ok(measurement)
}
