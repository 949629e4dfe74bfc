//! Runs the Rust in the README and the manual as doc tests. `ci/quick` checks that no page is missing.

macro_rules! pages {
    ($($name:ident $path:literal)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}

pages! {
    readme "README.md"
    asynchrony "docs/async.md"
    existing_programs "docs/existing-programs.md"
    extended_verbs "docs/extended-verbs.md"
    iwarp "docs/iwarp.md"
    managed "docs/managed.md"
    own_memory "docs/own-memory.md"
    production "docs/production.md"
    queue_pair_states "docs/queue-pair-states.md"
    rails "docs/rails.md"
    safety "docs/safety.md"
    sim "docs/sim.md"
    thread_per_core "docs/thread-per-core.md"
    traffic_classes "docs/traffic-classes.md"
    tutorial "docs/tutorial.md"
}
