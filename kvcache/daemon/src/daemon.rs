//! Everything that a running daemon owns, and hands to its successor in a takeover.

use std::sync::Arc;

use kvcache_core::ByteSize;

use crate::observe::http::Http;
use crate::sockets::Sockets;
use crate::state::State;

/// A daemon that has its sockets and the start of its pool. Dropping it removes the sockets.
#[derive(Debug)]
pub struct Daemon {
    pub(crate) state: Arc<State>,
    pub(crate) sockets: Sockets,
    pub(crate) http: Option<Http>,
    /// The size to give a pool that was taken over, once the daemon serves.
    pub(crate) new_size: Option<ByteSize>,
}
