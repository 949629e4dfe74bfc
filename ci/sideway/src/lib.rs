//! Posts and polls 64-byte WRITEs with the crate `sideway`, for `ci/benchmarks/speed/post_and_poll.rs` to time.
//!
//! That program loads this library as it does the C baseline, so one loop times all of them.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{PollCompletionQueueError, WorkCompletionStatus};
use sideway::ibverbs::device::{DeviceInfo, DeviceList};
use sideway::ibverbs::device_context::{DeviceContext, Mtu};
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::queue_pair::{
    PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SendOperationFlags, SetInlineData,
    WorkRequestFlags,
};

/// These are as in the other rows.
const LEN: usize = 64;
const SEND_DEPTH: u32 = 64;
const INLINE_LEN: u32 = 128;

/// Mirrors `Place` in `post_and_poll.rs`.
#[repr(C)]
pub struct Place {
    device: *const c_char,
    port: u8,
    gid_index: u8,
}

/// The two steps that are timed, on a queue pair that is connected to itself.
pub struct Steps {
    post: Box<dyn FnMut()>,
    poll: Box<dyn FnMut()>,
}

/// Makes the steps, for `sideway`'s extended queues or its basic ones. They last until the process ends.
///
/// # Safety
///
/// The device's name must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sideway_open(place: &Place, is_extended: bool) -> &'static mut Steps {
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(place.device) }.to_str().unwrap();
    let devices = DeviceList::new().unwrap();
    let context = devices.iter().find(|device| device.name() == name).unwrap().open().unwrap();
    let domain = context.alloc_pd().unwrap();
    let address = Box::into_raw(Box::new([0_u8; LEN])).expose_provenance();
    // SAFETY: the memory is never freed, and only the device touches it.
    let sink = unsafe { domain.reg_mr(address, LEN, access()) }.unwrap();

    // The two kinds of completion queue have no trait for polling, and their enum would add a dispatch.
    macro_rules! steps {
        ($build:ident) => {{
            let completions = context.create_cq_builder().$build().unwrap();
            let mut queue_pair = domain
                .create_qp_builder()
                .setup_max_send_wr(SEND_DEPTH)
                .setup_max_inline_data(INLINE_LEN)
                .setup_send_ops_flags(SendOperationFlags::Write)
                .setup_send_cq(completions.clone())
                .setup_recv_cq(completions.clone())
                .$build()
                .unwrap();
            connect_to_itself(&mut queue_pair, &context, place);
            let poll = move || loop {
                match completions.start_poll() {
                    Ok(mut poller) => {
                        break assert_eq!(
                            poller.next().unwrap().status(),
                            WorkCompletionStatus::Success as u32
                        );
                    }
                    Err(error) => assert!(matches!(error, PollCompletionQueueError::CompletionQueueEmpty)),
                }
            };
            Steps { post: Box::new(move || post(&mut queue_pair, &sink)), poll: Box::new(poll) }
        }};
    }
    Box::leak(Box::new(if is_extended { steps!(build_ex) } else { steps!(build) }))
}

/// Posts one signalled, inline WRITE.
#[unsafe(no_mangle)]
pub extern "C" fn sideway_post(steps: &mut Steps) {
    (steps.post)();
}

/// Polls until that has finished.
#[unsafe(no_mangle)]
pub extern "C" fn sideway_poll(steps: &mut Steps) {
    (steps.poll)();
}

fn access() -> AccessFlags {
    AccessFlags::LocalWrite | AccessFlags::RemoteWrite
}

fn post(queue_pair: &mut impl QueuePair, sink: &Arc<MemoryRegion>) {
    let mut guard = queue_pair.start_post_send();
    let request = guard.construct_wr(0, WorkRequestFlags::Signaled | WorkRequestFlags::Inline);
    request.setup_write(sink.rkey(), sink.get_ptr() as u64).setup_inline_data(&[0; LEN]);
    guard.post().unwrap();
}

fn connect_to_itself(queue_pair: &mut impl QueuePair, context: &DeviceContext, place: &Place) {
    let mut path = AddressHandleAttribute::new();
    path.setup_port(place.port);
    path.setup_dest_lid(context.query_port(place.port).unwrap().lid());
    path.setup_grh_src_gid_index(place.gid_index);
    path.setup_grh_dest_gid(&context.query_gid(place.port, place.gid_index.into()).unwrap());
    path.setup_grh_hop_limit(64);

    let mut to_init = QueuePairAttribute::new();
    to_init.setup_state(QueuePairState::Init);
    to_init.setup_port(place.port).setup_pkey_index(0).setup_access_flags(access());

    let mut to_rtr = QueuePairAttribute::new();
    to_rtr.setup_state(QueuePairState::ReadyToReceive);
    to_rtr.setup_address_vector(&path).setup_path_mtu(Mtu::Mtu1024).setup_dest_qp_num(queue_pair.qp_number());
    to_rtr.setup_rq_psn(0).setup_max_dest_read_atomic(1).setup_min_rnr_timer(12);

    let mut to_rts = QueuePairAttribute::new();
    to_rts.setup_state(QueuePairState::ReadyToSend);
    to_rts.setup_sq_psn(0).setup_max_read_atomic(1).setup_timeout(14).setup_retry_cnt(6).setup_rnr_retry(7);

    for edge in [to_init, to_rtr, to_rts] {
        queue_pair.modify(&edge).unwrap();
    }
}
