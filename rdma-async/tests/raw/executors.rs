//! Wakers that panic or own things, and many tasks on one connection.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::{mem, thread};

use futures::future::{BoxFuture, join_all};
use futures::{FutureExt, try_join};
use rdma_async::{Access, Connection, ErrorKind, Listener, Region, Resources};

use crate::imitation::{self, needs};
use crate::stub::Stub;
use crate::support::*;

/// A waker that calls `on_wake`, and owns whatever that does.
fn waker(on_wake: impl Fn() + Send + Sync + 'static) -> Waker {
    struct Call<F>(F);
    impl<F: Fn() + Send + Sync + 'static> Wake for Call<F> {
        fn wake(self: Arc<Self>) {
            self.0();
        }
    }
    Arc::new(Call(on_wake)).into()
}

#[track_caller]
fn put_to_sleep<F: Future + ?Sized>(future: Pin<&mut F>, waker: &Waker) {
    assert!(future.poll(&mut Context::from_waker(waker)).is_pending());
}

#[test]
fn a_waker_that_panics_costs_only_its_own_task() {
    run(async {
        let panics = waker(|| panic!("a deliberate panic in a waker"));
        let (a, b) = rc_pair(&options(), &options());
        let mut first = pin!(b.recv());
        put_to_sleep(first.as_mut(), &panics);
        for text in ["one", "two"] {
            assert_eq!(&try_join!(b.recv(), a.send(text)).unwrap().0[..], text.as_bytes());
        }

        let (listener, options) = (Listener::bind((host(), 0)).await.unwrap(), options());
        let mut first = pin!(listener.accept());
        put_to_sleep(first.as_mut(), &panics);
        for _ in 0..2 {
            try_join!(listener.accept(), Connection::connect_with(listener.local_addr(), &options)).unwrap();
        }
    });
}

/// Polls with a waker that alone owns `handle`, and then with another.
#[track_caller]
fn replace_the_owning_waker<F: Future>(future: F, handle: impl Send + Sync + 'static) {
    let (mut future, handle) = (pin!(future), Arc::new(handle));
    let watch = Arc::downgrade(&handle);
    put_to_sleep(future.as_mut(), &waker(move || _ = &handle));
    assert_eq!(watch.strong_count(), 1);
    put_to_sleep(future.as_mut(), Waker::noop());
    assert_eq!(watch.strong_count(), 0);
}

#[test]
fn a_replaced_waker_may_own_the_last_handle_of_anything() {
    needs!(Immediates);
    run(async {
        let options = options().send_depth(1).receive_depth(1);
        let (a, _b) = rc_pair(&options, &options);
        a.send("fills the peer's queue").await.unwrap();
        replace_the_owning_waker(a.recv(), rc_pair(&options, &options));
        replace_the_owning_waker(a.send("posted"), rc_pair(&options, &options));
        replace_the_owning_waker(a.send("parked"), rc_pair(&options, &options));
        replace_the_owning_waker(a.count_immediates(1).unwrap().wait(1), rc_pair(&options, &options));
        // On a context of its own, the other tests raise no events.
        let quiet = Resources::open().unwrap();
        replace_the_owning_waker(futures::StreamExt::next(&mut quiet.events()), quiet.events());

        let (owner, borrower) = managed::pair(&managed::options().window(1)).await;
        let lease = async || {
            let loan = owner.lend(owner.pool().zeroed(8).unwrap(), Access::REMOTE_READ).await.unwrap();
            (loan, borrower.recv_lent().await.unwrap())
        };
        replace_the_owning_waker(borrower.recv(), lease().await);
        borrower.send("fills the window").await.unwrap();
        replace_the_owning_waker(borrower.send("waits"), lease().await);
    });
}

#[test]
fn options_serve_a_second_runtime_while_the_first_is_idle_or_gone() {
    let new_runtime = || tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
    let talk = async |options: &rdma_async::Options| {
        let (a, b) = pair(options).await;
        // The receiver sleeps before anything is sent.
        try_join!(b.recv(), a.send("")).unwrap();
        (a, b)
    };
    bounded(|| {
        let first = new_runtime();
        let given = first.block_on(async { Executor::TokioReactor.resources().open().unwrap() });
        let both = [Executor::TokioReactor.options(), options_on(&given)];
        let _kept = both.each_ref().map(|options| first.block_on(talk(options)));
        both.iter().for_each(|options| drop(new_runtime().block_on(soon(talk(options)))));
        drop(first);
        both.iter().for_each(|options| drop(new_runtime().block_on(soon(talk(options)))));
    });
}

/// Futures that are polled only when they are woken, which counts those polls.
struct Tasks<'a, T> {
    futures: Vec<Option<(BoxFuture<'a, T>, Waker)>>,
    woken: mpsc::Receiver<usize>,
    polls: usize,
}

impl<'a, T> Tasks<'a, T> {
    fn asleep(futures: impl Iterator<Item = BoxFuture<'a, T>>) -> Self {
        let (sender, woken) = mpsc::channel();
        let futures = futures.enumerate().map(|(index, future)| {
            let sender = sender.clone();
            let waker = waker(move || _ = sender.send(index));
            waker.wake_by_ref();
            Some((future, waker))
        });
        let mut tasks = Self { futures: futures.collect(), woken, polls: 0 };
        while let Ok(index) = tasks.woken.try_recv() {
            assert!(tasks.poll(index).is_none());
        }
        Self { polls: 0, ..tasks }
    }

    fn poll(&mut self, index: usize) -> Option<T> {
        let (future, waker) = self.futures[index].as_mut()?;
        self.polls += 1;
        let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(waker)) else { return None };
        self.futures[index] = None;
        Some(output)
    }

    /// Runs until one has finished, and then all that are awake.
    fn finish_some(&mut self) -> Vec<T> {
        let mut outputs = Vec::new();
        while let Some(index) = match outputs.is_empty() {
            true => Some(self.woken.recv_timeout(PATIENCE).expect("nobody was woken")),
            false => self.woken.try_recv().ok(),
        } {
            outputs.extend(self.poll(index));
        }
        outputs
    }
}

#[test]
fn a_message_does_not_wake_a_thousand_readers() {
    const MESSAGES: usize = 100;
    let (a, b) = rc_pair(&options(), &options());
    let mut tasks = Tasks::asleep((0..1000).map(|_| b.recv().boxed()));
    for number in 0..MESSAGES as u32 {
        async_io::block_on(a.send(&number.to_be_bytes()).unsignalled()).unwrap();
        let messages = tasks.finish_some();
        assert_eq!(
            Vec::from_iter(messages.into_iter().map(|message| message.unwrap().to_vec())),
            [number.to_be_bytes()]
        );
    }
    assert!(tasks.polls < 10 * MESSAGES, "{} polls", tasks.polls);
}

#[test]
fn any_number_of_forgotten_or_dropped_readers_stall_nobody() {
    let (a, b) = rc_pair(&options(), &options());
    mem::forget(Tasks::asleep((0..300).map(|_| b.recv().boxed())));
    let mut live = Tasks::asleep([b.recv().boxed()].into_iter());
    run(a.send("past the forgotten")).unwrap();
    assert_eq!(&live.finish_some().remove(0).unwrap()[..], b"past the forgotten");

    let [dropped, mut live] = [(); 2].map(|()| Tasks::asleep([b.recv().boxed()].into_iter()));
    run(a.send("passed on")).unwrap();
    dropped.woken.recv_timeout(PATIENCE).unwrap();
    drop(dropped);
    assert_eq!(&live.finish_some().remove(0).unwrap()[..], b"passed on");
}

#[test]
fn sleeping_readers_hear_once_that_a_shared_queue_has_no_memory() {
    needs!(SharedReceives);
    const READERS: usize = 100;
    let resources = Resources::builder().shared_receive_queue(4, 4096).pool_limit(16 << 10).open().unwrap();
    let options = options_on(&resources).send_depth(1);
    let idle = Vec::from_iter(
        (0..READERS).map(|_| Connection::<rdma_async::transport::Rc>::unconnected(&options).unwrap()),
    );
    let mut tasks = Tasks::asleep(idle.iter().map(|connection| connection.recv().boxed()));
    let (a, b) = rc_pair(&crate::support::options(), &options);
    let _kept = run(join_all((0..4).map(|_| async { try_join!(b.recv(), a.send("")).unwrap() })));
    let mut told = 0;
    while told < READERS {
        let errors = tasks.finish_some();
        told += errors.len();
        assert!(errors.into_iter().all(|error| error.unwrap_err().kind() == ErrorKind::OutOfResources));
    }
    // One may yield first, for the task's budget.
    assert!(tasks.polls <= READERS + 2, "{} polls", tasks.polls);
}

#[test]
fn requests_that_waited_and_first_receives_share_doorbells() {
    run(async {
        let resources = Resources::open().unwrap();
        let (stub, chains) = (Stub::new(resources.context()), Arc::new(Mutex::new([vec![], vec![]])));
        let (sends, receives) = (chains.clone(), chains.clone());
        stub.on_post_send(move |post| {
            sends.lock().unwrap()[0].push(post.requests().count());
            post.forward()
        });
        stub.on_post_receive(move |post| {
            receives.lock().unwrap()[1].push(post.requests().count());
            post.forward()
        });
        let options = options_on(&resources).send_depth(8).receive_len(64);
        let (a, b) = rc_pair(&options, &crate::support::options());
        assert_eq!(chains.lock().unwrap()[1], [32]);

        // The device's completions are held back until eight more requests wait for their room.
        stub.on_poll(|_| 0);
        let sends = Vec::from_iter((0..16).map(|_| pending(a.send(""))));
        for _ in 0..8 {
            b.recv().await.unwrap();
        }
        let polled = Mutex::new(Vec::new());
        stub.on_poll(move |poll| {
            let mut polled = polled.lock().unwrap();
            if polled.len() == 8 {
                return poll.forward();
            }
            while polled.len() < 8 {
                let count = poll.forward() as usize;
                polled.extend(poll.entries()[..count].iter().map(|entry| (entry.wr_id, entry.qp_num)));
            }
            polled.iter().enumerate().for_each(|(index, &(id, number))| poll.fill(index, id).qp_num = number);
            8
        });
        join_all(sends).await.into_iter().for_each(Result::unwrap);
        assert_eq!(chains.lock().unwrap()[0], [1, 1, 1, 1, 1, 1, 1, 1, 8]);
    });
}

#[test]
fn an_abandoned_regions_owner_is_dropped_off_the_polling_thread_and_under_no_lock() {
    needs!(Immediates);
    /// It uses the connection's queue as it goes, and says on which thread.
    struct Owner(Connection, mpsc::Sender<thread::Thread>, #[expect(dead_code)] Vec<u8>);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.0.count_immediates(0).map(drop).unwrap();
            self.1.send(thread::current()).unwrap();
        }
    }
    let (a, b) = rc_pair(&options(), &options().receive_depth(1));
    let ((sender, dropped), mut bytes) = (mpsc::channel(), vec![7; 64]);
    // SAFETY: the owner keeps the vector, and never touches it.
    let region = unsafe {
        Region::from_raw(
            a.resources().domain(),
            bytes.as_mut_ptr(),
            64,
            Owner(a.clone(), sender, bytes),
            Access::empty(),
        )
    }
    .unwrap();
    run(async {
        a.send("fills the peer's queue").await.unwrap();
        drop(pending(a.send(&region)));
        drop(region);
        assert!(dropped.try_recv().is_err(), "the device still has it");
        b.recv().await.unwrap();
        assert_eq!(&b.recv().await.unwrap()[..], [7; 64]);
        a.send("").await.unwrap();
    });
    let thread = dropped.recv_timeout(PATIENCE).unwrap();
    assert!(thread.name().unwrap().starts_with("blocking"), "{thread:?}");
}

#[test]
fn a_thread_that_polls_for_others_registers_and_queries_nothing() {
    needs!(SharedReceives, Imitation);
    let resources = Resources::builder().shared_receive_queue(4, 4096).open().unwrap();
    let (a, b) = run(pair_at(host(), &options(), &options_on(&resources)));
    let slow_calls = || ["reg_mr", "dereg_mr", "query_qp", "modify_qp"].map(imitation::thread_count);
    let before = slow_calls();
    // This thread is the reactor, for the sake of a counter, and the unread messages outgrow the pool.
    let counter = b.count_immediates(0).unwrap();
    bounded(|| resources.block_on(join_all((0..24).map(|_| a.send("unread").map(Result::unwrap)))).len());
    assert_eq!(slow_calls(), before);
    drop(counter);
}

#[test]
fn connecting_by_hand_can_leave_the_executor_free() {
    needs!(Endpoints);
    run(async {
        let ends: [Connection; 2] = [(); 2].map(|()| Connection::unconnected(&options()).unwrap());
        let before = imitation::name().map(|_| imitation::thread_count("modify_qp"));
        for (end, peer) in ends.iter().zip(ends.iter().rev()) {
            end.connect_to_async(&peer.endpoint().unwrap()).await.unwrap();
        }
        assert_eq!(imitation::name().map(|_| imitation::thread_count("modify_qp")), before);
        assert_eq!(&try_join!(ends[1].recv(), ends[0].send("hi")).unwrap().0[..], b"hi");
    });
}
