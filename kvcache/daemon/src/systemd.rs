//! Tells systemd that the daemon is ready.

use sd_notify::NotifyState::{MainPid, Ready};

/// Also names this process as the service's main one, since a takeover changes the pid.
pub(crate) fn notify_ready() {
    if let Err(error) = sd_notify::notify(&[MainPid(std::process::id()), Ready]) {
        tracing::warn!("cannot reach the service manager at NOTIFY_SOCKET: {error}");
    }
}
