//! The connector and the daemon: what they find, load and store, and how long the links take.

use kvcache_core::{Key, LeaseId};

use super::Scenario;
use crate::pool::Pool;
use crate::{BLOCK_TOKENS, Setting};

/// As the connector does, it gives up on a request after so many stores that fell short.
const STORE_ATTEMPTS: u32 = 3;

/// How far one request's blocks have been stored in one tier.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stored {
    blocks: usize,
    failures: u32,
}

/// For DRAM and for disk.
pub(super) type Progress = [Stored; 2];

#[derive(Debug, Default)]
pub(super) struct Transfer {
    pub done_at: f64,
    /// From HBM, DRAM and disk.
    pub blocks: [usize; 3],
    lease: Option<LeaseId>,
}

pub(super) struct Offload<'a> {
    scenario: &'a Scenario,
    dram: Pool,
    disk: Option<Pool>,
    link_free_at: f64,
    /// The time for which each GPU's link has carried loads, and stores.
    pub load_seconds: f64,
    pub store_seconds: f64,
}

impl<'a> Offload<'a> {
    /// `None` for vLLM alone.
    pub fn new(scenario: &'a Scenario, setting: &Setting) -> Option<Self> {
        let pool = |tokens, hbm_tokens| Pool::new(scenario.policy, tokens, hbm_tokens);
        (setting.dram_bytes > 0).then(|| Self {
            scenario,
            dram: pool(setting.dram_tokens, setting.hbm_tokens),
            disk: (setting.disk_bytes > 0).then(|| pool(setting.disk_tokens, 0)),
            link_free_at: 0.0,
            load_seconds: 0.0,
            store_seconds: 0.0,
        })
    }

    pub fn restart_counts(&mut self) {
        (self.load_seconds, self.store_seconds) = (0.0, 0.0);
    }

    pub fn announce(&mut self, keys: &[Key], now: f64) -> Progress {
        let stored = |pool: &mut Pool| Stored { blocks: pool.lookup(keys, now), failures: 0 };
        [stored(&mut self.dram), self.disk.as_mut().map(stored).unwrap_or_default()]
    }

    /// Starts to load what it has of `keys[from..to]`, if that is anything.
    pub fn load(
        &mut self,
        keys: &[Key],
        from: usize,
        to: usize,
        progress: &mut Progress,
        now: f64,
    ) -> Option<Transfer> {
        let Scenario { model, speeds, .. } = self.scenario;
        progress[0].blocks = self.dram.lookup_again(keys, now);
        progress[1].blocks = self.disk.as_mut().map_or(0, |disk| disk.lookup_again(keys, now));
        let load = self.dram.begin_load(&keys[from..progress[0].blocks.clamp(from, to)]);
        let disk_blocks = progress[1].blocks.min(to).saturating_sub(from + load.blocks);
        let blocks = [load.hbm_blocks, load.blocks - load.hbm_blocks, disk_blocks];
        let all = load.blocks + disk_blocks;
        if all == 0 {
            return None;
        }
        let block_bytes = model.request_bytes_per_gpu(all as u64 * BLOCK_TOKENS) / all as f64;
        let seconds = |blocks: usize, gbps: f64| blocks as f64 * block_bytes / (gbps * 1e9);
        let copies =
            model.kv_bytes_per_token.max(1) as f64 / model.kv_bytes_per_token_per_gpu.max(1) as f64;
        let on_link = seconds(all - load.hbm_blocks, speeds.link.gbps);
        let on_disk = seconds(disk_blocks, speeds.disk_gbps) * copies;
        self.load_seconds += on_link;
        self.link_free_at = self.link_free_at.max(now)
            + seconds(load.hbm_blocks, speeds.link.hbm_gbps)
            + on_link.max(on_disk);
        Some(Transfer {
            done_at: self.link_free_at + speeds.link.per_load,
            blocks,
            lease: load.lease,
        })
    }

    pub fn finish(&mut self, transfer: &Transfer) {
        self.dram.finish(transfer.lease);
    }

    /// Stores what is missing of the leading blocks `computed`.
    pub fn store(&mut self, computed: &[Key], progress: &mut Progress, now: f64) {
        let written = store_in(&mut self.dram, computed, &mut progress[0], now);
        self.disk.as_mut().map(|disk| store_in(disk, computed, &mut progress[1], now));
        let Scenario { model, speeds, .. } = self.scenario;
        let bytes =
            (written as u64 * BLOCK_TOKENS) as f64 * model.kv_bytes_per_token_per_gpu as f64;
        self.store_seconds += bytes / (speeds.link.gbps * 1e9);
    }
}

fn store_in(pool: &mut Pool, computed: &[Key], stored: &mut Stored, now: f64) -> usize {
    if stored.blocks >= computed.len() || stored.failures >= STORE_ATTEMPTS {
        return 0;
    }
    let (held, written) = pool.store(computed, stored.blocks, now);
    stored.blocks = held;
    if held < computed.len() {
        *stored = Stored { blocks: 0, failures: stored.failures + 1 };
    }
    written
}
