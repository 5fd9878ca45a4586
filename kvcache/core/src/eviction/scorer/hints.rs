//! What users say of their contexts: that one will come back, or that it is finished.

use std::time::Duration;

use super::Scorer;
use crate::Key;
use crate::eviction::history::NodeId;

impl Scorer {
    /// Favours as much of `keys` as the history has.
    pub fn retain(&mut self, keys: &[Key], until: Duration, owner: u64, now: Duration) {
        let (path, _) = self.history.match_prefix(keys);
        let path: Vec<_> = path.into_iter().map(|id| self.history.id(id)).collect();
        self.retention.add(&path, until, owner);
        self.expire(now);
    }

    /// Marks the end of a context as finished, back to the last block that another prompt has used.
    pub fn finish(&mut self, keys: &[Key]) {
        let (path, shared) = self.history.match_prefix(keys);
        if path.last().is_none_or(|&last| shared < self.history[last].len()) {
            return;
        }
        let mut own = Vec::new();
        for &id in path.iter().rev() {
            let (node, shared) = (&self.history[id], self.history[id].shared_blocks);
            if shared == node.len() || node.children > u32::from(!own.is_empty()) {
                break;
            }
            if shared > 0 {
                self.split(id, shared);
            }
            self.history[id].features.is_finished = true;
            own.push(self.history.id(id));
            if shared > 0 {
                break;
            }
        }
        own.iter().for_each(|&node| self.window.remove(node));
        self.retention.remove(&own);
    }

    pub fn expire(&mut self, now: Duration) {
        self.retention.enforce(&self.history, self.pool_blocks.unwrap_or(usize::MAX), now);
    }

    pub fn is_retained(&self, node: NodeId) -> bool {
        self.retention.keeps(node)
    }

    pub fn is_finished(&self, node: NodeId) -> bool {
        self.history.resolve(node).is_some_and(|id| self.history[id].features.is_finished)
    }
}
