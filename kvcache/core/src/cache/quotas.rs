//! Quotas. A model that has reached its quota evicts its own blocks, least recently used first.

use super::{Cache, STEP_BLOCKS};
use crate::{Error, Namespace, QUOTAS_MAX};

impl Cache {
    /// Limits the DRAM of all namespaces of `model`, now and later. [`Self::reclaim`] evicts down
    /// to that.
    pub fn set_quota(&mut self, model: &str, bytes: Option<u64>) -> Result<(), Error> {
        let Some(bytes) = bytes else {
            self.quotas.remove(model);
            return Ok(());
        };
        if self.quotas.len() >= QUOTAS_MAX && !self.quotas.contains_key(model) {
            return Err(Error::TooManyQuotas);
        }
        self.quotas.insert(model.into(), bytes);
        Ok(())
    }

    /// Makes room under the namespace's quota for `blocks` more, and returns how many fit.
    pub(super) fn fit_quota(&mut self, namespace: &Namespace, blocks: usize) -> usize {
        let own = self.quotas.iter().filter(|(model, _)| namespace.is_of_model(model));
        let Some((model, &limit)) = own.min_by_key(|&(_, limit)| limit) else { return blocks };
        let (model, each) = (model.clone(), namespace.block_footprint());
        // A model that is far over a new quota must not work all of that off in one store.
        let allowed = if self.used_by(&model) > limit { STEP_BLOCKS } else { usize::MAX };
        let wanted = (blocks as u64).min(limit / each) * each;
        self.evict_down_to(&model, limit - wanted, allowed);
        blocks.min((limit.saturating_sub(self.used_by(&model)) / each) as usize)
    }

    /// Evicts up to `limit` blocks of the models that exceed their quotas, and returns how many.
    pub(super) fn enforce_quotas(&mut self, limit: usize) -> usize {
        self.quotas.clone().into_iter().fold(0, |evicted, (model, bytes)| {
            evicted + self.evict_down_to(&model, bytes, limit - evicted)
        })
    }

    fn used_by(&self, model: &str) -> u64 {
        let own = self.namespaces.of_model(model);
        own.map(|(_, usage)| usage.blocks * usage.namespace.block_footprint()).sum()
    }

    /// Evicts the model's blocks until they take at most `bytes`, or `limit` of them are gone.
    fn evict_down_to(&mut self, model: &str, bytes: u64, limit: usize) -> usize {
        let mut evicted = 0;
        while let excess @ 1.. = self.used_by(model).saturating_sub(bytes)
            && evicted < limit
            && let Some(leaf) = self.index.oldest_of(self.namespaces.of_model(model).map(|n| n.0))
        {
            let blocks = excess.div_ceil(self.footprint_of(&[leaf])) as usize;
            let last_used = self.index.get(leaf).last_used;
            let is_as_old = |used| used == last_used;
            evicted += self.remove_with_prefix(leaf, blocks.min(limit - evicted), is_as_old);
        }
        self.counters.evicted_blocks += evicted as u64;
        evicted
    }
}
