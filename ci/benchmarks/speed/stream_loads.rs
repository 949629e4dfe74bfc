//! The loads under which byte streams are compared. `ci/peers` includes this file, so all run the same loops.

use std::io;
use std::time::Instant;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::runtime::Builder;

/// A round is `turns` turns. In each, the client writes `len` bytes `writes` times, and the server then answers.
#[derive(Clone, Copy)]
pub struct Load {
    pub name: &'static str,
    pub turns: usize,
    pub writes: usize,
    pub len: usize,
    pub answer_len: usize,
}

pub const LOADS: [Load; 6] = [
    Load { name: "echo", turns: 500, writes: 1, len: 64, answer_len: 64 },
    Load::one_way("4k", 4 << 10),
    Load::one_way("16k", 16 << 10),
    Load::one_way("64k", 64 << 10),
    Load::one_way("256k", 256 << 10),
    Load::one_way("1024k", 1 << 20),
];

impl Load {
    const fn one_way(name: &'static str, len: usize) -> Self {
        Self { name, turns: 1, writes: (8 << 20) / len, len, answer_len: 1 }
    }

    pub fn named(name: &str) -> Self {
        LOADS.into_iter().find(|load| load.name == name).expect("a load has that name")
    }

    /// Reads as much at a time as the client writes, until the client goes.
    pub async fn serve(self, mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let mut bytes = vec![0; self.len];
        loop {
            for _ in 0..self.writes {
                stream.read_exact(&mut bytes).await?;
            }
            stream.write_all(&bytes[..self.answer_len]).await?;
        }
    }

    /// The nanoseconds for one write.
    pub async fn measure(self, mut stream: impl AsyncRead + AsyncWrite + Unpin) -> f64 {
        let (bytes, mut answer) = (vec![1; self.len], vec![0; self.answer_len]);
        let mut times = Rounds::default();
        while times.start_another() {
            for _ in 0..self.turns {
                for _ in 0..self.writes {
                    stream.write_all(&bytes).await.unwrap();
                }
                stream.read_exact(&mut answer).await.unwrap();
            }
        }
        assert_eq!(answer, bytes[..self.answer_len]);
        times.median() / (self.turns * self.writes) as f64
    }
}

/// Times three rounds, after two in which a connection may grow its receives.
#[derive(Default)]
pub struct Rounds {
    starts: Vec<Instant>,
}

impl Rounds {
    const WARM_UP: usize = 2;
    const TIMED: usize = 3;

    pub fn start_another(&mut self) -> bool {
        self.starts.push(Instant::now());
        self.starts.len() <= Self::WARM_UP + Self::TIMED
    }

    /// In nanoseconds.
    pub fn median(self) -> f64 {
        let mut times = Vec::from_iter(self.starts[Self::WARM_UP..].windows(2).map(|pair| pair[1] - pair[0]));
        times.sort();
        times[Self::TIMED / 2].as_nanos() as f64
    }
}

/// Runs `work` as a task of a current-thread runtime, as each end does.
pub fn as_task<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(runtime.spawn(work)).unwrap()
}
