//! The self-test's report, for people.

use serde_json::Value;

use crate::doctor::text::{each, plain};
use crate::failure::{Result, say};

pub(super) fn port(port: &Value) -> Result<()> {
    let [device, number, firmware] = ["device", "port", "firmware"].map(|key| plain(&port[key]));
    let provider = port["provider"].as_str().unwrap_or("unknown");
    let note = if port["active"] == true { "" } else { "; not active or without a GID, so not tried" };
    say(format_args!("{device} port {number}: provider {provider}, firmware {firmware}{note}"))
}

pub(super) fn check(check: &Value) -> Result<()> {
    let [result, name] = ["result", "name"].map(|key| plain(&check[key]));
    let detail = check["detail"].as_str().map(|detail| format!(": {detail}")).unwrap_or_default();
    say(format_args!("  {result:13}{name}{detail}"))
}

pub(super) fn summary(report: &Value) -> Result<()> {
    each(&report["errors"], |error| say(format_args!("not tried: {}", plain(error))))?;
    let [pass, fail, unsupported] = ["pass", "fail", "unsupported"].map(|key| &report["counts"][key]);
    say(format_args!("{pass} passed, {fail} failed, {unsupported} unsupported"))
}
