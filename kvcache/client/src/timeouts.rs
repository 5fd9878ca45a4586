//! How long the client waits for the daemon.

use std::time::Duration;

/// A call that gets no answer in this time ends the session.
pub const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// A long job takes the daemon longer and saves more prefill, so its calls get this much more time
/// for each token. That is a twentieth of what a fast engine needs to compute a token.
pub const TIMEOUT_PER_TOKEN: Duration = Duration::from_nanos(500);
/// How long an engine's store may keep its pages while it waits for lower tiers, and how long an
/// engine's load may go without a new block.
pub const ENGINE_TIER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long any other caller's job may go without progress.
pub const TIER_TIMEOUT: Duration = Duration::from_secs(30);
