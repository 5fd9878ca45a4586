//! Records lookups and stores in the history, trains the model on them, and scores blocks.

mod hints;
mod recall;

use std::time::Duration;

pub use self::recall::Recollection;
use super::duel::{Duel, Ranker, SizeEstimate};
use super::features::{Features, OpenSample, PromptFeatures, Role};
use super::hazard::{HazardModel, SAMPLES_MAX};
use super::history::{History, NodeId, NodeIndex};
use super::popularity::Popularity;
use super::ranking::Score;
use super::retention::Retention;
use super::window::Window;
use crate::{Key, Policy};

/// The unit of time. Each lookup advances the clock by at least one tick, so that a burst, or a
/// trace without timestamps, still has an order.
const TICK: Duration = Duration::from_millis(25);
/// Other sizes of pool to estimate the hit rate for, as multiples of the real size.
const OTHER_SCALES: [f64; 3] = [0.5, 2.0, 4.0];
/// The history must hold more blocks than the largest ghost cache does. The minimums let it see
/// reuse that comes long after a small pool has evicted the block.
const HISTORY_IN_POOLS: usize = 6;
const HISTORY_BLOCKS_MIN: usize = 1 << 20;
const POOL_BLOCKS_PER_NODE: usize = 4;
const HISTORY_NODES_MIN: usize = 1 << 15;
/// How many prompts LRU stays in charge for, after one that the history could not record.
const LRU_FALLBACK_PROMPTS: u32 = 4096;
/// A new prompt is admitted whatever its score if it takes at most this fraction of the pool. A
/// larger one would displace too many blocks that are more likely to hit.
const NEW_PROMPT_DIVISOR: usize = 8;
/// After the pool has shrunk, the history follows it over many lookups.
const TRIMMED_AT_ONCE: usize = 128;

#[derive(Debug)]
pub(crate) struct Scorer {
    policy: Policy,
    history: History,
    hazard: HazardModel,
    window: Window,
    retention: Retention,
    lookups: u64,
    /// One duel for each simulated size of pool. The first has the real pool's size.
    duels: Vec<Duel>,
    /// `None` until a store has shown how large a block is.
    pool_blocks: Option<usize>,
    /// While this is above zero, the pool may hold live blocks that the history does not know.
    lru_prompts_left: u32,
    /// The present time, in ticks.
    now: u64,
    random: fastrand::Rng,
}

impl Scorer {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            history: History::default(),
            hazard: HazardModel::default(),
            window: Window::default(),
            retention: Retention::default(),
            lookups: 0,
            duels: vec![Duel::new(policy, 1.0)],
            pool_blocks: None,
            lru_prompts_left: 0,
            now: 0,
            random: fastrand::Rng::with_seed(0),
        }
    }

    pub fn estimate_other_sizes(&mut self) {
        self.duels.truncate(1);
        self.duels.extend(OTHER_SCALES.map(|scale| Duel::new(self.policy, scale)));
    }

    pub fn policy(&self) -> Policy {
        self.policy
    }

    /// The policy that the real pool should evict by at present.
    pub fn leader(&self) -> Policy {
        if self.lru_prompts_left > 0 { Policy::Lru } else { self.duels[0].leader() }
    }

    /// Puts LRU in charge for a while. Call this when the pool gets blocks that the history cannot
    /// record: they score zero, so the learned order would always evict them first.
    pub fn fall_back_to_lru(&mut self) {
        self.lru_prompts_left = LRU_FALLBACK_PROMPTS;
    }

    /// The estimates for each simulated size of pool, smallest first.
    pub fn estimates(&self) -> Vec<SizeEstimate> {
        let mut estimates: Vec<_> = self.duels.iter().map(|duel| duel.estimate).collect();
        estimates.sort_by(|a, b| a.scale.total_cmp(&b.scale));
        estimates
    }

    pub fn remembered_blocks(&self) -> usize {
        self.history.block_count()
    }

    pub fn set_pool_blocks(&mut self, blocks: usize) {
        self.pool_blocks = Some(blocks);
    }

    /// The score of a node's blocks. It is zero once the history has dropped the node.
    pub fn score(&self, node: NodeId) -> Score {
        if self.is_retained(node) {
            return Score::RETAINED;
        }
        if self.is_finished(node) {
            return Score::default();
        }
        let blocks_max = self.pool_blocks.unwrap_or(0) / NEW_PROMPT_DIVISOR;
        if self.window.blocks_of(node).is_some_and(|blocks| blocks <= blocks_max) {
            return Score::MAX;
        }
        let ranker = Ranker { history: &self.history, hazard: &self.hazard, now: self.now };
        self.history.resolve(node).map_or(Score::default(), |id| ranker.rank(self.policy, id).score)
    }

    /// Whether the node's blocks should stay in the pool even while an engine has them too, for
    /// the sake of other engines, and of this one after a restart.
    pub fn keeps_duplicates(&self, node: NodeId) -> bool {
        let is_popular = |id: NodeIndex| {
            let pool_blocks = self.pool_blocks.unwrap_or(0);
            self.history[id].features.popularity.is_high(self.lookups, pool_blocks)
        };
        self.is_retained(node)
            || self.window.blocks_of(node).is_some()
            || self.history.resolve(node).is_some_and(is_popular)
    }

    /// The highest score that a store of this node's blocks may evict. Blocks that no lookup asked
    /// for have no prediction, so they are always admitted, as under LRU.
    pub fn admission_score(&self, node: NodeId) -> Score {
        let role = self.history.resolve(node).map(|id| self.history[id].features.role);
        if role.unwrap_or_default() == Role::StoredOnly || self.is_retained(node) {
            Score::MAX
        } else {
            self.score(node)
        }
    }

    /// The node that holds the last of `keys`, which must be a prefix of the prompt just observed.
    pub fn node_of_last(&self, keys: &[Key]) -> NodeId {
        let (path, _) = self.history.match_prefix(keys);
        path.last().map_or(NodeId::default(), |&id| self.history.id(id))
    }

    /// The node that holds the block before `key`, given the `node` that holds `key` itself.
    pub fn node_before(&self, node: NodeId, key: &Key) -> Option<NodeId> {
        let own = &self.history[self.history.resolve(node)?];
        if own.starts_with(key) { Some(self.history.id(own.parent?)) } else { Some(node) }
    }

    /// Records a lookup: updates the history, the model and the ghost caches.
    pub fn observe(&mut self, keys: &[Key], time: Duration) {
        if keys.is_empty() || !self.is_needed() {
            return;
        }
        self.lru_prompts_left = self.lru_prompts_left.saturating_sub(1);
        self.lookups += 1;
        self.now = (self.now + 1).max((time.as_millis() / TICK.as_millis()) as u64);
        let (mut path, shared) = self.history.match_prefix(keys);
        if let Some(last) = path.last_mut().filter(|last| shared < self.history[**last].len()) {
            *last = self.split(*last, shared);
        }
        let known: usize = path.iter().map(|&id| self.history[id].len()).sum();
        let prompt = PromptFeatures {
            new_blocks: (keys.len() - known) as u32,
            blocks: keys.len() as u32,
            ..self.next_turn(path.last().copied(), known < keys.len())
        };
        let reused = path.len();
        if let Some(last) = path.last().map(|&id| &mut self.history[id]) {
            // Only a prompt that goes on after a reply is surely that context's own next turn.
            if known == keys.len() || !last.ends_in_reply {
                last.shared_blocks = last.len();
            }
        }
        if known < keys.len() {
            path.push(self.history.add(path.last().copied(), &keys[known..], self.now));
        }
        let pool = self.pool_blocks.unwrap_or(usize::MAX);
        self.duels.iter_mut().for_each(|duel| duel.access(&self.history, &path, keys.len(), pool));

        let (reused, new) = (self.reuse(&path[..reused], prompt), &path[reused..]);
        for &id in new {
            self.history[id].features = Features {
                role: Role::New,
                prompt,
                sample: None,
                popularity: Popularity::default().after_use(self.lookups, keys.len()),
                awaits_window: prompt.turn == 0 || 2 * known <= keys.len(),
                is_finished: false,
            };
        }
        if self.should_sample() {
            self.sample_one_of(&reused);
            self.sample_one_of(new);
        }
        if self.policy == Policy::Learned {
            self.hazard.train_step(self.now);
        }
        let ranker = Ranker { history: &self.history, hazard: &self.hazard, now: self.now };
        if let Some(&last) = new.last().or(reused.last()) {
            self.duels.iter_mut().for_each(|duel| duel.evict(ranker, last, pool));
        }
        self.trim_history();
    }

    /// The node of each of `keys`, which are being stored after the block `parent`. Keys that no
    /// lookup asked for, such as those of generated tokens, are added to the history.
    pub fn record_store(&mut self, parent: Option<(NodeId, &Key)>, keys: &[Key]) -> Vec<NodeId> {
        let mut nodes = Vec::with_capacity(keys.len());
        let mut before = parent.and_then(|(node, key)| Some((self.history.resolve(node)?, key)));
        while let Some(key) = keys.get(nodes.len()).filter(|_| self.is_needed()) {
            let id = self.history.starting_with(key).or_else(|| {
                before.filter(|&(id, key)| !self.history[id].ends_with(key)).map(|(id, _)| id)
            });
            let Some(id) = id else {
                let id = self.append(before.map(|(id, _)| id), &keys[nodes.len()..]);
                (self.history[id].was_stored, self.history[id].ends_in_reply) = (true, true);
                nodes.resize(keys.len(), self.history.id(id));
                self.trim_history();
                break;
            };
            if std::mem::take(&mut self.history[id].features.awaits_window) {
                let pool_blocks = self.pool_blocks.unwrap_or(0);
                self.window.add(self.history.id(id), self.history[id].len(), pool_blocks);
            }
            self.history[id].was_stored |= self.history[id].ends_with(key);
            nodes.push(self.history.id(id));
            before = Some((id, key));
        }
        nodes.resize(keys.len(), NodeId::default());
        nodes
    }

    /// Plain LRU without estimates has no use for the history, and skips its cost.
    fn is_needed(&self) -> bool {
        self.policy == Policy::Learned || self.duels.len() > 1
    }

    /// The turn and interval of a prompt whose known blocks end with the node `last`.
    fn next_turn(&self, last: Option<NodeIndex>, has_new_blocks: bool) -> PromptFeatures {
        let last = last.map(|id| &self.history[id]);
        // New blocks after a shared prefix, such as a system prompt, start a new conversation.
        let own = last.filter(|last| !(last.features.is_shared_prefix() && has_new_blocks));
        own.map(|last| last.features.next_turn(self.now - last.last_used())).unwrap_or_default()
    }

    /// Records a reuse of the nodes on `path`, and merges each node that has one child into that
    /// child. Returns the path after merging.
    fn reuse(&mut self, path: &[NodeIndex], prompt: PromptFeatures) -> Vec<NodeIndex> {
        let (mut merged, mut prefix_blocks) = (Vec::new(), 0);
        for &id in path {
            prefix_blocks += self.history[id].len();
            self.window.remove(self.history.id(id));
            self.end_sample(id, |_| true);
            // A retained node must stay, and so must the end of what has been stored.
            let may_merge = |head: &mut NodeIndex| {
                let (own, child) = (&self.history[*head], &self.history[id]);
                own.children == 1
                    && own.was_stored <= child.was_stored
                    && !self.is_retained(self.history.id(*head))
            };
            if let Some(head) = merged.pop_if(may_merge) {
                self.history.merge(head, id);
                self.duels.iter_mut().for_each(|duel| duel.merge(head, id));
            }
            let node = &mut self.history[id];
            let own = node.features.next_turn(self.now - node.last_used());
            let prompt = if node.features.is_shared_prefix() { own } else { prompt };
            let role = Role::Reused { branches: node.children };
            let popularity = node.features.popularity.after_use(self.lookups, prefix_blocks);
            node.features = Features { role, prompt, popularity, ..Features::default() };
            self.history.touch(id, self.now);
            merged.push(id);
        }
        merged
    }

    /// Splits a node where a prompt diverges from it, and returns the half that the prompt shares.
    fn split(&mut self, tail: NodeIndex, shared: usize) -> NodeIndex {
        self.end_sample(tail, |sample| sample.offset < shared);
        let head = self.history.split(tail, shared);
        self.duels.iter_mut().for_each(|duel| duel.split(head, tail, shared));
        self.history[head].features.role = Role::Reused { branches: 1 };
        self.history[tail].features.role = Role::Diverged;
        if self.should_sample() {
            self.sample_one_of(&[tail]);
        }
        head
    }

    /// Adds stored keys that no lookup asked for, and returns their node.
    fn append(&mut self, parent: Option<NodeIndex>, keys: &[Key]) -> NodeIndex {
        let id = match parent {
            Some(leaf) if self.history[leaf].children == 0 => {
                self.history.extend(leaf, keys);
                leaf
            }
            _ => self.history.add(parent, keys, self.now),
        };
        let ranker = Ranker { history: &self.history, hazard: &self.hazard, now: self.now };
        self.duels.iter_mut().for_each(|duel| duel.grow(ranker, id, keys.len()));
        id
    }

    /// A larger history is sampled less often, so that the samples reach back as far as it does.
    fn should_sample(&mut self) -> bool {
        self.random.usize(..self.history.node_count()) < SAMPLES_MAX
    }

    /// Starts a training sample on one random block of these nodes.
    fn sample_one_of(&mut self, path: &[NodeIndex]) {
        let blocks: usize = path.iter().map(|&id| self.history[id].len()).sum();
        let mut offset = self.random.usize(..blocks.max(1));
        for &id in path {
            let node = &mut self.history[id];
            if offset < node.len() {
                let values = node.features.values();
                let number = self.hazard.start_sample(values, blocks, node.last_used(), self.now);
                node.features.sample = Some(OpenSample { number, offset });
                return;
            }
            offset -= node.len();
        }
    }

    /// Ends the node's sample, if it has one. `reused` tells whether the sampled block was hit.
    fn end_sample(&mut self, id: NodeIndex, reused: impl Fn(OpenSample) -> bool) {
        if let Some(sample) = self.history[id].features.sample.take() {
            self.hazard.end_sample(sample.number, self.now, reused(sample));
        }
    }

    /// Drops the least recently used leaves while the history exceeds its limits.
    fn trim_history(&mut self) {
        let pool = self.pool_blocks.unwrap_or(0);
        let blocks_max = HISTORY_BLOCKS_MIN.max(pool.saturating_mul(HISTORY_IN_POOLS));
        let nodes_max = HISTORY_NODES_MIN.max(pool / POOL_BLOCKS_PER_NODE);
        for _ in 0..TRIMMED_AT_ONCE {
            let is_too_large =
                self.history.block_count() > blocks_max || self.history.node_count() > nodes_max;
            let Some(id) = self.history.oldest_leaf().filter(|_| is_too_large) else { return };
            self.end_sample(id, |_| false);
            let leaf = self.history.remove(id);
            let ranker = Ranker { history: &self.history, hazard: &self.hazard, now: self.now };
            self.duels.iter_mut().for_each(|duel| duel.remove(ranker, id, &leaf));
        }
    }
}
