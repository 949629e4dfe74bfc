//! One engine against a peer that sends whatever it likes. The frames are mostly well formed, so that they get deep.

use std::rc::Rc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rdma_core_safe::{Access, Error, ErrorKind, RemoteKey, RemoteRegion};

use crate::engine::{Engine, Job, Opening, Outlook, Settings, Shortage};
use crate::host::{Fake, FakeHost, Request, Source};
use crate::protocol::{Frame, Grant, Hello, LONGEST_FIXED, Refusal};

const LONGEST: usize = 300;
const SHORT: Error = Error::from_static(ErrorKind::OutOfResources, "memory is short");

/// A length or a count: as a rule one of a few, so that they often fit each other.
fn number(rng: &mut Rng) -> u32 {
    *rng.choice(&[0, 0, 1, 1, 1, 2, 50, 50, 50, 100, 100, 300, u32::MAX]).unwrap()
}

fn frame(rng: &mut Rng) -> Vec<u8> {
    let [a, b] = [number(rng), number(rng)];
    let (request, lease, access) = (rng.u16(..3), rng.u32(..2), Access::REMOTE_READ);
    let region = RemoteRegion::new(0, a.into(), RemoteKey(0)).unwrap();
    let frames = [
        Frame::Message,
        Frame::Large(region),
        Frame::Credits,
        Frame::Fetched(b % 2),
        Frame::Ping,
        Frame::Pong,
        Frame::Lend { request, grant: Grant { lease, access, term_millis: b.into(), region } },
        Frame::Request { request, access, align_log2: b as u8, len: a.into() },
        Frame::Renew { request, lease },
        Frame::Renewed { request },
        Frame::Refuse { request, reason: Refusal::Expired },
        Frame::Release { lease, handed_back: rng.bool() },
        Frame::Revoked { lease },
        Frame::Start(a),
        Frame::Part,
        Frame::Piece(region),
        Frame::Abort,
        Frame::Bytes,
        Frame::Progress { consumed: a, read: b },
        Frame::Immediate(a),
        Frame::Notice(a),
        if rng.bool() { Frame::Finish } else { Frame::Close },
    ];
    let (frame, mut bytes) = (*rng.choice(&frames).unwrap(), vec![0; LONGEST_FIXED]);
    let len = frame.encode([(); 3].map(|()| u16::from(rng.u8(..12) == 0)), &mut bytes);
    bytes.resize(
        len + if matches!(frame, Frame::Message | Frame::Part | Frame::Bytes) {
            a.min(64) as usize
        } else {
            0
        },
        0,
    );
    if rng.u8(..50) == 0 {
        let place = rng.usize(..bytes.len());
        bytes[place] = rng.u8(..);
    }
    bytes
}

/// Returns how many frames the engine took before it ended the connection.
///
/// A run is replayed from the start without the frame that ended it, a few times over, and so gets much further
/// than chance would take it.
pub fn run(seed: u64) -> usize {
    let mut left_out = Vec::new();
    loop {
        let (taken, fatal) = attempt(seed, &left_out);
        match fatal.filter(|_| left_out.len() < if seed.is_multiple_of(50) { 100 } else { 3 }) {
            Some(step) => left_out.push(step),
            None => return taken,
        }
    }
}

/// Returns how many frames were taken, and the step of the one that was not.
fn attempt(seed: u64, left_out: &[usize]) -> (usize, Option<usize>) {
    let (mut rng, start) = (Rng::with_seed(seed), Instant::now());
    let byte_window = Some(100).filter(|_| rng.u8(..4) != 0);
    let hello = Hello {
        small_len: 64,
        max_message_len: LONGEST as u32,
        windows: [4, 2, 4],
        max_leases: 2,
        byte_window,
    };
    let is_iwarp = byte_window.is_some() && rng.bool();
    let settings = Settings {
        own: hello,
        peer: hello,
        prefetch: 100,
        access: Access::REMOTE,
        max_requested_bytes: 200,
        max_requested_access: Access::REMOTE,
        lease_term: Duration::from_secs(2),
        keep_alive: Some(Duration::from_secs(5)),
        timeout: Duration::from_secs(5),
        send_depth: 2,
        eager_len: 80,
        carries_immediates: !is_iwarp,
        completes_on_delivery: !is_iwarp,
        opening: Opening::Either,
    };
    let (engine, host) = (&mut Engine::<Fake>::new(settings, start), &mut FakeHost::new(rng.fork(), start));
    let (mut taken, mut fatal, mut steps_left) = (0, None, 400);
    for step in 0.. {
        // Each step has a generator of its own, so that leaving one out changes no other.
        let rng = &mut rng.fork();
        match rng.u8(..16) {
            0..6 if left_out.contains(&step) || fatal.is_some() => {}
            0..6 => {
                engine.on_frame(host, &frame(rng), None);
                taken += usize::from(engine.failure().is_none());
                (fatal, steps_left) = engine.failure().map_or((None, steps_left), |_| (Some(step), 30));
            }
            6..9 => work(engine, host, rng),
            9..12 => match host.requests.pop_front() {
                Some(Request::Frame { is_signalled: true, .. }) => engine.on_sent(host, Ok(())),
                Some(Request::Work { work, .. }) => {
                    engine.on_transferred(host, work, if rng.u8(..8) == 0 { Err(SHORT) } else { Ok(()) })
                }
                _ => {}
            },
            12 => drop((engine.take_message(host), engine.take_immediate(), engine.take_handed_back())),
            13 if engine.check_open().is_ok() => {
                let (len, is_readable) = (rng.usize(65..=LONGEST), rng.bool());
                engine.queue_long(
                    host,
                    Some(step),
                    (Source { bytes: Rc::new(vec![0; len]), is_readable }, len),
                    None,
                );
            }
            14 => drop(engine.ask(host, |request| Frame::Request {
                request,
                access: Access::REMOTE_READ,
                align_log2: 0,
                len: 50,
            })),
            _ => {
                host.now += Duration::from_millis(rng.u64(..700));
                engine.tick(host);
            }
        }
        engine.flush(host);
        assert!(
            host.pinned.get() <= 4 * 64 + LONGEST && host.leases.len() <= 4,
            "the peer makes us hold too much"
        );
        steps_left -= 1;
        if steps_left == 0 {
            break;
        }
    }
    (taken, fatal)
}

fn work(engine: &mut Engine<Fake>, host: &mut FakeHost, rng: &mut Rng) {
    let Some(job) = host.jobs.pop().or_else(|| host.ordered_jobs.pop_front()) else { return };
    let outlook = [Outlook::Stalled, Outlook::Hopeless][rng.usize(..2)];
    let memory = if rng.u8(..6) == 0 && !matches!(job, Job::Grow(_)) {
        Err(Shortage { error: SHORT, outlook })
    } else {
        Ok(())
    };
    let done = host.work(job, memory, Duration::MAX);
    engine.on_done(host, done);
}
