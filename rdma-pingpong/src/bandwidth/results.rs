//! The results, as a table or as JSON.

use serde_json::{Value, json};

use super::arguments::Arguments;
use super::wire::Measurement;
use crate::failure::{Result, say};

pub(super) struct Results {
    /// With `--json`, the fields that describe the run.
    object: Option<Value>,
    in_gigabits: bool,
    measurements: Vec<Measurement>,
}

impl Results {
    pub(super) fn new(arguments: &Arguments, device: &str) -> Self {
        let object = json!({
            "op": arguments.op.name(),
            "role": if arguments.is_client() { "client" } else { "server" },
            "device": device,
            "rdma_cm": arguments.rdma_cm,
            "queue_pairs": arguments.queue_pairs,
            "bidirectional": arguments.bidirectional,
        });
        Self {
            object: arguments.json.then_some(object),
            in_gigabits: arguments.report_gbits,
            measurements: Vec::new(),
        }
    }

    /// A row of the table appears at once, since a run of all sizes can be long.
    pub(super) fn add(&mut self, measurement: Measurement) -> Result<()> {
        self.measurements.push(measurement);
        if self.object.is_some() {
            return Ok(());
        }
        if self.measurements.len() == 1 {
            let unit = if self.in_gigabits { "Gbit/sec" } else { "MiB/sec" };
            say(format_args!("     bytes      iters    seconds {unit:>12}     Mbit/sec  messages/sec"))?;
        }
        let Measurement { size, iters, seconds } = measurement;
        let bandwidth = measurement.bandwidth(self.in_gigabits);
        let messages = measurement.messages_per_second();
        let megabits = megabits_per_second(measurement);
        say(format_args!(
            "{size:10} {iters:10} {seconds:10.4} {bandwidth:12.2} {megabits:12.2} {messages:13.1}"
        ))
    }

    /// JSON appears only once the whole run has succeeded.
    pub(super) fn finish(self) -> Result<()> {
        let Some(mut object) = self.object else { return Ok(()) };
        let row = |measurement: Measurement| {
            json!({
                "size": measurement.size,
                "iters": measurement.iters,
                "bytes": measurement.size * measurement.iters,
                "seconds": measurement.seconds,
                "mib_per_sec": measurement.mebibytes_per_second(),
                "mbit_per_sec": megabits_per_second(measurement),
                "messages_per_sec": measurement.messages_per_second(),
            })
        };
        object["results"] = self.measurements.into_iter().map(row).collect();
        say(object)
    }
}

fn megabits_per_second(measurement: Measurement) -> f64 {
    measurement.bytes_per_second() * 8e-6
}
