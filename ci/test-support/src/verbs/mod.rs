//! For tests of `rdma-core-safe`: an open device, connected queue pairs and patient waiting.

pub mod cm;

use std::fmt::Debug;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rdma_core_safe::state::Any;
use rdma_core_safe::transport::{Connected, Rc, Transport, Ud};
use rdma_core_safe::*;

pub use crate::stub;

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
pub const KEY: QueueKey = QueueKey(0x1234);

/// A context of its own, so that tests can stub it and read its events in parallel.
pub struct Rig {
    pub context: Context,
    pub port: Port,
    pub domain: ProtectionDomain,
    pub pool: BufferPool,
    /// What keeps its queue pairs connected, on a device that needs the connection manager.
    ids: Mutex<Vec<rdma_core_safe::cm::Id>>,
}

/// A queue pair with a completion queue of its own.
pub type End<T = Rc> = QueuePair<T, Any>;

impl Rig {
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        Self::on(Context::open().unwrap())
    }

    pub fn on(context: Context) -> Self {
        let domain = ProtectionDomain::new(&context).unwrap();
        Self {
            port: context.default_port().unwrap(),
            pool: BufferPool::new(&domain),
            domain,
            context,
            ids: Mutex::default(),
        }
    }

    pub fn queue(&self) -> CompletionQueue {
        CompletionQueue::new(&self.context).unwrap()
    }

    pub fn builder<T: Transport>(&self) -> QueuePairBuilder<T> {
        QueuePair::builder(&self.domain, &self.queue())
    }

    pub fn shared(&self, depth: usize) -> SharedReceiveQueue<Rc> {
        SharedReceiveQueue::new(&self.domain, &self.queue(), depth, 1).unwrap()
    }

    pub fn pair(&self) -> (End, End) {
        self.pair_with(|builder| builder)
    }

    pub fn pair_with<T: Connected>(
        &self,
        adjust: impl Fn(QueuePairBuilder<T>) -> QueuePairBuilder<T>,
    ) -> (End<T>, End<T>) {
        let (a, b) = (end(adjust(self.builder())), end(adjust(self.builder())));
        self.connect(&a, &b);
        (a, b)
    }

    /// Takes both from any state to RTR, with all rights.
    pub fn introduce<T: Connected>(&self, a: &End<T>, b: &End<T>) {
        for end in [a, b] {
            end.modify(Transition::to_reset()).unwrap();
            end.modify(Transition::reset_to_init(&self.port, Access::REMOTE)).unwrap();
        }
        for (end, peer) in [(a, b), (b, a)] {
            end.modify(Transition::init_to_rtr(&peer.endpoint().unwrap())).unwrap();
        }
    }

    pub fn connect<T: Connected>(&self, a: &End<T>, b: &End<T>) {
        let reliable = |end| <dyn std::any::Any>::downcast_ref::<End>(end);
        if self.context.quirks().needs_connection_manager()
            && let (Some(a), Some(b)) = (reliable(a), reliable(b))
        {
            return self.ids.lock().unwrap().extend(cm::join(self.port.ip().unwrap(), a, b));
        }
        self.introduce(a, b);
        for end in [a, b] {
            end.modify(Transition::rtr_to_rts()).unwrap();
        }
    }

    pub fn datagram(&self, builder: QueuePairBuilder<Ud>, key: QueueKey) -> End<Ud> {
        let end = end(builder);
        end.modify(Transition::reset_to_init(&self.port, key)).unwrap();
        end.modify(Transition::init_to_rtr_unconnected()).unwrap();
        end.modify(Transition::rtr_to_rts()).unwrap();
        end
    }

    pub fn destination(&self, endpoint: &Endpoint) -> Destination {
        Destination::new(&self.domain, &self.port, endpoint).unwrap()
    }

    pub fn bytes(&self, bytes: &[u8]) -> Buffer {
        self.pool.copy_from(bytes).unwrap()
    }

    pub fn zeros(&self, len: usize) -> Buffer {
        self.pool.zeroed(len).unwrap()
    }

    pub fn expose(&self, len: usize, access: Access) -> Exposed {
        Exposed::new(&self.domain, self.zeros(len), access).unwrap()
    }

    /// The bytes of the pool's buffers that are not back in it. Sizes must be powers of two.
    pub fn lent(&self) -> usize {
        self.pool.registered_bytes() - self.pool.idle_bytes()
    }

    /// Waits for this device event, passing over others.
    #[track_caller]
    pub fn event(&self, kind: DeviceEventKind) -> EventSubject {
        loop {
            let event = self.context.wait_event(Some(PATIENCE)).unwrap().expect("no event came");
            if event.kind == kind {
                return event.subject;
            }
        }
    }
}

pub fn end<T: Transport>(builder: QueuePairBuilder<T>) -> End<T> {
    builder.build().unwrap().erase()
}

/// Waits for exactly `count` completions.
#[track_caller]
pub fn take(queue: &CompletionQueue, count: usize) -> Vec<Completion> {
    let mut done = Vec::new();
    while done.len() < count {
        assert_ne!(queue.wait(&mut done, Some(PATIENCE)).unwrap(), 0, "only {} of {count} came", done.len());
    }
    assert_eq!(done.len(), count, "{done:?}");
    done
}

/// What has completed by now.
pub fn ready(queue: &CompletionQueue) -> Vec<Completion> {
    let mut done = Vec::new();
    while queue.poll(&mut done).unwrap() != 0 {}
    done
}

/// Posts a request, and waits for it alone.
#[track_caller]
pub fn run<T: Transport>(end: &End<T>, request: Request<'_, T>) -> Completion {
    end.post_send(request, 0).unwrap();
    take(end.send_completions(), 1).remove(0)
}

#[track_caller]
pub fn succeed<T: Transport>(end: &End<T>, request: Request<'_, T>) -> Option<Buffer> {
    let completion = run(end, request);
    completion.result().unwrap();
    completion.into_buffer()
}

#[track_caller]
pub fn received<T: Transport>(end: &End<T>) -> Completion {
    let completion = take(end.receive_completions(), 1).remove(0);
    completion.result().unwrap();
    completion
}

pub fn payload(completion: Completion) -> Vec<u8> {
    completion.into_buffer().unwrap().segments().flat_map(|segment| segment.to_vec()).collect()
}

pub fn outcomes(done: &[Completion]) -> Vec<(u64, Status)> {
    done.iter().map(|completion| (completion.tag(), completion.status())).collect()
}

pub fn contents(exposed: &Exposed) -> Vec<u8> {
    let mut bytes = vec![0; exposed.remote().len() as usize];
    exposed.read_at(&mut bytes, 0).unwrap();
    bytes
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251 + 1) as u8).collect()
}

/// Waits for something that raises no event.
#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Checks that a call failed with this kind, and with these words in its message.
#[track_caller]
pub fn fails<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) {
    let error = result.map_err(Into::into).unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}, not {kind:?}: {words}");
}

/// Runs a shell command, and returns its output.
#[track_caller]
pub fn shell(command: &str) -> String {
    let output = Command::new("sh").args(["-c", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs `cases` times `RDMA_TEST_SCALE` cases, with seeds that count up from `RDMA_TEST_SEED`.
pub fn seeded(cases: u64, mut case: impl FnMut(&mut fastrand::Rng)) {
    struct Report(u64);
    impl Drop for Report {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("RDMA_TEST_SEED={} starts with the case that failed", self.0);
            }
        }
    }
    let setting = |name| std::env::var(name).map_or(1, |text| text.parse::<u64>().expect(name));
    let first = setting("RDMA_TEST_SEED");
    for index in 0..cases * setting("RDMA_TEST_SCALE") {
        let seed = Report(first.wrapping_add(index));
        case(&mut fastrand::Rng::with_seed(seed.0));
    }
}

/// Whether this is the second run of the current test. If not, runs it again behind the shell words
/// that `prefix` makes, and checks that it passes.
pub fn rerun_behind(prefix: impl FnOnce() -> String) -> bool {
    if std::env::var_os("RDMA_TEST_RERUN").is_some() {
        return true;
    }
    let (program, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    let (program, test) = (program.display(), thread.name().unwrap());
    let output = shell(&format!("{} env RDMA_TEST_RERUN=1 '{program}' --exact {test} --nocapture", prefix()));
    assert!(output.contains(" 1 passed"), "{output}");
    false
}
