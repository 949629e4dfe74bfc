//! Runs a check in a process of its own.
//!
//! An untried provider may crash, or block where no timer of ours can interrupt it. Only a process
//! can be ended whatever it is doing, and that also gives back all the memory that it locked.

use std::io::{self, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rdma_core_safe::{Error, ErrorKind};
use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Pass,
    Fail,
    Unsupported,
}

impl Verdict {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Fail => "fail",
            Self::Unsupported => "unsupported",
        }
    }
}

#[derive(Debug)]
pub(in crate::doctor) struct Outcome {
    pub(super) result: Verdict,
    /// The reason, for any result but a pass.
    pub(in crate::doctor) detail: Option<String>,
}

impl From<Result<(), Error>> for Outcome {
    fn from(result: Result<(), Error>) -> Self {
        let Err(error) = result else { return Self { result: Verdict::Pass, detail: None } };
        let result =
            if error.kind() == ErrorKind::Unsupported { Verdict::Unsupported } else { Verdict::Fail };
        Self { result, detail: Some(error.to_string()) }
    }
}

impl Outcome {
    fn failure(detail: String) -> Self {
        Self { result: Verdict::Fail, detail: Some(detail) }
    }

    /// The line that a child prints.
    pub(super) fn to_json(&self) -> Value {
        json!([self.result.name(), self.detail])
    }

    fn from_json(line: &str) -> Option<Self> {
        let (name, detail): (String, _) = serde_json::from_str(line).ok()?;
        let verdicts = [Verdict::Pass, Verdict::Fail, Verdict::Unsupported];
        Some(Self { result: verdicts.into_iter().find(|verdict| verdict.name() == name)?, detail })
    }
}

/// Runs a command that prints an outcome. Whatever else becomes of it is a failure.
pub(super) fn run(command: Command, timeout: Duration) -> Outcome {
    match output_within(command, timeout) {
        Ok(Some((status, output))) => {
            // Some providers write messages of their own to standard output.
            let printed = String::from_utf8_lossy(&output).lines().rev().find_map(Outcome::from_json);
            printed.filter(|_| status.success()).unwrap_or_else(|| {
                Outcome::failure(format!(
                    "the check's process crashed ({status}); see standard error and dmesg"
                ))
            })
        }
        Ok(None) => Outcome::failure(format!(
            "timed out after {timeout:?}; a packet or completion may be lost, so see dmesg, or raise --timeout"
        )),
        Err(error) => Outcome::failure(format!(
            "cannot run the check's process: {error}; see the limits on processes and open files in `ulimit -a`"
        )),
    }
}

/// Returns `None` if the time ran out.
fn output_within(mut command: Command, timeout: Duration) -> io::Result<Option<(ExitStatus, Vec<u8>)>> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let output = read_within(&mut child, timeout);
    if let Ok(Some(output)) = output {
        // The pipe closes only as the process exits.
        return Ok(Some((child.wait()?, output)));
    }
    // A process that is stuck in a driver may never exit, so this does not wait for it.
    child.kill()?;
    output.map(|_| None)
}

fn read_within(child: &mut Child, timeout: Duration) -> io::Result<Option<Vec<u8>>> {
    let mut pipe = child.stdout.take().expect("the output is piped");
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let mut output = Vec::new();
        // A failure to send is ignored, since nobody listens once the time is up.
        let _ = sender.send(pipe.read_to_end(&mut output).map(|_| output));
    })?;
    receiver.recv_timeout(timeout).ok().transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str, timeout: Duration) -> (Verdict, String) {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        let outcome = run(command, timeout);
        (outcome.result, outcome.detail.unwrap_or_default())
    }

    const PATIENCE: Duration = Duration::from_secs(60);

    #[test]
    fn only_the_unsupported_kind_is_no_failure() {
        for (kind, verdict) in
            [(ErrorKind::Unsupported, Verdict::Unsupported), (ErrorKind::Other, Verdict::Fail)]
        {
            let line = Outcome::from(Err(Error::new(kind, "the reason"))).to_json();
            assert_eq!(
                shell(&format!("echo noise; echo '{line}'"), PATIENCE),
                (verdict, "the reason".into())
            );
        }
    }

    #[test]
    fn a_process_that_hangs_is_a_failure() {
        let (verdict, detail) = shell("exec sleep 1000", Duration::from_millis(50));
        assert!(verdict == Verdict::Fail && detail.contains("timed out after 50ms"), "{detail}");
    }

    #[test]
    fn a_process_that_crashes_is_a_failure_even_after_its_check_passed() {
        let (verdict, detail) =
            shell(&format!("echo '{}'; kill -KILL $$", Outcome::from(Ok(())).to_json()), PATIENCE);
        assert!(verdict == Verdict::Fail && detail.contains("SIGKILL"), "{detail}");
    }
}
