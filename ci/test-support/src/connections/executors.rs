//! Running one test under each executor and reactor.

use std::thread;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::BoxFuture;
use rdma_async::{Options, Resources, ResourcesBuilder};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Executor {
    Futures,
    AsyncIo,
    Smol,
    Tokio,
    /// tokio, which also watches the completion channel.
    TokioReactor,
}

impl Executor {
    pub const ALL: &[Self] = &[Self::Futures, Self::AsyncIo, Self::Smol, Self::Tokio, Self::TokioReactor];

    /// Runs a test as a task, and fails if it hangs.
    pub fn run(self, test: impl Future<Output = ()> + Send + 'static) {
        let test = super::within(super::limit(), test);
        super::bounded(|| match self {
            Self::Futures => futures::executor::block_on(test),
            Self::AsyncIo => async_io::block_on(test),
            Self::Smol => smol::block_on(smol::spawn(test)),
            _ => {
                let runtime =
                    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_io().build();
                runtime.unwrap().block_on(async { tokio::spawn(test).await.unwrap() })
            }
        })
    }

    /// Starts a task, on a thread where the executor has no tasks of its own.
    pub fn spawn<T: Send + 'static>(
        self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> BoxFuture<'static, T> {
        let (sender, receiver) = oneshot::channel();
        let task = task.map(|output| drop(sender.send(output)));
        match self {
            Self::Futures => drop(thread::spawn(|| futures::executor::block_on(task))),
            Self::AsyncIo => drop(thread::spawn(|| async_io::block_on(task))),
            Self::Smol => smol::spawn(task).detach(),
            _ => drop(tokio::spawn(task)),
        }
        receiver.map(|output| output.expect("the task panicked")).boxed()
    }

    /// Settings with its reactor.
    pub fn resources(self) -> ResourcesBuilder {
        if self == Self::TokioReactor {
            return Resources::builder().reactor(rdma_async::Reactor::Tokio);
        }
        Resources::builder()
    }

    /// Options with its reactor.
    pub fn options(self) -> Options {
        super::options().resources_from(self.resources())
    }
}

/// Makes a test for each executor from each `async fn name(executor: Executor)`.
#[macro_export]
macro_rules! on_every_executor {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            $crate::on_every_executor!(@ $name: futures Futures, async_io AsyncIo, smol Smol, tokio Tokio, tokio_reactor TokioReactor);
        }
    )*};
    (@ $name:ident: $($test:ident $executor:ident),*) => {$(
        #[test]
        fn $test() {
            let executor = $crate::connections::Executor::$executor;
            executor.run(super::$name(executor));
        }
    )*};
}
