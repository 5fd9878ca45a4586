//! Clearing. A namespace's blocks stop being hits at once, and are then removed step by step.

use super::Cache;
use crate::Namespace;
use crate::ids::BlockId;

impl Cache {
    /// Drops the blocks and pins of the namespaces that pass `is_chosen`, and counts those blocks.
    /// [`Self::reclaim`] frees their space.
    pub fn clear(&mut self, is_chosen: impl Fn(&Namespace) -> bool) -> u64 {
        let chosen = self.namespaces.live().filter(|(_, usage)| is_chosen(&usage.namespace));
        let chosen: Vec<_> = chosen.map(|(id, usage)| (id, usage.blocks)).collect();
        for &(id, _) in &chosen {
            self.namespaces.unlist(id);
            self.index.hide_namespace(id);
        }
        self.unpin_hidden();
        chosen.iter().map(|(_, blocks)| blocks).sum()
    }

    /// Makes the block impossible to find, and has it removed once its last reference has gone.
    pub(super) fn hide(&mut self, id: BlockId) {
        if !self.index.get(id).is_hidden {
            self.index.hide(id);
            self.hidden.push(id);
        }
    }

    /// Removes up to `limit` blocks of cleared namespaces, and returns how many.
    pub(super) fn remove_cleared(&mut self, limit: usize) -> usize {
        let mut removed = 0;
        while removed < limit
            && let Some(leaf) = self.index.cleared_leaf()
        {
            removed += self.remove_with_prefix(leaf, limit - removed, |_| true);
        }
        removed
    }

    pub(super) fn sweep_hidden(&mut self) {
        let mut hidden = std::mem::take(&mut self.hidden);
        // Eviction may have removed a hidden block, and its id may now be another block's.
        let is_left = |cache: &Self, id| cache.index.try_get(id).is_some_and(|b| b.is_hidden);
        for &id in &hidden {
            if is_left(self, id) {
                self.remove_while(id, |block| block.is_hidden && block.ref_count() == 0);
            }
        }
        hidden.retain(|&id| is_left(self, id));
        hidden.shrink_to_fit();
        self.hidden = hidden;
    }
}
