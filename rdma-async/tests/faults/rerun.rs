//! Running a test again in a process of its own.

use std::{env, thread};

use crate::support::{Program, alone};

/// Whether this is the second process. If not, it runs the calling test behind the command `prefix`, and
/// then the shell command `tidy`.
pub fn is_behind(prefix: &[&str], tidy: &str) -> bool {
    if env::var_os("RDMA_TEST_RERUN").is_some() {
        return true;
    }
    let (_alone, program, thread) = (alone(), env::current_exe().unwrap(), thread::current());
    let test = ["env", "RDMA_TEST_RERUN=1", program.to_str().unwrap(), "--exact", thread.name().unwrap()];
    let script = format!("\"$@\"; status=$?; {tidy}\nexit $status");
    let output = Program::start(&[&["sh", "-c", &script, "sh"], prefix, &test].concat()).succeeds();
    assert!(output.contains("1 passed"), "{output}");
    false
}
