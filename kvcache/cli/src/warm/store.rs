//! Gets one prompt into the daemon through the engine, and pins it.

use std::thread;
use std::time::{Duration, Instant};

use kvcache_proto::v1;
use serde_json::json;

use super::shared_prefix::SharedPrefix;
use super::target::Target;
use crate::admin;
use crate::endpoint::Endpoint;
use crate::flags::ClientFlags;

/// A full pool may decline a prompt at first, and ranks it higher each time that it comes back.
const ATTEMPTS: usize = 4;
/// Stores end after the reply, so the daemon gets this long to gain another block.
const STORE_WAIT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Warmer<'a> {
    pub endpoint: &'a Endpoint,
    pub daemon: &'a ClientFlags,
    pub salt: Option<&'a str>,
}

impl Warmer<'_> {
    /// Returns the target, and how many of its tokens the daemon has.
    pub fn store(&self, prefix: &SharedPrefix) -> anyhow::Result<(Target, usize)> {
        // For a request of the prefill phase, a full pool neither puts off the store of blocks that
        // vLLM has too, nor evicts them first.
        let mut fields = json!({ "kv_transfer_params": { "kvcache_phase": "prefill" } });
        if let Some(salt) = self.salt.filter(|salt| !salt.is_empty()) {
            fields["cache_salt"] = json!(salt);
        }
        let (mut target, mut stored) = (self.target(prefix)?, 0);
        for _ in 0..ATTEMPTS {
            // A recurrent model saves its state at the last block boundary of a prompt.
            self.endpoint.prefill(prefix.prompt_for(target.keys.tokens), fields.clone())?;
            (target, stored) = self.wait_for_stores(prefix)?;
            if stored == target.keys.tokens {
                break;
            }
        }
        Ok((target, stored))
    }

    /// Returns how many of the target's tokens are pinned.
    pub fn pin(&self, target: &Target, time: Duration) -> anyhow::Result<usize> {
        let request =
            v1::PinRequest { prefixes: target.keys.prefixes(), seconds: time.as_secs_f64() };
        Ok(target.tokens_in(&admin::call(self.daemon, async |mut rpc| rpc.pin(request).await)?))
    }

    pub fn target(&self, prefix: &SharedPrefix) -> anyhow::Result<Target> {
        Target::new(&admin::models(self.daemon)?, &self.endpoint.model, prefix.tokens(), self.salt)
    }

    fn wait_for_stores(&self, prefix: &SharedPrefix) -> anyhow::Result<(Target, usize)> {
        let (mut most, mut grew_at) = (0, Instant::now());
        loop {
            thread::sleep(POLL_INTERVAL);
            // The daemon learns of a model's windows and states only when the first are stored.
            let target = self.target(prefix)?;
            let request = v1::PrefetchRequest { prefixes: target.keys.prefixes() };
            let reply = admin::call(self.daemon, async |mut rpc| rpc.prefetch(request).await)?;
            let (stored, blocks) = (target.tokens_in(&reply), reply.blocks.iter().sum());
            if blocks > most {
                (most, grew_at) = (blocks, Instant::now());
            }
            if stored == target.keys.tokens || grew_at.elapsed() > STORE_WAIT {
                return Ok((target, stored));
            }
        }
    }
}
