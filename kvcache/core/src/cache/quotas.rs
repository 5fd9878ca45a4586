//! Quotas. A model that has reached its quota evicts its own blocks, least recently used first.

use super::Cache;
use crate::{Error, Namespace, QUOTAS_MAX};

impl Cache {
    /// Limits the DRAM of all namespaces of `model`, now and later, and evicts down to that.
    pub fn set_quota(&mut self, model: &str, bytes: Option<u64>) -> Result<(), Error> {
        let Some(bytes) = bytes else {
            self.quotas.remove(model);
            return Ok(());
        };
        if self.quotas.len() >= QUOTAS_MAX && !self.quotas.contains_key(model) {
            return Err(Error::TooManyQuotas);
        }
        self.index.sort_by_namespace();
        self.quotas.insert(model.into(), bytes);
        self.evict_down_to(model, bytes);
        Ok(())
    }

    /// Makes room under the namespace's quota for `blocks` more, and returns how many fit.
    pub(super) fn fit_quota(&mut self, namespace: &Namespace, blocks: usize) -> usize {
        let own = self.quotas.iter().filter(|(model, _)| namespace.is_of_model(model));
        let Some((model, &limit)) = own.min_by_key(|&(_, limit)| limit) else { return blocks };
        let (model, each) = (model.clone(), namespace.block_footprint());
        let wanted = (blocks as u64).min(limit / each) * each;
        let used = self.evict_down_to(&model, limit - wanted);
        blocks.min((limit.saturating_sub(used) / each) as usize)
    }

    /// Evicts the model's blocks until they take at most `bytes`. Returns the bytes that remain.
    fn evict_down_to(&mut self, model: &str, bytes: u64) -> u64 {
        loop {
            let own = || self.namespaces.iter().filter(|(_, u)| u.namespace.is_of_model(model));
            let used = own().map(|(_, u)| u.blocks * u.namespace.block_footprint()).sum();
            let oldest = self.index.oldest_of(own().map(|(id, _)| id));
            let Some(victim) = oldest.filter(|_| used > bytes) else { return used };
            self.index.add_ref(victim);
            self.remove_block(victim).parent.inspect(|&parent| self.index.release(parent));
            self.counters.evicted_blocks += 1;
        }
    }
}
