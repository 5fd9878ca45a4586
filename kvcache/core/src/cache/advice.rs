//! What callers can learn from eviction's history, and what they can tell it.

use std::time::Duration;

use super::Cache;
use crate::{Key, Namespace, Recollection};

impl Cache {
    /// What is remembered of a prompt. Call it before the prompt's lookup, which is remembered too.
    pub fn recall(&self, namespace: &Namespace, keys: &[Key]) -> Recollection {
        self.scorer.recall(keys, self.cleared_at.get(&namespace.digest).copied())
    }

    /// Notes that the lookup of a prompt found these leading blocks, in whichever tier.
    pub fn note_hit(&mut self, keys: &[Key]) {
        self.scorer.note_hit(keys);
    }

    /// Has a context that was looked up evicted last for a `time`, or first if that is zero.
    /// Contexts with the same `owner` compete with each other before they displace another's.
    pub fn retain(&mut self, keys: &[Key], time: Duration, owner: u64, now: Duration) {
        if time.is_zero() {
            self.scorer.finish(keys);
        } else {
            self.scorer.retain(keys, now + time, owner, now);
        }
        if let Some((found, tip)) = self.index.longest_prefix(keys, |_| true) {
            self.index.get_mut(tip).history_node = self.scorer.node_of_last(&keys[..found]);
            self.index.rank_again(tip, &self.scorer);
        }
    }

    /// Notes that the operator has cleared the namespace from every tier.
    pub fn note_cleared(&mut self, digest: Key) {
        if self.cleared_at.len() >= crate::NAMESPACES_MAX {
            self.cleared_at.clear();
        }
        self.cleared_at.insert(digest, self.scorer.tick());
    }
}
