//! Clearing. A block stops being a hit at once, and its space is freed when its last copy ends.

use super::Cache;
use crate::Namespace;
use crate::ids::BlockId;
use crate::index::Block;

impl Cache {
    /// Drops the blocks and pins of the namespaces that pass `is_chosen`, and counts those blocks.
    pub fn clear(&mut self, is_chosen: impl Fn(&Namespace) -> bool) -> u64 {
        let chosen = self.namespaces.iter().filter(|(_, usage)| is_chosen(&usage.namespace));
        let chosen: Vec<_> = chosen.map(|(id, _)| id).collect();
        let is_cleared =
            |block: &Block| !block.is_hidden && chosen.binary_search(&block.namespace).is_ok();
        let blocks = self.index.iter().filter(|(_, block)| is_cleared(block));
        let blocks: Vec<_> = blocks.map(|(id, _)| id).collect();
        for &id in &blocks {
            self.note_change(id, false);
            self.hide(id);
        }
        self.unpin_hidden();
        self.sweep_hidden();
        blocks.len() as u64
    }

    /// Makes the block impossible to find, and has it removed once its last reference has gone.
    pub(super) fn hide(&mut self, id: BlockId) {
        if !self.index.get(id).is_hidden {
            self.index.hide(id);
            self.hidden.push(id);
        }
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
