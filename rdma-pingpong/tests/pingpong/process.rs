//! Starting programs, and judging how they end.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rdma_core_safe::{Context, GidEntry};

/// Long enough for a heavily loaded host. A later `--timeout` overrides it.
const PATIENCE: &str = "--timeout=90";

/// The command for a line of words, whose first is one of our programs or a stock one.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let name = words.next().unwrap();
    let ours = match name {
        "rc-pingpong" => Some(env!("CARGO_BIN_EXE_rc-pingpong")),
        "ud-pingpong" => Some(env!("CARGO_BIN_EXE_ud-pingpong")),
        "cm-pingpong" => Some(env!("CARGO_BIN_EXE_cm-pingpong")),
        "rdma-bandwidth" => Some(env!("CARGO_BIN_EXE_rdma-bandwidth")),
        _ => None,
    };
    let doctor = (name == "rdma-doctor").then_some(env!("CARGO_BIN_EXE_rdma-doctor"));
    let mut command = Command::new(ours.or(doctor).unwrap_or(name));
    command.args(ours.map(|_| PATIENCE)).args(words);
    command.env_remove("RUST_LOG").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A running program, which is killed if it is dropped.
pub struct Process {
    line: String,
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Process {
    pub fn start(line: &str) -> Self {
        let mut child = command(line).spawn().expect(line);
        Self { line: line.into(), stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// Starts a server on a free port, and waits until it listens. With `-R` that is the connection manager's.
    pub fn serve(line: &str) -> (Self, u16) {
        let port = free_port();
        let mut server = Self::start(&format!("{line} -p {port}"));
        let listens = if line.contains(" -R") { is_listening_by_rdma } else { is_listening };
        while !listens(port) {
            assert!(server.child.try_wait().unwrap().is_none(), "{:?}", server.end());
            std::thread::yield_now();
        }
        (server, port)
    }

    /// Reads up to a line that holds `text`, and returns the rest of that line.
    pub fn await_line(&mut self, text: &str) -> String {
        let mut lines = (&mut self.stdout).lines().map(Result::unwrap);
        let rest = lines.find_map(|line| Some(line.split_once(text)?.1.trim().to_owned()));
        rest.unwrap_or_else(|| panic!("no {text:?}: {:?}", self.end()))
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    fn end(&mut self) -> (Option<i32>, String, String) {
        let (mut stdout, mut stderr) = (String::new(), String::new());
        self.stdout.read_to_string(&mut stdout).unwrap();
        self.child.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
        (self.child.wait().unwrap().code(), stdout, stderr)
    }

    /// Returns the standard output that is still unread.
    #[track_caller]
    pub fn succeeds(mut self) -> String {
        let (status, stdout, stderr) = self.end();
        assert_eq!((status, &*stderr), (Some(0), ""), "{}", self.line);
        stdout
    }

    /// As `succeeds`, for perftest, which warns on standard error when it doubts the CPU's clock.
    #[track_caller]
    pub fn succeeds_with_warnings(mut self) -> String {
        let (status, stdout, stderr) = self.end();
        assert_eq!(status, Some(0), "{}: {stdout}{stderr}", self.line);
        stdout
    }

    /// Expects status 1 and a single line that holds all of `parts`.
    #[track_caller]
    pub fn fails(mut self, parts: &[&str]) {
        let (status, _, stderr) = self.end();
        assert_eq!((status, stderr.lines().count()), (Some(1), 1), "{}: {stderr}", self.line);
        assert!(parts.iter().all(|part| stderr.contains(part)), "{}: {stderr} lacks {parts:?}", self.line);
    }

    #[track_caller]
    pub fn refuses(mut self, part: &str) {
        let (status, _, stderr) = self.end();
        assert!(status == Some(2) && stderr.contains(part), "{}: {status:?}, {stderr}", self.line);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// Starts a server and its client.
pub fn pair(server: &str, client: &str) -> (Process, Process) {
    let (server, port) = Process::serve(server);
    (server, Process::start(&format!("{client} -p {port} localhost")))
}

/// A port below the ephemeral range, so that no outgoing connection can take it.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(20_000);
    std::iter::repeat_with(|| NEXT.fetch_add(1, Relaxed)).find(|&port| !is_listening(port)).unwrap()
}

fn is_listening(port: u16) -> bool {
    let table = |name| std::fs::read_to_string(name).unwrap_or_default();
    let tables = table("/proc/net/tcp") + &table("/proc/net/tcp6");
    tables.lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == "0A"
    })
}

fn is_listening_by_rdma(port: u16) -> bool {
    let listeners = command("rdma resource show cm_id state LISTEN").output().unwrap();
    String::from_utf8(listeners.stdout).unwrap().contains(&format!(":{port} "))
}

/// Starts a client of a TCP listener that the test holds.
pub fn client_of_imitation(line: &str) -> (Process, std::net::TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = Process::start(&format!("{line} -p {} 127.0.0.1", listener.local_addr().unwrap().port()));
    (client, listener.accept().unwrap().0)
}

pub fn default_gid() -> GidEntry {
    Context::open().unwrap().default_port().unwrap().gid().unwrap()
}

pub fn default_ip() -> std::net::IpAddr {
    Context::open().unwrap().default_port().unwrap().ip().unwrap()
}

/// Both transports, polling and sleeping.
pub const VARIANTS: [&str; 4] = ["rc-pingpong", "rc-pingpong -e", "ud-pingpong", "ud-pingpong -e"];
