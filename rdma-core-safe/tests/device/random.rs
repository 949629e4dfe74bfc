//! Seeded random use.

use std::any::Any;
use std::collections::HashMap;

use fastrand::Rng;
use rdma_core_safe::QueuePairState::{Error as Failed, Init, Reset, Rtr, Rts, Sqd};
use rdma_core_safe::transport::{Rc, Transport, Uc, Ud};
use rdma_core_safe::*;

use crate::imitation::{self, Need, has, needs};
use crate::support::*;

/// What a walk does differently on each transport. The queue pair is its own peer.
trait Walk: Transport {
    fn init(end: &End<Self>, rig: &Rig) -> Result<()>;
    fn rtr(end: &End<Self>, peer: &Endpoint) -> Result<()>;
    fn rts() -> Transition<Self, state::Rtr, state::Rts>;
    fn request(buffer: Buffer, remote: RemoteRegion, to: &Destination, choice: u8) -> Request<'static, Self>;
}

macro_rules! walk {
    ($transport:ty, $admission:expr, $rtr:expr, $request:expr $(, $timeout:expr)?) => {
        impl Walk for $transport {
            fn rts() -> Transition<Self, state::Rtr, state::Rts> {
                Transition::rtr_to_rts()$(.ack_timeout($timeout))?
            }
            fn init(end: &End<Self>, rig: &Rig) -> Result<()> {
                end.modify(Transition::reset_to_init(&rig.port, $admission))
            }
            fn rtr(end: &End<Self>, peer: &Endpoint) -> Result<()> {
                end.modify($rtr(peer))
            }
            fn request(
                buffer: Buffer,
                remote: RemoteRegion,
                to: &Destination,
                choice: u8,
            ) -> Request<'static, Self> {
                $request(buffer, remote, to, choice)
            }
        }
    };
}
// With a timeout, a slow machine could move the queue pair to ERR behind the model's back.
walk!(
    Rc,
    Access::REMOTE,
    Transition::init_to_rtr,
    |buffer, remote, _, choice| match choice % 4 {
        0 => Request::send(buffer),
        1 => Request::read(buffer, remote),
        2 => Request::write(buffer, remote).unsignalled(),
        _ => Request::write(buffer, remote).immediate(1),
    },
    AckTimeout::NEVER
);
walk!(Uc, Access::REMOTE, Transition::init_to_rtr, |buffer, remote, _, choice| match choice % 2 {
    0 => Request::send(buffer),
    _ => Request::write(buffer, remote),
});
walk!(Ud, KEY, |_| Transition::init_to_rtr_unconnected(), |buffer, _, to, _| Request::send_to(buffer, to));

fn walk<T: Walk>(rig: &Rig, random: &mut Rng) {
    let end = end(rig.builder::<T>().send_depth(random.usize(1..9)).receive_depth(random.usize(1..9)));
    let (queue, exposed) = (end.send_completions(), rig.expose(1024, Access::REMOTE));
    T::init(&end, rig).unwrap();
    let (mut state, mut peer) = (Init, end.endpoint().unwrap());
    let to = rig.destination(&peer);
    // The address of each posted buffer, by its tag.
    let mut posted = HashMap::new();
    let collect = |posted: &mut HashMap<u64, *const u8>| {
        for done in ready(queue) {
            assert!(
                matches!(done.status(), Status::Success | Status::Flushed | Status::Cancelled),
                "{done:?}"
            );
            let (tag, mut buffer) = (done.tag(), done.into_buffer().unwrap());
            buffer.clear();
            assert_eq!(posted.remove(&tag), Some(buffer.as_ptr()));
        }
    };
    for tag in (0..400).step_by(4) {
        for tag in tag..tag + random.u64(..4) {
            let receive = random.bool();
            let buffer = rig.zeros(if receive { 2048 } else { 1024 });
            let address = buffer.as_ptr();
            let (allowed, result) = match receive {
                true => (!matches!(state, Reset | Failed), end.post_receive(buffer, tag)),
                false => {
                    let request = T::request(buffer, exposed.remote(), &to, random.u8(..));
                    (matches!(state, Rts | Sqd), end.post_send(request, tag))
                }
            };
            match result.map_err(|failed| failed.into_parts()) {
                Ok(()) => assert!(allowed && posted.insert(tag, address).is_none()),
                Err((error, buffer)) => {
                    assert_eq!(
                        error.kind(),
                        if allowed { ErrorKind::QueueFull } else { ErrorKind::InvalidState }
                    );
                    assert_eq!(buffer.unwrap().as_ptr(), address);
                }
            }
        }
        if random.bool() {
            collect(&mut posted);
        }
        let onward = [Reset, Init, Rtr, Rts, Sqd, Failed].iter().position(|&from| from == state).unwrap();
        let drained = !end.query().unwrap().draining;
        let (legal, next, result) = match if random.bool() { onward } else { random.usize(..10) } {
            0 => (state == Reset, Init, T::init(&end, rig)),
            1 => (state == Init, Rtr, T::rtr(&end, &peer)),
            2 => (state == Rtr, Rts, end.modify(T::rts())),
            3 => (state == Rts, Rts, end.modify(Transition::rts_to_rts())),
            4 => (state == Sqd, Rts, end.modify(Transition::sqd_to_rts())),
            5 => (true, Reset, end.modify(Transition::to_reset())),
            6 => (state != Reset, Failed, end.modify(Transition::to_error())),
            7 => (state == Init, Init, end.modify(Transition::init_to_init())),
            8 => (state == Rts, Sqd, end.modify(Transition::rts_to_sqd())),
            _ => (state == Sqd, Sqd, end.modify(Transition::sqd_to_sqd())),
        };
        match result {
            Ok(()) => state = Some(next).filter(|_| legal).expect("an illegal edge was taken"),
            _ if legal && next == Sqd && !has(Need::Drain) => fails(result, ErrorKind::Unsupported, "drain"),
            _ if legal && !drained => fails(result, ErrorKind::InvalidState, "draining"),
            _ if legal => result.unwrap(),
            _ => fails(result, ErrorKind::InvalidState, &format!("from {state} to {next}")),
        }
        assert_eq!(end.query().unwrap().state, state);
        peer = end.endpoint().unwrap_or(peer);
        if state == Reset {
            collect(&mut posted);
            assert!(posted.is_empty());
        }
    }
    end.modify(Transition::to_reset()).unwrap();
    collect(&mut posted);
    drop(exposed);
    assert_eq!((posted.len(), rig.lent()), (0, 0));
}

#[test]
fn random_edges_match_the_device_and_every_buffer_comes_back_once() {
    needs!(Reset);
    let rig = Rig::new();
    seeded(20, |random| {
        walk::<Rc>(&rig, random);
        if has(Need::Uc) {
            walk::<Uc>(&rig, random);
        }
        if has(Need::Ud) {
            walk::<Ud>(&rig, random);
        }
    });
}

#[test]
fn handles_drop_in_any_order_under_traffic_and_released_memory_stays_untouched() {
    let outside = Rig::new();
    seeded(25, |random| {
        let rig = Rig::new();
        let (pool, queue) = (rig.pool.clone(), rig.queue());
        let shared = has(Need::SharedReceives)
            .then(|| SharedReceiveQueue::<Rc>::new(&rig.domain, &queue, 64, 1).unwrap());
        let builder = QueuePair::builder(&rig.domain, &queue);
        let ours = end(shared
            .iter()
            .filter(|_| random.bool())
            .fold(builder, QueuePairBuilder::shared_receive_queue));
        let peer = end(outside.builder());
        rig.connect(&ours, &peer);
        let exposed = rig.expose(4096, Access::REMOTE | Access::BIND_WINDOW);
        let window =
            random.choice(imitation::window_kinds()).map(|kind| MemoryWindow::new(&exposed, kind).unwrap());
        if let Some(window) = &window {
            ours.bind_window(window, .., Access::REMOTE, 0).unwrap();
        }
        let source = Exposed::new(&outside.domain, outside.bytes(&[0xee; 4096]), Access::REMOTE).unwrap();
        let (remote, noise) = (exposed.remote(), outside.bytes(&[0xee; 4096]).freeze());
        ours.post_receive_batch(&mut (0..16).map(|tag| (rig.zeros(4096), tag))).unwrap();
        ours.post_send_batch(&mut (0..8).map(|tag| (Request::read(rig.zeros(4096), source.remote()), tag)))
            .unwrap();
        let traffic = || {
            let requests = (0..8).flat_map(|_| [Request::send(&noise), Request::write(&noise, remote)]);
            // This fails once our end has gone.
            let _ = peer.post_send_batch(&mut requests.zip(0..));
        };

        let mut handles: Vec<Box<dyn Any + Send>> = vec![
            Box::new(rig),
            Box::new(queue),
            Box::new(shared),
            Box::new(ours),
            Box::new(exposed),
            Box::new(window),
        ];
        random.shuffle(&mut handles);
        if random.u8(..5) == 0 {
            std::mem::forget(handles.pop());
        }
        let canaries: Vec<Buffer> = std::thread::scope(|scope| {
            traffic();
            let droppers = [handles.split_off(3), handles].map(|handles| {
                let replace = |handle| (drop(handle), [(); 12].map(|()| pool.zeroed(4096).unwrap())).1;
                scope.spawn(move || handles.into_iter().flat_map(replace).collect::<Vec<_>>())
            });
            droppers.into_iter().flat_map(|dropper| dropper.join().unwrap()).collect()
        });
        traffic();
        // Soft-RoCE passes a local packet on at once, so this gives stray ones time to land.
        peer.send_completions().wait(&mut Vec::new(), Some(std::time::Duration::from_millis(5))).unwrap();
        drop(peer);
        assert!(canaries.iter().all(|canary| canary[..] == [0; 4096]));
    });
}

const ENDPOINT: &[u8; 32] =
    b"\x01\x0a\x0b\x0c\x03\x0d\x0e\x0f\x11\x22\x33\x44\x55\x66\x01\x10\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01";
const REGION: &[u8; 20] = b"\x01\x02\x03\x04\x05\x06\x07\x08\0\0\0\x01\x40\0\0\0\x0a\x0b\x0c\x0d";

#[test]
fn the_encodings_never_change() {
    let path = Path::new(Lid(0x5566), "192.0.2.1".parse().unwrap());
    let mut endpoint = Endpoint::new(path, QueuePairNumber::new(0x0a_0b0c).unwrap());
    (endpoint.sequence, endpoint.queue_key) =
        (SequenceNumber::new(0x0d_0e0f).unwrap(), QueueKey(0x1122_3344));
    (endpoint.mtu, endpoint.responder_depth) = (Mtu::new(1024).ok(), Some(16));
    assert_eq!((&endpoint.to_bytes(), Endpoint::from_bytes(ENDPOINT).unwrap()), (ENDPOINT, endpoint));
    let region = RemoteRegion::new(0x0102_0304_0506_0708, 5 << 30, RemoteKey(0x0a0b_0c0d)).unwrap();
    let (mut in_class, mut second) = (endpoint, *ENDPOINT);
    in_class.path.traffic_class = 106;
    second[0] = 2;
    second[4] |= 0x80;
    second[14] = 106;
    assert_eq!((in_class.to_bytes(), Endpoint::from_bytes(&second).unwrap()), (second, in_class));
    assert_eq!((&region.to_bytes(), RemoteRegion::from_bytes(REGION).unwrap()), (REGION, region));
}

#[test]
fn damaged_encodings_are_refused_or_encode_back_exactly() {
    let (mut accepted, mut refused) = (0, 0);
    seeded(5000, |random| {
        let mut bytes = if random.bool() { ENDPOINT.to_vec() } else { REGION.to_vec() };
        for _ in 0..random.u8(..12) {
            let at = random.usize(..bytes.len());
            bytes[at] = [0, 0xff, random.u8(..)][random.usize(..3)];
        }
        if random.u8(..4) == 0 {
            bytes.resize(random.usize(..40), 0xff);
        }
        let region = RemoteRegion::from_bytes(&bytes).map(|region| {
            if let Ok(part) =
                region.slice(random.u64(..) >> random.u8(..64)..=random.u64(..) >> random.u8(..64))
            {
                assert!(part.address() >= region.address());
                assert!(part.address() + part.len() <= region.address() + region.len());
            }
            region.to_bytes().to_vec()
        });
        match Endpoint::from_bytes(&bytes).map(|endpoint| endpoint.to_bytes().to_vec()).or(region) {
            Ok(encoded) => {
                assert_eq!(encoded, bytes);
                accepted += 1;
            }
            Err(_) => refused += 1,
        }
    });
    assert!(accepted > 500 && refused > 500);
}
