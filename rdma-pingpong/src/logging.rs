//! The libraries' `tracing` events, on standard error.

use tracing_subscriber::EnvFilter;

/// Shows the events that `RUST_LOG` selects. Without it there are none, so a failure stays one line.
pub(crate) fn start() {
    if std::env::var_os(EnvFilter::DEFAULT_ENV).is_some_and(|filter| !filter.is_empty()) {
        let logger = tracing_subscriber::fmt().with_env_filter(EnvFilter::from_default_env());
        // Reporting a failed write would panic, since the report goes to standard error too.
        logger.with_writer(std::io::stderr).with_ansi(false).log_internal_errors(false).init();
    }
}
