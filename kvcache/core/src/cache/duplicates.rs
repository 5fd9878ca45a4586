//! Duplicates: blocks that an engine's own cache has too. A full pool evicts these first.
//!
//! An engine says which prompts it has, and which it will soon evict. It then stores again what the
//! pool has dropped of those. None of this affects what a hit returns: a wrong claim costs hits.

use super::Cache;
use crate::ids::{BlockId, ClientId, EngineId, NO_ENGINE};
use crate::{Key, Namespace};

/// A block keeps its whole prefix in the pool. So branches are evicted along with a duplicate
/// prefix if that is this many times as long as they are, like old questions about a document.
const PREFIX_TO_BRANCH_RATIO: usize = 8;
/// The pool counts as full when less than this fraction of it is free.
const FULL_DIVISOR: u64 = 64;

impl Cache {
    /// Notes that the client's engine has these blocks, which are the start of a prompt.
    pub fn mark_duplicates(&mut self, client: ClientId, keys: &[Key]) {
        let Some((blocks, tip)) = self.index.longest_prefix(keys, |_| true) else { return };
        let engine = *self.engines.entry(client).or_insert_with(|| self.index.add_engine());
        let mut spare_blocks = blocks / PREFIX_TO_BRANCH_RATIO;
        let (mut child, mut branches) = (None, Vec::new());
        for (depth, id) in self.index.run(tip, blocks).into_iter().enumerate().rev() {
            self.index.set_engine(id, engine);
            // A branch near the start keeps only that start in the pool.
            spare_blocks = spare_blocks.min((depth + 1) / PREFIX_TO_BRANCH_RATIO);
            if self.collect_branches(id, child.replace(id), &mut spare_blocks, &mut branches) {
                branches.iter().for_each(|&branch| self.index.set_engine(branch, engine));
            }
            branches.clear();
        }
    }

    /// Notes that the client's engine will soon evict the last `blocks` of a prompt. Returns how
    /// many leading `keys` are hits. Those count as just used. A finished context is not wanted
    /// back, so all of its keys count as hits.
    pub fn unmark_duplicates(&mut self, client: ClientId, keys: &[Key], blocks: usize) -> usize {
        if self.scorer.is_finished(self.scorer.node_of_last(keys)) {
            return keys.len();
        }
        let Some((found, tip)) = self.index.longest_prefix(keys, |_| true) else { return 0 };
        let engine = self.engines.get(&client).copied();
        for id in self.index.run(tip, blocks.saturating_sub(keys.len() - found)) {
            if Some(self.index.get(id).engine) == engine {
                self.index.set_engine(id, NO_ENGINE);
            }
        }
        self.index.touch(tip);
        self.leading_hits(keys)
    }

    /// Notes that the client's engine no longer has any of the blocks that it had.
    pub fn forget_duplicates(&mut self, client: ClientId) {
        self.engines.remove(&client).inspect(|&engine| self.index.remove_engine(engine));
    }

    /// Whether the pool would drop what it lacks of this prompt again, as long as an engine has it.
    pub fn would_drop_duplicates(&self, namespace: &Namespace, keys: &[Key]) -> bool {
        let hit = self.leading_hits(keys);
        let missing = namespace.block_footprint().saturating_mul((keys.len() - hit) as u64);
        let first_missing = || self.scorer.node_of_last(&keys[..keys.len().min(hit + 1)]);
        self.allocator.free_bytes() < missing.max(self.pool_bytes() / FULL_DIVISOR)
            && !self.scorer.keeps_duplicates(first_missing())
    }

    /// The engine for `blocks` new blocks after `base`: its own, if they are a short branch.
    pub(super) fn engine_of_branch(&self, base: Option<BlockId>, blocks: usize) -> EngineId {
        let is_long = |&base: &BlockId| {
            self.index.is_duplicate(base)
                && self.index.ancestry(base).nth(blocks * PREFIX_TO_BRANCH_RATIO).is_some()
        };
        base.filter(is_long).map_or(NO_ENGINE, |base| self.index.get(base).engine)
    }

    /// Lists the blocks below `parent` that are not duplicates, apart from those below `except`.
    /// Returns false if that takes more than `spare_blocks`, which it counts down.
    fn collect_branches(
        &self,
        parent: BlockId,
        except: Option<BlockId>,
        spare_blocks: &mut usize,
        found: &mut Vec<BlockId>,
    ) -> bool {
        let (mut next, mut expanded) = (Some(parent), 0);
        while let Some(id) = next {
            for child in self.index.children(id).filter(|&child| Some(child) != except) {
                let Some(left) = spare_blocks.checked_sub(1) else { return false };
                *spare_blocks = left;
                if !self.index.is_duplicate(child) {
                    found.push(child);
                }
            }
            (next, expanded) = (found.get(expanded).copied(), expanded + 1);
        }
        true
    }
}
