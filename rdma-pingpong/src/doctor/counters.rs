//! `--counters`: the counters of every port.

use rdma_core_safe::{Context, device_names};
use serde_json::{Value, json};

use super::text::{each, plain};
use crate::failure::{Failure, Result, say};

pub(super) fn run(as_json: bool) -> Result<()> {
    let mut ports = Vec::new();
    let mut errors = Vec::new();
    let mut note = |error: rdma_core_safe::Error| errors.push(error.to_string());
    let names = device_names().map_err(&mut note).unwrap_or_default();
    for name in &names {
        let Ok(context) = Context::open_named(name).map_err(&mut note) else { continue };
        for number in 1..=context.attributes().ports {
            ports.extend(read(&context, number).map_err(&mut note));
        }
    }
    if ports.is_empty() && errors.is_empty() {
        // Trying to open a device gives the reason why there is none.
        errors.extend(Context::open().err().map(|error| error.to_string()));
    }
    let report = json!({"ports": ports, "errors": errors});
    if as_json { say(&report) } else { each(&report["ports"], print) }?;
    if errors.is_empty() { Ok(()) } else { Err(Failure::new("counters", errors.join("; "))) }
}

fn read(context: &Context, number: u8) -> rdma_core_safe::Result<Value> {
    let counters = context.port(number)?.counters()?;
    Ok(
        json!({"device": context.name(), "port": number, "standard": counters.standard, "hardware": counters.hardware}),
    )
}

fn print(port: &Value) -> Result<()> {
    say(format_args!("{} port {}", plain(&port["device"]), port["port"]))?;
    for group in ["standard", "hardware"] {
        let counters = port[group].as_object().filter(|counters| !counters.is_empty());
        say(format_args!("  {group}{}", if counters.is_none() { ": none" } else { "" }))?;
        for (name, value) in counters.into_iter().flatten() {
            say(format_args!("    {name:35} {value}"))?;
        }
    }
    Ok(())
}
