//! One run, from the connected queue pairs to the results. The order of its steps is perftest's.

use std::time::Duration;

use super::arguments::{Arguments, Operation};
use super::results::Results;
use super::set_up::Link;
use super::traffic::{Receiver, Sender};
use super::wire::{Measurement, Report};
use crate::failure::{During, Result};
use crate::watchdog::{Progress, Schedule, supervise};

const ALLOCATING: &str = "allocating buffers";

/// The protocol carries none of these options, so a difference shows only as some later failure.
const SAME_OPTIONS: &str = "give both ends the same --op, --size, --iters and --all";

pub(super) fn run(arguments: &Arguments) -> Result<()> {
    let mut link = Link::establish(arguments)?;
    let mut results = Results::new(arguments, link.queue.pool.domain().context().name());
    match arguments.op {
        Operation::Send => sends(arguments, &mut link, &mut results)?,
        _ if arguments.is_client() => access_memory(arguments, &mut link, &mut results)?,
        _ => lend_memory(arguments, &mut link, &mut results)?,
    }
    // Over TCP, older stock tools follow this with "done", which no version reads.
    link.barrier()?;
    if let Some(manager) = link.manager.take() {
        manager.close().during("disconnecting")?;
    }
    results.finish()
}

/// Both ends of a send test. Each times the traffic for itself.
fn sends(arguments: &Arguments, link: &mut Link, results: &mut Results) -> Result<()> {
    for size in arguments.sizes() {
        let measurement = if arguments.is_client() {
            let sender = Sender::new(&link.queue, arguments.op, size, arguments.iters(), Vec::new());
            let sender = sender.during(ALLOCATING)?;
            link.control.exchange_keys(&link.ours)?;
            measure(arguments, size, async |progress| sender.run(progress).await)?
        } else {
            let receiver =
                Receiver::new(&link.queue, size, arguments.iters(), &link.theirs).during(ALLOCATING)?;
            link.control.exchange_keys(&link.ours)?;
            measure(arguments, size, async |progress| receiver.run(progress).await)?
        };
        results.add(measurement)?;
        link.queue.pool.trim();
        if arguments.all {
            link.barrier()?;
        }
    }
    Ok(())
}

/// The client of a write or read test. It reports only its last size to the server.
fn access_memory(arguments: &Arguments, link: &mut Link, results: &mut Results) -> Result<()> {
    let mut report = Report::default();
    for size in arguments.sizes() {
        let memory = link.theirs.memory(size.max(link.layout.page as usize));
        let targets = memory
            .and_then(|memory| link.layout.offsets(size).map(|offset| memory.slice(offset..)).collect());
        let targets = targets.map_err(|error| link.control.failure(error))?;
        let sender =
            Sender::new(&link.queue, arguments.op, size, arguments.iters(), targets).during(ALLOCATING)?;
        let measurement = measure(arguments, size, async |progress| sender.run(progress).await)?;
        results.add(measurement)?;
        report = measurement.to_report();
        link.queue.pool.trim();
    }
    link.barrier()?;
    exchange_reports(link, report).map(drop)
}

/// The server of a write or read test. Its device does the work, so it sleeps until the client is done.
fn lend_memory(arguments: &Arguments, link: &mut Link, results: &mut Results) -> Result<()> {
    link.control.receive_key("the end of its traffic (see --traffic-timeout)", arguments.traffic_timeout)?;
    link.control.send_key(&link.ours)?;
    let report = exchange_reports(link, Report::default())?;
    results.add(Measurement::from_report(report).map_err(|cause| link.control.failure(cause))?)
}

fn exchange_reports(link: &mut Link, mut report: Report) -> Result<Report> {
    for field in &mut report {
        *field = link.control.exchange(*field, "its report")?;
    }
    Ok(report)
}

fn measure(
    arguments: &Arguments,
    size: usize,
    traffic: impl AsyncFnOnce(&Progress) -> rdma_core_safe::Result<Duration>,
) -> Result<Measurement> {
    let schedule = Schedule { unit: "message", count: arguments.iters(), timeout: arguments.timeout };
    let suspects = format!("the peer has stopped, or its options differ: {SAME_OPTIONS}");
    let elapsed = supervise(schedule, &suspects, None, async |progress| {
        traffic(progress).await.map_err(|error| format!("{error}; {SAME_OPTIONS}"))
    })?;
    Ok(Measurement { size: size as u64, iters: schedule.count.into(), seconds: elapsed.as_secs_f64() })
}
