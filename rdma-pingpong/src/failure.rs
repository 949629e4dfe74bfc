//! How a run ends when it fails: one line with the stage and the cause.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::process::ExitCode;

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug)]
pub(crate) struct Failure(String);

impl Failure {
    pub(crate) fn new(stage: impl Display, cause: impl Display) -> Self {
        Self(format!("{stage}: {cause}"))
    }

    pub(crate) fn advising(self, advice: &str) -> Self {
        Self(format!("{}; {advice}", self.0))
    }

    /// Writes the line to standard error.
    pub(crate) fn print(&self, program: &str) {
        let line = format!("{program}: {self}\n");
        // There is nowhere left to report a failure of this.
        let _ = io::stderr().write_all(line.as_bytes());
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| if c.is_control() { c.escape_default().fmt(f) } else { c.fmt(f) })
    }
}

/// Names the stage that an error belongs to.
pub(crate) trait During<T> {
    fn during(self, stage: impl Display) -> Result<T>;
}

impl<T, E: Display> During<T> for Result<T, E> {
    fn during(self, stage: impl Display) -> Result<T> {
        self.map_err(|cause| Failure::new(stage, cause))
    }
}

/// Writes a line to standard output. Unlike `println!`, it does not panic on a closed pipe.
pub(crate) fn say(line: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{line}").during("output")
}

pub(crate) fn exit_status(program: &str, outcome: Result<()>) -> ExitCode {
    outcome.inspect_err(|failure| failure.print(program)).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
