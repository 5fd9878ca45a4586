//! Turns lookups and stores into a history, samples to learn from, and each block's worth.

use std::time::Duration;

use super::habits::{Habits, Role, Visit, Watch};
use super::hazard::{Hazard, SAMPLES_MAX};
use super::history::{History, Place, StretchId};
use super::ranking::Worth;
use super::trial::{Judge, SizeEstimate, Trial};
use crate::{Key, Policy};

/// Each lookup takes at least a tick, so a burst, or a trace without times, still has an order.
const TICK: Duration = Duration::from_millis(25);
const OTHER_SCALES: [f64; 3] = [0.5, 2.0, 4.0];
/// The history holds more than the largest shadow, and enough to see past a small pool.
const HISTORY_IN_POOLS: usize = 6;
const HISTORY_BLOCKS_MIN: usize = 1 << 20;
const POOL_BLOCKS_PER_STRETCH: usize = 4;
const HISTORY_STRETCHES_MIN: usize = 1 << 15;
const PROMPTS_WHILE_BLIND: u32 = 4096;

#[derive(Debug)]
pub(crate) struct Advisor {
    policy: Policy,
    history: History,
    hazard: Hazard,
    /// The real pool's size first.
    trials: Vec<Trial>,
    /// `None` until a store has shown how large a block is.
    pool_blocks: Option<usize>,
    /// For so many more prompts, the pool may have blocks in use that the history lacks.
    blind_for: u32,
    now: u64,
    random: fastrand::Rng,
}

impl Advisor {
    pub fn new(policy: Policy) -> Self {
        Self {
            policy,
            history: History::default(),
            hazard: Hazard::default(),
            trials: vec![Trial::new(policy, 1.0)],
            pool_blocks: None,
            blind_for: 0,
            now: 0,
            random: fastrand::Rng::with_seed(0),
        }
    }

    pub fn try_other_sizes(&mut self) {
        self.trials.truncate(1);
        self.trials.extend(OTHER_SCALES.map(|scale| Trial::new(self.policy, scale)));
    }

    pub fn policy(&self) -> Policy {
        self.policy
    }

    /// The order that the real pool should evict in just now.
    pub fn leader(&self) -> Policy {
        if self.blind_for > 0 { Policy::Lru } else { self.trials[0].leader() }
    }

    /// Notes a prompt without a chain. Its blocks have no place, and would always go first.
    pub fn miss_a_prompt(&mut self) {
        self.blind_for = PROMPTS_WHILE_BLIND;
    }

    /// Smallest first.
    pub fn estimates(&self) -> Vec<SizeEstimate> {
        let mut estimates: Vec<_> = self.trials.iter().map(|trial| trial.estimate).collect();
        estimates.sort_by(|a, b| a.scale.total_cmp(&b.scale));
        estimates
    }

    pub fn remembered_blocks(&self) -> usize {
        self.history.blocks()
    }

    pub fn set_pool_blocks(&mut self, blocks: usize) {
        self.pool_blocks = Some(blocks);
    }

    /// Nothing, for a block that has been unused for so long that it is forgotten.
    pub fn worth(&self, place: Place) -> Worth {
        let judge = Judge { history: &self.history, hazard: &self.hazard, now: self.now };
        self.history.resolve(place).map_or(Worth::default(), |id| judge.rank(self.policy, id).worth)
    }

    /// What a store may evict. One that no lookup announced always finds room, as under LRU.
    pub fn bid(&self, place: Place) -> Worth {
        let role = self.history.resolve(place).map(|id| self.history[id].habits.role);
        if role.unwrap_or_default() == Role::Unannounced { Worth::MAX } else { self.worth(place) }
    }

    /// The place of the last of `keys`, which start a prompt that has just been observed.
    pub fn place_of_last(&self, keys: &[Key]) -> Place {
        let (path, _) = self.history.follow(keys);
        path.last().map_or(Place::default(), |&id| self.history.place(id))
    }

    /// The place of the block before `key`, if that is known.
    pub fn place_before(&self, place: Place, key: &Key) -> Option<Place> {
        let stretch = &self.history[self.history.resolve(place)?];
        if stretch.starts_with(key) {
            Some(self.history.place(stretch.parent?))
        } else {
            Some(place)
        }
    }

    /// Takes in a prompt.
    pub fn observe(&mut self, keys: &[Key], time: Duration) {
        if keys.is_empty() || !self.is_needed() {
            return;
        }
        self.blind_for = self.blind_for.saturating_sub(1);
        self.now = (self.now + 1).max((time.as_millis() / TICK.as_millis()) as u64);
        let (mut path, shared) = self.history.follow(keys);
        if let Some(last) = path.last_mut().filter(|last| shared < self.history[**last].len()) {
            *last = self.split(*last, shared);
        }
        let known: usize = path.iter().map(|&id| self.history[id].len()).sum();
        let visit = Visit {
            new_blocks: (keys.len() - known) as u32,
            blocks: keys.len() as u32,
            ..self.continued(path.last().copied(), known < keys.len())
        };
        let reused = path.len();
        if known < keys.len() {
            path.push(self.history.add(path.last().copied(), &keys[known..], self.now));
        }
        let pool = self.pool_blocks.unwrap_or(usize::MAX);
        self.trials
            .iter_mut()
            .for_each(|trial| trial.serve(&self.history, &path, keys.len(), pool));

        let (reused, new) = (self.reuse(&path[..reused], visit), &path[reused..]);
        for &id in new {
            self.history[id].habits = Habits { role: Role::New, visit, watch: None };
        }
        // A large history needs samples that reach back as far as it does.
        if self.random.usize(..self.history.stretches()) < SAMPLES_MAX {
            self.watch_one_of(&reused);
            self.watch_one_of(new);
        }
        if self.policy == Policy::Learned {
            self.hazard.learn(self.now);
        }
        let judge = Judge { history: &self.history, hazard: &self.hazard, now: self.now };
        if let Some(&tip) = new.last().or(reused.last()) {
            self.trials.iter_mut().for_each(|trial| trial.settle(judge, tip, pool));
        }
        self.forget_oldest();
    }

    /// The place of each of `keys`, which are being stored after the block `parent`. The history
    /// takes in those that no lookup announced, as with generated tokens.
    pub fn places(&mut self, parent: Option<(Place, &Key)>, keys: &[Key]) -> Vec<Place> {
        let mut places = Vec::with_capacity(keys.len());
        let mut before = parent.and_then(|(place, key)| Some((self.history.resolve(place)?, key)));
        while let Some(key) = keys.get(places.len()).filter(|_| self.is_needed()) {
            let id = self.history.starting_with(key).or_else(|| {
                before.filter(|&(id, key)| !self.history[id].ends_with(key)).map(|(id, _)| id)
            });
            let Some(id) = id else {
                let id = self.append(before.map(|(id, _)| id), &keys[places.len()..]);
                places.resize(keys.len(), self.history.place(id));
                self.forget_oldest();
                break;
            };
            places.push(self.history.place(id));
            before = Some((id, key));
        }
        places.resize(keys.len(), Place::default());
        places
    }

    fn is_needed(&self) -> bool {
        self.policy == Policy::Learned || self.trials.len() > 1
    }

    /// The turn and pace of a prompt whose known blocks end with the stretch `last`.
    fn continued(&self, last: Option<StretchId>, goes_on: bool) -> Visit {
        let last = last.map(|id| &self.history[id]);
        // New blocks after a common prefix start a conversation.
        let own = last.filter(|last| !(last.habits.is_common() && goes_on));
        own.map(|last| last.habits.continued(self.now - last.used())).unwrap_or_default()
    }

    /// Records a use of known stretches, and joins those that no branch keeps apart.
    fn reuse(&mut self, path: &[StretchId], visit: Visit) -> Vec<StretchId> {
        let mut joined = Vec::new();
        for &id in path {
            self.stop_watching(id, |_| true);
            if let Some(head) = joined.pop_if(|head| self.history[*head].children == 1) {
                self.history.join(head, id);
                self.trials.iter_mut().for_each(|trial| trial.join(head, id));
            }
            let stretch = &mut self.history[id];
            let own = stretch.habits.continued(self.now - stretch.used());
            let visit = if stretch.habits.is_common() { own } else { visit };
            let role = Role::Reused { branches: stretch.children };
            stretch.habits = Habits { role, visit, watch: None };
            self.history.touch(id, self.now);
            joined.push(id);
        }
        joined
    }

    /// Returns the head, which the prompt shares. The tail is passed by.
    fn split(&mut self, tail: StretchId, shared: usize) -> StretchId {
        self.stop_watching(tail, |watch| watch.offset < shared);
        let head = self.history.split(tail, shared);
        self.trials.iter_mut().for_each(|trial| trial.split(head, tail, shared));
        self.history[head].habits.role = Role::Reused { branches: 1 };
        self.history[tail].habits.role = Role::Passed;
        if self.random.usize(..self.history.stretches()) < SAMPLES_MAX {
            self.watch_one_of(&[tail]);
        }
        head
    }

    fn append(&mut self, parent: Option<StretchId>, keys: &[Key]) -> StretchId {
        let id = match parent {
            Some(leaf) if self.history[leaf].children == 0 => {
                self.history.extend(leaf, keys);
                leaf
            }
            _ => self.history.add(parent, keys, self.now),
        };
        let judge = Judge { history: &self.history, hazard: &self.hazard, now: self.now };
        self.trials.iter_mut().for_each(|trial| trial.grow(judge, id, keys.len()));
        id
    }

    /// Picks one block of these stretches at random.
    fn watch_one_of(&mut self, path: &[StretchId]) {
        let blocks: usize = path.iter().map(|&id| self.history[id].len()).sum();
        let mut offset = self.random.usize(..blocks.max(1));
        for &id in path {
            let stretch = &mut self.history[id];
            if offset < stretch.len() {
                let traits = stretch.habits.traits();
                let sample = self.hazard.watch(traits, blocks, stretch.used(), self.now);
                stretch.habits.watch = Some(Watch { sample, offset });
                return;
            }
            offset -= stretch.len();
        }
    }

    fn stop_watching(&mut self, id: StretchId, returned: impl Fn(Watch) -> bool) {
        if let Some(watch) = self.history[id].habits.watch.take() {
            self.hazard.stop_watching(watch.sample, self.now, returned(watch));
        }
    }

    fn forget_oldest(&mut self) {
        let pool = self.pool_blocks.unwrap_or(0);
        let blocks_max = HISTORY_BLOCKS_MIN.max(pool.saturating_mul(HISTORY_IN_POOLS));
        let stretches_max = HISTORY_STRETCHES_MIN.max(pool / POOL_BLOCKS_PER_STRETCH);
        while (self.history.blocks() > blocks_max || self.history.stretches() > stretches_max)
            && let Some(id) = self.history.oldest_leaf()
        {
            self.stop_watching(id, |_| false);
            let leaf = self.history.forget(id);
            let judge = Judge { history: &self.history, hazard: &self.hazard, now: self.now };
            self.trials.iter_mut().for_each(|trial| trial.forget(judge, id, &leaf));
        }
    }
}
