//! Making ids and finding devices on another thread, for a caller that is on a simulated host.

/// Wraps `work` so that it runs on the caller's simulated host, whichever thread calls it. With a real device it adds nothing.
pub fn on_callers_host<R>(work: impl FnOnce() -> R) -> impl FnOnce() -> R {
    #[cfg(feature = "sim")]
    let work = {
        let host = crate::sys::is_simulated().then(crate::sys::sim::current_host).and_then(Result::ok);
        move || match host {
            Some(host) => host.enter(work),
            None => work(),
        }
    };
    work
}
