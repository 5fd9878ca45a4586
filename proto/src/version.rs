//! Which clients and daemons work together.

use crate::v1::StatusResponse;

/// This rises only with a change that a client of the previous version would misread.
pub const PROTOCOL_VERSION: u32 = 1;
/// This rises whenever the protocol gains something that our own client needs.
pub const PROTOCOL_REVISION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum VersionMismatch {
    #[error(
        "protocol mismatch: the client speaks version {client} and the daemon version {daemon}; \
         install the same kvcache release on both sides"
    )]
    Protocol { client: u32, daemon: u32 },
    #[error(
        "the daemon is older than this client: upgrade it with `kvcache serve --takeover`, which \
         keeps its blocks"
    )]
    OlderDaemon,
}

/// A client works with a daemon of its own release or a later one.
pub fn check_daemon_version(daemon: &StatusResponse) -> Result<(), VersionMismatch> {
    if daemon.protocol_version != PROTOCOL_VERSION {
        Err(VersionMismatch::Protocol { client: PROTOCOL_VERSION, daemon: daemon.protocol_version })
    } else if daemon.protocol_revision < PROTOCOL_REVISION {
        Err(VersionMismatch::OlderDaemon)
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_accepts_only_its_own_version_at_its_revision_or_a_later_one() {
        let check = |protocol_version, protocol_revision| {
            let status =
                StatusResponse { protocol_version, protocol_revision, ..Default::default() };
            check_daemon_version(&status).map_err(|error| error.to_string())
        };
        assert_eq!(check(PROTOCOL_VERSION, PROTOCOL_REVISION), Ok(()));
        assert_eq!(check(PROTOCOL_VERSION, PROTOCOL_REVISION + 1), Ok(()));
        assert!(check(PROTOCOL_VERSION, 0).unwrap_err().contains("is older than"));
        assert!(check(9, PROTOCOL_REVISION).unwrap_err().contains("the daemon version 9"));
    }
}
