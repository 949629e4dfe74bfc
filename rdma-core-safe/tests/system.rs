//! Tests that change or count what the whole guest shares. They take turns.

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::{Mutex, MutexGuard};
use rdma_core_safe::ErrorKind::*;
use rdma_core_safe::cm::{EventChannel, EventKind, Id, Service};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;
use test_support::counting;
use test_support::verbs::cm::Side;
use test_support::verbs::*;

#[global_allocator]
static ALLOCATOR: counting::Counting = counting::Counting;

const TWO_DEVICES: &str = concat!("'", env!("CARGO_MANIFEST_DIR"), "/../ci/two-devices'");

/// Takes the turn. It refuses to run anywhere but in a guest.
fn turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    assert!(std::env::var_os("WITH_RDMA_IN_GUEST").is_some(), "run this through `ci/with-rdma --guest`");
    TURN.lock()
}

fn two_rigs() -> [Rig; 2] {
    shell(TWO_DEVICES);
    ["rxea", "rxeb"].map(|name| Rig::on(Context::open_named(name).unwrap()))
}

#[test]
fn the_locked_memory_limit_is_named_with_its_remedy() {
    let _turn = turn();
    if !rerun_behind(|| "ulimit -l 64; setpriv --bounding-set=-ipc_lock".into()) {
        return;
    }
    let rig = Rig::new();
    let words = "2 MiB on rxe0: the locked-memory limit is 64 KiB; raise it with `ulimit -l`";
    fails(rig.pool.zeroed(2 << 20), OutOfResources, words);
    let (error, bytes) = Buffer::from_vec(&rig.domain, vec![7; 2 << 20]).unwrap_err().into_parts();
    assert_eq!((error.kind(), bytes.len()), (OutOfResources, 2 << 20));
    assert_eq!(std::iter::from_fn(|| rig.pool.zeroed(4096).ok()).collect::<Vec<_>>().len(), 16);
    rig.zeros(64 << 10);
}

#[test]
fn a_region_that_would_fit_alone_is_told_what_is_pinned_already() {
    let _turn = turn();
    if !rerun_behind(|| "ulimit -l 64; setpriv --bounding-set=-ipc_lock".into()) {
        return;
    }
    let rig = Rig::new();
    let region = Region::anonymous(&rig.domain, 40 << 10, Access::empty()).unwrap();
    fails(region.register_with(&rig.domain, Access::empty()), OutOfResources, "has 40 KiB pinned already");
}

#[test]
fn running_out_of_descriptors_is_named_and_passes() {
    let _turn = turn();
    let (rig, (soft, hard)) = (Rig::new(), getrlimit(Resource::RLIMIT_NOFILE).unwrap());
    if !rerun_behind(String::new) {
        return;
    }
    drop(EventChannel::new().unwrap());
    setrlimit(Resource::RLIMIT_NOFILE, 0, hard).unwrap();
    fails(CompletionQueue::new(&rig.context), OutOfResources, "ulimit -n");
    fails(EventChannel::new(), OutOfResources, "ulimit -n");
    fails(Context::open(), OutOfResources, "ulimit -n");
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
    Rig::new().pair();
}

#[test]
fn huge_pages_work_once_they_are_reserved() {
    let _turn = turn();
    let rig = Rig::new();
    let (pool, (a, b)) = (BufferPool::builder(&rig.domain).huge_pages(true).build(), rig.pair());
    fails(pool.zeroed(1), OutOfResources, "hugepages-2048kB/nr_hugepages");
    shell("echo 1 >/proc/sys/vm/nr_hugepages");
    b.post_receive(pool.zeroed(9000).unwrap(), 0).unwrap();
    succeed(&a, Request::send(pool.copy_from(&pattern(9000)).unwrap()));
    assert_eq!((payload(received(&b)), pool.registered_bytes()), (pattern(9000), 2 << 20));
}

#[test]
fn multicast_reaches_attached_queue_pairs_only() {
    let _turn = turn();
    let (rigs, address) = (two_rigs(), "239.1.2.3".parse().unwrap());
    let [(_sending, to), (member, group)] = rigs.each_ref().map(|rig| {
        let side = Side::bound(Service::Datagram, rig.port.ip().unwrap());
        side.id.join_multicast(address).unwrap();
        let EventKind::MulticastJoined(group) = side.next() else { panic!("not joined") };
        (side, group)
    });
    let [sender, first, second] = [0, 1, 1].map(|at| rigs[at].datagram(rigs[at].builder(), Id::QUEUE_KEY));
    let to = rigs[0].destination(&to);
    for end in [&first, &second, &first] {
        end.attach_multicast(&group).unwrap();
        end.post_receive(rigs[1].zeros(64), 0).unwrap();
    }
    succeed(&sender, Request::send_to(b"all", &to));
    assert_eq!([&first, &second].map(|end| payload(received(end))), [b"all"; 2]);
    first.detach_multicast(&group).unwrap();
    second.post_receive(rigs[1].zeros(64), 0).unwrap();
    succeed(&sender, Request::send_to(b"one", &to));
    assert_eq!(payload(received(&second)), b"one");
    assert!(ready(first.receive_completions()).is_empty());
    drop(member);
    // A queue pair that could not be destroyed while attached would keep this buffer.
    second.post_receive(rigs[1].zeros(64), 0).unwrap();
    drop((first, second));
    assert_eq!(rigs[1].lent(), 0);
}

#[test]
fn a_lost_link_is_reported_and_fails_sends() {
    let _turn = turn();
    let rigs = two_rigs();
    let [a, b] = rigs.each_ref().map(|rig| end(rig.builder::<Rc>()));
    fails(a.modify(Transition::reset_to_init(&rigs[1].port, Access::REMOTE)), InvalidInput, "another device");
    for (end, rig) in [(&a, &rigs[0]), (&b, &rigs[1])] {
        end.modify(Transition::reset_to_init(&rig.port, Access::REMOTE)).unwrap();
    }
    for (end, peer) in [(&a, &b), (&b, &a)] {
        end.modify(Transition::init_to_rtr(&peer.endpoint().unwrap())).unwrap();
        end.modify(Transition::rtr_to_rts()).unwrap();
    }
    shell("ip link set vb down");
    assert_eq!(rigs[1].event(DeviceEventKind::PortDown), EventSubject::Port(1));
    fails(rigs[1].context.default_port(), NoDevice, "rxeb");
    fails(run(&a, Request::send(b"lost")).result(), Unreachable, "RETRY_EXC_ERR");
    shell(TWO_DEVICES);
    assert_eq!(rigs[1].event(DeviceEventKind::PortActive), EventSubject::Port(1));
}

#[test]
fn a_removed_device_is_reported_and_let_go() {
    let _turn = turn();
    two_rigs();
    let side = Side::listening(Service::Connection, "198.51.100.2".parse().unwrap());
    let member = Side::bound(Service::Datagram, side.address().ip());
    member.id.join_multicast("239.1.2.3".parse().unwrap()).unwrap();
    let removal = std::thread::spawn(|| shell("rdma link delete rxeb"));
    assert!(matches!(side.next(), EventKind::DeviceRemoved));
    drop(side);
    // Once the kernel has closed the id, leaving fails, with the event of the join still unread.
    until(|| member.id.set_type_of_service(0).is_err_and(|error| error.kind() == NoDevice));
    drop(member.id);
    assert!(member.channel.wait(Some(std::time::Duration::ZERO)).unwrap().is_none());
    until(|| removal.is_finished());
    fails(Context::open_named("rxeb"), NoDevice, "no such RDMA device");
}

#[test]
fn nothing_leaks() {
    let _turn = turn();
    // Alone in a process, since the test runner allocates too.
    if !rerun_behind(String::new) {
        return;
    }
    let cycle = || {
        let rig = Rig::new();
        let shared = SharedReceiveQueue::new(&rig.domain, &rig.queue(), 4, 1).unwrap();
        let (a, _b) = rig.pair_with::<Rc>(|builder| builder.shared_receive_queue(&shared));
        let window = MemoryWindow::new(&rig.expose(8, Access::BIND_WINDOW), WindowKind::Type2).unwrap();
        a.bind_window(&window, .., Access::REMOTE, 0).unwrap();
        a.post_send(Request::send(&rig.zeros(999).freeze()), 0).unwrap();
        a.post_receive(rig.zeros(8), 0).unwrap();
        let end = rig.datagram(rig.builder(), KEY);
        end.post_send(Request::send_to(b"", &rig.destination(&end.endpoint().unwrap())), 0).unwrap();
        rig.builder::<Rc>().inline_len(9999).build().unwrap_err();
        Side::listening(Service::Connection, rig.port.ip().unwrap());
    };
    let census = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let pinned = status.lines().find(|line| line.starts_with("VmPin")).unwrap().to_owned();
        (shell("rdma resource show rxe0"), pinned, std::fs::read_dir("/proc/self/fd").unwrap().count())
    };
    cycle();
    let (before, heap) = (census(), counting::live_bytes());
    seeded(20, |_| cycle());
    assert_eq!(counting::live_bytes(), heap);
    assert_eq!(census(), before);
}

#[test]
fn a_part_of_a_huge_page_is_registered_though_fork_protection_is_asked_for() {
    let _turn = turn();
    let reserved = "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages";
    if !rerun_behind(|| format!("echo 2 >{reserved}; RDMAV_FORK_SAFE=1")) {
        return drop(shell(&format!("echo 0 >{reserved}")));
    }
    let rig = Rig::new();
    let region = Region::huge_pages(&rig.domain, 3 << 20, Access::empty()).unwrap();
    region.write_at(b"huge", 5000).unwrap();
    let part =
        region.span(5000..5004).unwrap().register_at_fresh_address(&rig.domain, Access::REMOTE_READ).unwrap();
    let (a, _b) = rig.pair();
    assert_eq!(payload(run(&a, Request::read(rig.zeros(4), part.remote()))), b"huge");
    // A child gets these pages, as it does all others.
    assert!(
        !std::fs::read_to_string("/proc/self/smaps")
            .unwrap()
            .lines()
            .any(|line| line.contains(" dc ") && line.contains(" ht"))
    );
}

#[test]
fn soft_roce_names_its_largest_registration() {
    let _turn = turn();
    // Pages that are only read are all one page of zeros, so this takes no memory.
    let len = std::num::NonZeroUsize::new((1 << 30) + 4096).unwrap();
    // SAFETY: the mapping is new, and is never touched or unmapped.
    let refused = unsafe {
        use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
        let start = mmap_anonymous(None, len, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE).unwrap();
        Region::from_raw(&Rig::new().domain, start.as_ptr().cast(), len.get(), (), Access::empty())
    };
    // Older kernels have no such limit.
    if refused.is_err() || test_support::linux_series() == (6, 12) {
        fails(refused, LimitExceeded, "the device's largest registration is 1 GiB");
    }
}
