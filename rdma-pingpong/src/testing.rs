//! The seed and scale of randomised tests.

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// Runs `case` many times.
pub(crate) fn fuzz(mut case: impl FnMut(&mut fastrand::Rng)) {
    let seed = setting("RDMA_TEST_SEED", 1);
    println!("RDMA_TEST_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..5000 * setting("RDMA_TEST_SCALE", 1) {
        case(&mut random);
    }
}

/// Changes up to three bytes, often to ones that are nearly right.
pub(crate) fn damage(random: &mut fastrand::Rng, bytes: &mut [u8]) {
    for _ in 0..random.usize(1..=3) {
        let choices = [random.u8(..), random.u8(..8), random.choice(*b"+-: \n09afAFxX.K").unwrap()];
        bytes[random.usize(..bytes.len())] = random.choice(choices).unwrap();
    }
}
