//! `--self-test`: runs every check on every active port, and reports.

mod isolation;
mod provider;
mod text;

use std::process::Command;
use std::time::Duration;

use rdma_core_safe::{Context, device_names, diagnose};
use serde_json::{Value, json};

use super::checks::{self, Target};
use super::ports;
use crate::failure::{During, Failure, Result, say};
use isolation::Outcome;

pub(super) fn run(as_json: bool, timeout: Duration) -> Result<()> {
    let mut suite = Suite { prints_text: !as_json, timeout, ports: Vec::new(), errors: Vec::new() };
    match device_names() {
        Ok(names) => names.iter().try_for_each(|name| suite.device(name))?,
        Err(error) => suite.errors.push(error.to_string()),
    }
    let report = suite.into_report();
    if as_json { say(&report) } else { text::summary(&report) }?;
    report["problem"].as_str().map_or(Ok(()), |problem| Err(Failure::new("self-test", problem)))
}

/// Runs one check in a child process.
pub(super) fn isolate(check: &str, context: &Context, port: u8, timeout: Duration) -> Outcome {
    let mut child = Command::new("/proc/self/exe");
    child.args(["--run-check", check, context.name(), &port.to_string()]);
    isolation::run(child, timeout)
}

/// The part of a child process: runs the check that `words` name, and prints its outcome.
pub(super) fn run_one(words: &[String]) -> Result<()> {
    let [name, device, port] = words else { unreachable!("the option takes three values") };
    let check = checks::ALL.iter().find(|check| check.name == name);
    let check = check.ok_or_else(|| Failure::new(name, "there is no such check; --self-test lists them"))?;
    let target = Target { device: device.clone(), port: port.parse().during("reading the port's number")? };
    say(Outcome::from((check.run)(&target)).to_json())
}

struct Suite {
    /// Text appears as each check ends, since failing ones can be slow.
    prints_text: bool,
    timeout: Duration,
    ports: Vec<Value>,
    /// Why devices or ports could not even be examined.
    errors: Vec<String>,
}

impl Suite {
    fn device(&mut self, name: &str) -> Result<()> {
        let opened = Context::open_named(name).inspect_err(|error| self.errors.push(error.to_string()));
        let Ok(context) = opened else { return Ok(()) };
        for number in 1..=context.attributes().ports {
            match context.port(number) {
                Ok(port) => self.port(&context, number, ports::can_send(&port))?,
                Err(error) => self.errors.push(error.to_string()),
            }
        }
        Ok(())
    }

    fn port(&mut self, context: &Context, number: u8, active: bool) -> Result<()> {
        let mut port = json!({
            "device": context.name(),
            "port": number,
            "provider": provider::name(context),
            "firmware": context.attributes().firmware,
            "active": active,
        });
        if self.prints_text {
            text::port(&port)?;
        }
        let mut results = Vec::new();
        for check in checks::ALL.iter().filter(|_| active) {
            let Outcome { result, detail } = isolate(check.name, context, number, self.timeout);
            let result = json!({"name": check.name, "result": result.name(), "detail": detail});
            if self.prints_text {
                text::check(&result)?;
            }
            results.push(result);
        }
        port["checks"] = results.into();
        self.ports.push(port);
        Ok(())
    }

    fn into_report(self) -> Value {
        let checks = || self.ports.iter().flat_map(|port| port["checks"].as_array()).flatten();
        let [pass, fail, unsupported] = ["pass", "fail", "unsupported"]
            .map(|result| checks().filter(|check| check["result"] == result).count());
        let problem = if fail != 0 {
            Some(format!("{fail} of {} checks failed; the report gives the cause of each", checks().count()))
        } else if pass == 0 && unsupported != 0 {
            Some("no port supports any check; this library needs an InfiniBand, RoCE or iWARP device".into())
        } else if pass == 0 {
            let cause = diagnose().map(|problem| format!("{problem}; {}", problem.remedy()));
            let cause = cause.or_else(|| self.errors.first().cloned());
            let cause = cause.as_deref().unwrap_or("none is active; run rdma-doctor without --self-test");
            Some(format!("no port could be tried: {cause}"))
        } else {
            // Errors alone are no failure, because a container also lists devices that it was not given.
            None
        };
        json!({
            "passed": problem.is_none(),
            "problem": problem,
            "counts": {"pass": pass, "fail": fail, "unsupported": unsupported},
            "errors": self.errors,
            "ports": self.ports,
        })
    }
}
