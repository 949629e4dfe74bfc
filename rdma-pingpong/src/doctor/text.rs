//! The findings, for people.

use indicatif::HumanBytes;
use serde_json::Value;

use crate::failure::{Result, say};

pub(super) fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub(super) fn each(list: &Value, print: fn(&Value) -> Result<()>) -> Result<()> {
    list.as_array().into_iter().flatten().try_for_each(print)
}

pub(super) fn print(findings: &Value) -> Result<()> {
    each(&findings["devices"], device)?;
    match findings["locked_memory_limit"].as_u64().map(HumanBytes) {
        Some(limit) => {
            say(format_args!("locked memory: {limit}; raise it with `ulimit -l` or LimitMEMLOCK="))?
        }
        None => say("locked memory: unlimited")?,
    }
    let problem = &findings["problem"];
    problem["cause"]
        .as_str()
        .map_or_else(|| say("RDMA works"), |cause| say(format_args!("problem: {cause}")))?;
    problem["remedy"].as_str().map_or(Ok(()), |remedy| say(format_args!("remedy: {remedy}")))
}

fn device(device: &Value) -> Result<()> {
    let [name, guid, firmware] = ["name", "guid", "firmware"].map(|key| plain(&device[key]));
    if let Some(error) = device["error"].as_str() {
        return say(format_args!("{name}: {error}"));
    }
    let atomics = if device["atomics"] == true { "with" } else { "without" };
    let iwarp = if device["iwarp"] == true { ", iWARP" } else { "" };
    say(format_args!("{name}: GUID {guid}, firmware {firmware}, {atomics} atomics{iwarp}\n  limits"))?;
    for (limit, value) in device["limits"].as_object().into_iter().flatten() {
        say(format_args!("    {:24}{value}", limit.replace('_', " ")))?;
    }
    each(&device["ports"], port)
}

fn port(port: &Value) -> Result<()> {
    let [number, state, layer, mtu, lid] =
        ["number", "state", "link_layer", "mtu", "lid"].map(|key| plain(&port[key]));
    if let Some(error) = port["error"].as_str() {
        return say(format_args!("  port {number}: {error}"));
    }
    say(format_args!("  port {number}: {state}, {layer}, MTU {mtu}, LID {lid}"))?;
    each(&port["gids"], |entry| {
        let [index, gid, kind] = ["index", "gid", "kind"].map(|key| plain(&entry[key]));
        let mark = if entry["default"] == true { " (default)" } else { "" };
        say(format_args!("    GID {index}: {gid}, {kind}{mark}"))
    })?;
    match (&port["self_test"], port["self_test"]["error"].as_str()) {
        (Value::Null, _) => Ok(()),
        (_, Some(error)) => say(format_args!("    failed {error}")),
        (_, None) => say("    self-test passed: SEND, WRITE and READ"),
    }
}
