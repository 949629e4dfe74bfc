//! Other programs, and what this process holds of the system.

use std::io::{self, BufRead, PipeReader, PipeWriter, Read};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, fs};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

/// Keeps out the other tests that call this.
pub fn alone() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether the current test has this process to itself. If not, runs it in one, and checks that it passes.
pub fn is_own_process() -> bool {
    if env::var_os("RDMA_TEST_RERUN").is_some() {
        return true;
    }
    let (program, thread) = (env::current_exe().unwrap(), std::thread::current());
    let words = ["env", "RDMA_TEST_RERUN=1", program.to_str().unwrap(), "--exact", thread.name().unwrap()];
    assert!(Program::start(&words).succeeds().contains(" 1 passed"));
    false
}

/// Runs a shell command that must succeed, and returns its output.
#[track_caller]
pub fn shell(command: &str) -> String {
    Program::start(&["sh", "-c", command]).succeeds()
}

/// A child process, which is killed when this is dropped.
pub struct Program {
    child: Child,
    output: PipeReader,
    name: String,
}

impl Program {
    pub fn start(words: &[&str]) -> Self {
        Self::start_on(words, io::pipe().unwrap())
    }

    /// Starts a C program that prints a line with `text`, and then stops at the second line after that one,
    /// until [`succeeds`](Self::succeeds) lets it go on.
    pub fn held_after(command: &str, text: &str) -> Self {
        // Such a pipe holds one write.
        let (output, writer) = nix::unistd::pipe2(OFlag::O_DIRECT | OFlag::O_CLOEXEC).unwrap();
        fcntl(&writer, FcntlArg::F_SETPIPE_SZ(1)).unwrap();
        let words = Vec::from_iter(["stdbuf", "-oL"].into_iter().chain(command.split(' ')));
        let mut program = Self::start_on(&words, (output.into(), writer.into()));
        let mut lines = io::BufReader::new(&mut program.output).lines();
        assert!(super::bounded(|| lines.any(|line| line.unwrap().contains(text))), "{command} ended early");
        program
    }

    fn start_on(words: &[&str], (output, writer): (PipeReader, PipeWriter)) -> Self {
        let child = Command::new(words[0])
            .args(&words[1..])
            .env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin")
            .stdin(Stdio::null())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn();
        let name = words.join(" ");
        Self { child: child.unwrap_or_else(|error| panic!("cannot run {name}: {error}")), output, name }
    }

    /// Waits until it has a connection-manager id that listens.
    pub async fn listening(self) -> Self {
        let command = format!("rdma resource show cm_id state LISTEN pid {}", self.child.id());
        super::until(|| shell(&command).contains("LISTEN")).await;
        self
    }

    /// Starts a command whose words are separated by spaces.
    pub fn line(command: &str) -> Self {
        Self::start(&Vec::from_iter(command.split(' ')))
    }

    /// As [`succeeds`](Self::succeeds), without blocking.
    pub async fn finishes(self) -> String {
        self.finishes_within(super::PATIENCE).await
    }

    pub async fn finishes_within(mut self, limit: std::time::Duration) -> String {
        super::until_within(limit, || self.child.try_wait().unwrap().is_some()).await;
        self.succeeds()
    }

    /// Blocks until it has exited with success, and returns both its outputs.
    #[track_caller]
    pub fn succeeds(mut self) -> String {
        let mut output = String::new();
        let status =
            super::bounded(|| self.output.read_to_string(&mut output).and_then(|_| self.child.wait()))
                .unwrap();
        assert!(status.success(), "{} ended with {status}: {output}", self.name);
        output
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// What this process holds, to compare before and after. No other test may run meanwhile.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    /// Domains, completion queues, queue pairs, regions, shared receive queues and ids, of all processes.
    pub objects: [usize; 6],
    pub descriptors: usize,
    pub locked_kib: usize,
}

impl Usage {
    pub fn now() -> Self {
        // The reactor's descriptors are opened once, and stay.
        async_io::block_on(async_io::Timer::after(std::time::Duration::from_millis(1)));
        let listing = shell("for kind in pd cq qp mr srq cm_id; do rdma resource show $kind; echo ==; done");
        let mut counts = listing.split("==").map(|objects| objects.trim().lines().count());
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let pinned = status.split_whitespace().skip_while(|&word| word != "VmPin:").nth(1);
        Self {
            objects: [(); 6].map(|()| counts.next().unwrap()),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            locked_kib: pinned.unwrap().parse().unwrap(),
        }
    }

    /// Fails unless usage returns to this. The reactor's thread may be the last to let go of something.
    pub async fn is_restored(&self) {
        super::timeout(super::PATIENCE / 2, super::until(|| Self::now() == *self)).await;
        assert_eq!(Self::now(), *self);
    }
}
