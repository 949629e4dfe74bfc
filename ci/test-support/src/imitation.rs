//! The imitated device that `ci/with-rdma --imitate` preloads, and what tests need of any device.
//!
//! ```ignore
//! use crate::imitation::{self, needs};
//!
//! needs!(Atomics, Uc);
//! let before = imitation::thread_count("query_qp");
//! ```

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;
use std::{env, io, mem, ptr, thread};

use nix::sys::memfd::{MFdFlags, memfd_create};
use rdma_core_safe::state::Any;
use rdma_core_safe::transport::{Rc, Transport, Uc, Ud};
use rdma_core_safe::*;
use rdma_sys::{ibv_qp_attr, ibv_qp_attr_mask, ibv_qp_init_attr};

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// One of the layer's functions, or of libibverbs', if it is loaded.
///
/// # Safety
///
/// `F` must be the type of a pointer to that function.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the null handle means every loaded library, and the name is a C string.
    let address = unsafe { dlsym(ptr::null_mut(), name.as_ptr()) };
    // SAFETY: the caller's promise.
    (!address.is_null()).then(|| unsafe { mem::transmute_copy(&address) })
}

/// Calls libibverbs' `ibv_modify_qp`. Naming it would link the tests to that library, and leave nothing to load.
///
/// # Safety
///
/// The queue pair must be alive, and nothing else may use it.
pub unsafe fn modify_qp(pair: *mut c_void, attributes: &mut ibv_qp_attr, mask: ibv_qp_attr_mask) -> c_int {
    type Modify = unsafe extern "C" fn(*mut c_void, *mut ibv_qp_attr, c_int) -> c_int;
    // SAFETY: that is the function's type, and the caller vouches for the queue pair.
    unsafe { function::<Modify>(c"ibv_modify_qp").unwrap()(pair, attributes, mask.0 as c_int) }
}

/// Calls `ibv_query_qp`.
///
/// # Safety
///
/// As for [`modify_qp`].
pub unsafe fn query_qp(pair: *mut c_void, attributes: &mut ibv_qp_attr, mask: ibv_qp_attr_mask) -> c_int {
    type Query = unsafe extern "C" fn(*mut c_void, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    // SAFETY: as in `modify_qp`, and the last result is plain data.
    unsafe {
        function::<Query>(c"ibv_query_qp").unwrap()(pair, attributes, mask.0 as c_int, &mut mem::zeroed())
    }
}

const ABSENT: &str = "this needs `ci/with-rdma --imitate`";

/// The device that is imitated: `mlx5`, `bnxt_re`, `hns`, `irdma` or `infiniband`.
pub fn name() -> Option<&'static str> {
    // SAFETY: that is the function's type, and it returns a string constant.
    let name = unsafe { CStr::from_ptr(function::<extern "C" fn() -> *const c_char>(c"imitation_name")?()) };
    Some(name.to_str().unwrap())
}

fn counted(counter: &CStr, verb: &str) -> u64 {
    let verb = CString::new(verb).unwrap();
    // SAFETY: both counters have that type, and the verb is a C string.
    unsafe { function::<unsafe extern "C" fn(*const c_char) -> u64>(counter).expect(ABSENT)(verb.as_ptr()) }
}

/// How often this process has called `query_qp`, `modify_qp`, `reg_mr`, `dereg_mr`, `resize_cq`,
/// `create_ah`, `create_cq`, `create_qp`, `query_port`, `resolve_route`, `connect`, `listen` or `dealloc_td`.
/// `unlocked_queue` counts the queues that it has made for one thread, `reg_relaxed` the registrations with relaxed
/// ordering, and `listen_in_class` the ids that listen with a type of service.
pub fn count(verb: &str) -> u64 {
    counted(c"imitation_count", verb)
}

/// As [`count`], for the calling thread alone.
pub fn thread_count(verb: &str) -> u64 {
    counted(c"imitation_thread_count", verb)
}

/// The interrupt vector that an `ibv_cq` was created on. The pointer is only looked up in a table.
pub fn cq_vector(queue: *mut c_void) -> usize {
    type Vector = extern "C" fn(*mut c_void) -> c_int;
    // SAFETY: that is the function's type.
    unsafe { function::<Vector>(c"imitation_cq_vector") }.expect(ABSENT)(queue) as usize
}

/// Lists a device first whose active port has no address. Only this thread sees it.
pub fn add_unusable_device() {
    // SAFETY: that is the function's type.
    unsafe { function::<extern "C" fn()>(c"imitation_add_unusable_device") }.expect(ABSENT)()
}

/// Fails a bond over. Every listener of this process that is bound to a specific address gets
/// ADDR_CHANGE, keeps its port and hears no more requests. So a test that calls this runs alone.
pub fn address_change() {
    // SAFETY: that is the function's type.
    unsafe { function::<extern "C" fn()>(c"imitation_address_change") }.expect(ABSENT)()
}

/// Makes `rdma_resolve_route` wait for the peers on this port, as it does with ibacm. Port 0 lets one such call go on.
pub fn silence_routes(port: u16) {
    // SAFETY: that is the function's type.
    unsafe { function::<extern "C" fn(u16)>(c"imitation_silence_routes") }.expect(ABSENT)(port)
}

/// The source path bits of the last address handle that this thread has made.
pub fn path_bits() -> u8 {
    // SAFETY: that is the function's type.
    unsafe { function::<extern "C" fn() -> u8>(c"imitation_path_bits") }.expect(ABSENT)()
}

/// The vendor's options that a queue pair has, by `ibv_query_ece`.
///
/// # Safety
///
/// As for [`modify_qp`].
pub unsafe fn vendor_options(pair: *mut c_void) -> Option<u32> {
    type Query = unsafe extern "C" fn(*mut c_void, *mut [u32; 3]) -> c_int;
    let mut answer = [0; 3];
    // SAFETY: that is the function's type, and the caller vouches for the queue pair.
    (unsafe { function::<Query>(c"ibv_query_ece").unwrap()(pair, &mut answer) } == 0).then_some(answer[1])
}

/// A region of a dma-buf with these bytes. See [`Need::DmaBufs`].
pub fn dma_buf(domain: &ProtectionDomain, bytes: &[u8], access: Access) -> Region {
    let mut file = File::from(memfd_create("dma-buf", MFdFlags::empty()).unwrap());
    file.write_all(bytes).unwrap();
    // SAFETY: nothing else has the file.
    unsafe { Region::from_dma_buf(domain, file.into(), 0, bytes.len(), (), access) }.unwrap()
}

/// Something that not every device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Atomics,
    /// Accepting the right to atomics, even if it has none. rdma-core's own programs always ask for it.
    AtomicRight,
    Uc,
    Ud,
    SharedReceives,
    Type1Windows,
    Type2Windows,
    /// Resizing a completion queue.
    Resize,
    /// The edge from RTS to SQD.
    Drain,
    /// A RESET after which the queue pair can be used again.
    Reset,
    /// Taking a right away from a queue pair.
    AccessFence,
    /// A device event for a peer's forbidden request. Linux's software devices raise none, under an imitation too.
    AccessEvents,
    /// Refusing too much inline data, instead of granting less.
    InlineRefusal,
    /// Handing out a revoked key again at once.
    KeyReuse,
    /// An Ethernet link, whose GIDs are IP addresses.
    Roce,
    Immediates,
    /// Connecting without the connection manager, and the attributes that go with that.
    Endpoints,
    /// A SEND that waits for the peer to post a receive.
    LateReceives,
    /// A SEND or WRITE whose completion tells how it fared at the peer.
    Acknowledgements,
    /// Sparing the device a completion.
    Unsignalled,
    /// The iWARP transport.
    Iwarp,
    /// Registering a memfd as if it were a dma-buf, which the imitations of mlx5 do.
    DmaBufs,
    /// A largest completion queue that a test can fill with no more than some megabytes.
    SmallQueues,
    /// A device whose source shows all that it does, unlike a NIC's firmware.
    Software,
    /// One of Soft-RoCE's own faults.
    SoftRoce,
    /// The layer's counters and events.
    Imitation,
    /// A device of the kernel's, which the simulated one is not: libibverbs drives it, other programs see it, and it
    /// reaches pinned pages that the CPU cannot.
    Kernel,
}

/// Whether the tests were asked to run on the simulated device. It opens nothing.
fn is_simulated() -> bool {
    let setting = env::var("RDMA_SIM").unwrap_or_default().to_lowercase();
    matches!(&setting[..], "1" | "true" | "yes" | "on")
}

/// The library leaves that right out where it is useless, so this asks the device itself.
fn accepts_atomic_right(end: &QueuePair<Rc, Any>) -> bool {
    // SAFETY: the attributes hold only integers. The queue pair is alive, and nothing else uses it.
    unsafe {
        let mut attributes = ibv_qp_attr { qp_access_flags: Access::REMOTE.bits(), ..mem::zeroed() };
        modify_qp(end.as_raw(), &mut attributes, ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS) == 0
    }
}

/// Finds what the default device lacks by trying each thing. The test below pins the answer for each
/// imitation, so a fault in the library cannot turn failures into skips.
fn probe() -> Result<Vec<Need>> {
    let context = Context::open()?;
    let device = context.attributes();
    if device.is_soft_roce() {
        return Ok(vec![Need::KeyReuse, Need::Imitation]);
    }
    if device.iwarp_transport {
        use Need::*;
        // The tests that need `Iwarp` check that these are refused. The probes below could not even connect.
        let mut lacking = vec![Uc, Ud, Drain, Reset, AccessFence, Immediates, Endpoints, LateReceives];
        lacking.extend([Acknowledgements, Atomics, Type1Windows, Type2Windows, Resize, Unsignalled]);
        lacking.extend([KeyReuse, Roce, SoftRoce, Imitation]);
        lacking.extend((device.max_shared_receive_depth == 0).then_some(SharedReceives));
        return Ok(lacking);
    }
    let (domain, port) = (ProtectionDomain::new(&context)?, context.default_port()?);
    fn create<T: Transport>(domain: &ProtectionDomain) -> Result<QueuePair<T, Any>> {
        let queue = CompletionQueue::new(domain.context())?;
        Ok(QueuePair::builder(domain, &queue).inline_len(0).build()?.erase())
    }
    let init = || Transition::reset_to_init(&port, Access::REMOTE);
    let connected = || -> Result<_> {
        let end = create::<Rc>(&domain)?;
        end.modify(init())?;
        end.modify(Transition::init_to_rtr(&end.endpoint()?))?;
        end.modify(Transition::rtr_to_rts())?;
        Ok(end)
    };
    let (reset, fenced) = (connected()?, connected()?);
    let expose =
        |access| -> Result<_> { Ok(Exposed::new(&domain, BufferPool::new(&domain).zeroed(8)?, access)?) };
    let key = || expose(Access::REMOTE_WRITE).map(|exposed| exposed.remote().key());
    let exposed = expose(Access::BIND_WINDOW)?;
    let queue = CompletionQueue::new(&context)?;
    let found = [
        (Need::Atomics, device.atomics),
        (Need::AtomicRight, is_simulated() || accepts_atomic_right(&connected()?)),
        (Need::Uc, create::<Uc>(&domain).is_ok()),
        (Need::Ud, create::<Ud>(&domain).is_ok()),
        (Need::SharedReceives, device.max_shared_receive_depth > 0),
        (Need::Type1Windows, MemoryWindow::new(&exposed, WindowKind::Type1).is_ok()),
        (Need::Type2Windows, MemoryWindow::new(&exposed, WindowKind::Type2).is_ok()),
        (Need::Resize, queue.resize(2 * queue.capacity()).is_ok()),
        (Need::Drain, connected()?.modify(Transition::rts_to_sqd()).is_ok()),
        (Need::Reset, reset.modify(Transition::to_reset()).is_ok() && reset.modify(init()).is_ok()),
        (
            Need::AccessFence,
            fenced.modify(Transition::rts_to_rts().access(Access::empty())).is_ok()
                && fenced.query()?.access.is_empty(),
        ),
        (Need::InlineRefusal, QueuePair::<Rc>::builder(&domain, &queue).inline_len(9999).build().is_err()),
        // mlx5 has one cache of keys for all programs, so another may take the key in between.
        (Need::KeyReuse, (0..20).any(|_| key().ok() == key().ok())),
        (Need::Roce, port.link_layer() == LinkLayer::Ethernet),
        (Need::SoftRoce, false),
        (Need::Imitation, name().is_some()),
    ];
    Ok(found.into_iter().filter(|(_, present)| !present).map(|(need, _)| need).collect())
}

static LACKING: LazyLock<Vec<Need>> = LazyLock::new(|| probe().unwrap());

/// Whether the default device has it. Plain Soft-RoCE has every operation.
pub fn has(need: Need) -> bool {
    match need {
        Need::Kernel => !is_simulated(),
        Need::AccessEvents => !(has(Need::SoftRoce) || has(Need::Imitation) || has(Need::Iwarp)),
        Need::DmaBufs => matches!(name(), Some("mlx5" | "infiniband")),
        Need::SmallQueues => Context::open().unwrap().attributes().max_completions <= 1 << 16,
        Need::Software => is_simulated() || has(Need::SoftRoce) || has(Need::Imitation) || has(Need::Iwarp),
        Need::Iwarp => LACKING.contains(&Need::Endpoints),
        _ => !LACKING.contains(&need),
    }
}

/// The places that an RC request takes in the device's queues. Soft-RoCE's READs may need a second one as their proof.
pub fn places_for_each_send() -> usize {
    1 + usize::from(has(Need::SoftRoce))
}

/// Every right that the default device can give a peer.
pub fn remote_rights() -> Access {
    if has(Need::Atomics) { Access::REMOTE } else { Access::REMOTE - Access::REMOTE_ATOMIC }
}

/// The kinds of memory window that the default device has.
pub fn window_kinds() -> Vec<WindowKind> {
    let kinds = [(Need::Type1Windows, WindowKind::Type1), (Need::Type2Windows, WindowKind::Type2)];
    kinds.into_iter().filter(|&(need, _)| has(need)).map(|(_, kind)| kind).collect()
}

/// Whether the current test has to be skipped, unless each of these is as `present` says. If so, it
/// writes the line that `ci/test` counts.
pub fn skips(needs: &[Need], present: bool) -> bool {
    let Some(need) = needs.iter().find(|&&need| has(need) != present) else { return false };
    let (thread, no) = (thread::current(), if present { "" } else { "no " });
    let line = format!("skipped: {} needs {no}{need:?}\n", thread.name().unwrap_or("a test"));
    // `eprintln` would be captured, and lost.
    io::stderr().write_all(line.as_bytes()).unwrap();
    true
}

/// Ends the test unless the device has all of these.
#[macro_export]
macro_rules! needs {
    ($($need:ident),+) => {
        if $crate::imitation::skips(&[$($crate::imitation::Need::$need),+], true) {
            return;
        }
    };
}

/// Ends the test if the device has this.
#[macro_export]
macro_rules! needs_no {
    ($need:ident) => {
        if $crate::imitation::skips(&[$crate::imitation::Need::$need], false) {
            return;
        }
    };
}
pub use crate::{needs, needs_no};

/// Fails unless the default device is the one that was asked for, and lacks just what it should.
pub fn assert_device_is_as_asked() {
    use Need::*;
    let asked = env::var("WITH_RDMA_IMITATE").ok().filter(|name| !name.is_empty());
    assert_eq!(name(), asked.as_deref());
    assert!(has(Iwarp) || env::var("WITH_RDMA_IWARP_ONLY").as_deref() != Ok("1"));
    assert_eq!(Context::open().unwrap().attributes().is_simulated(), is_simulated());
    if is_simulated() {
        return assert_eq!(*LACKING, [SoftRoce, Imitation]);
    }
    let (vendor, lacking): (_, &[_]) = match name() {
        None => return,
        Some("mlx5") => (0x02c9, &[Drain, SoftRoce]),
        Some("infiniband") => (0x02c9, &[Atomics, AtomicRight, Drain, Roce, SoftRoce]),
        Some("bnxt_re") => {
            (0x14e4, &[Uc, Type1Windows, Type2Windows, Resize, AccessFence, KeyReuse, SoftRoce])
        }
        Some("hns") => {
            (0x19e5, &[Uc, Ud, Type1Windows, Type2Windows, Resize, Drain, InlineRefusal, KeyReuse, SoftRoce])
        }
        Some("irdma") => {
            (0x8086, &[Atomics, Uc, SharedReceives, Type2Windows, Reset, AccessFence, KeyReuse, SoftRoce])
        }
        Some(other) => panic!("nothing is known of {other}"),
    };
    let context = Context::open().unwrap();
    assert_eq!(context.attributes().vendor_id, vendor);
    assert_eq!(*LACKING, lacking);

    let before = thread_count("create_cq");
    let queue = CompletionQueue::builder(&context).vector(5).build().unwrap();
    assert_eq!((thread_count("create_cq"), cq_vector(queue.as_raw())), (before + 1, 5));
    assert!(count("create_cq") > before);
}
