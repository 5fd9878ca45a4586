//! The prompts that were asked for lately, whether or not the pool still has them.
//!
//! It is a radix tree of 8-byte prints of keys. It only advises: a collision, or keys that are not
//! a chain, can cost hits but never change what a hit returns.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use foldhash::fast::FixedState;
use hashbrown::HashMap;
use slab::Slab;

use super::habits::Habits;
use crate::Key;

type Print = u64;
pub(super) type StretchId = u32;

/// Seeded alike everywhere, so that a replay gives the same result each time.
fn print(key: &Key) -> Print {
    FixedState::default().hash_one(key)
}

/// Names a stretch for as long as it is remembered, and nothing after that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    id: StretchId,
    /// Never zero for a real stretch.
    serial: u32,
}

/// Consecutive blocks that have been used together.
#[derive(Debug)]
pub(super) struct Stretch {
    /// Never empty.
    prints: Vec<Print>,
    pub parent: Option<StretchId>,
    pub children: u32,
    serial: u32,
    used: u64,
    pub habits: Habits,
}

impl Stretch {
    pub fn len(&self) -> usize {
        self.prints.len()
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    pub fn starts_with(&self, key: &Key) -> bool {
        self.prints.first() == Some(&print(key))
    }

    pub fn ends_with(&self, key: &Key) -> bool {
        self.prints.last() == Some(&print(key))
    }
}

#[derive(Debug, Default)]
pub(super) struct History {
    stretches: Slab<Stretch>,
    by_first_print: HashMap<Print, StretchId>,
    /// Stretches without children, least recently used first.
    leaves: BTreeSet<(u64, StretchId)>,
    blocks: usize,
    last_serial: u32,
}

impl History {
    pub fn stretches(&self) -> usize {
        self.stretches.len()
    }

    pub fn blocks(&self) -> usize {
        self.blocks
    }

    pub fn place(&self, id: StretchId) -> Place {
        Place { id, serial: self[id].serial }
    }

    pub fn resolve(&self, Place { id, serial }: Place) -> Option<StretchId> {
        self.stretches.get(id as usize).filter(|stretch| stretch.serial == serial).map(|_| id)
    }

    pub fn starting_with(&self, key: &Key) -> Option<StretchId> {
        self.by_first_print.get(&print(key)).copied()
    }

    /// The stretches that `keys` pass through, and how many blocks of the last one they share.
    pub fn follow(&self, mut keys: &[Key]) -> (Vec<StretchId>, usize) {
        let (mut path, mut shared) = (Vec::new(), 0);
        while let Some(id) = keys.first().and_then(|key| self.starting_with(key))
            && self[id].parent == path.last().copied()
        {
            let prints = &self[id].prints;
            // Keys are chained, so the two agree up to some block and nowhere after it.
            let mut differs = prints.len().min(keys.len());
            shared = 1;
            while shared < differs {
                let middle = (shared + differs) / 2;
                if prints[middle] == print(&keys[middle]) {
                    shared = middle + 1;
                } else {
                    differs = middle;
                }
            }
            path.push(id);
            if shared < prints.len() {
                break;
            }
            keys = &keys[shared..];
        }
        (path, shared)
    }

    /// `keys` must not be empty.
    pub fn add(&mut self, parent: Option<StretchId>, keys: &[Key], used: u64) -> StretchId {
        if let Some(parent) = parent {
            self.leaves.remove(&(self[parent].used, parent));
            self[parent].children += 1;
        }
        self.blocks += keys.len();
        let id = self.insert(keys.iter().map(print).collect(), parent, used);
        self.leaves.insert((used, id));
        id
    }

    pub fn extend(&mut self, id: StretchId, keys: &[Key]) {
        self[id].prints.extend(keys.iter().map(print));
        self.blocks += keys.len();
    }

    /// Gives the first `len` blocks a stretch of their own, and returns it.
    pub fn split(&mut self, tail: StretchId, len: usize) -> StretchId {
        let rest = self[tail].prints.split_off(len);
        self.by_first_print.insert(rest[0], tail);
        let mut prints = std::mem::replace(&mut self[tail].prints, rest);
        prints.shrink_to_fit();
        let head = self.insert(prints, self[tail].parent, self[tail].used);
        (self[head].children, self[head].habits) = (1, self[tail].habits);
        self[tail].parent = Some(head);
        head
    }

    /// Moves the blocks of `head` into `tail`, its only child.
    pub fn join(&mut self, head: StretchId, tail: StretchId) {
        let Stretch { mut prints, parent, .. } = self.stretches.remove(head as usize);
        self.unlist(self[tail].prints[0], tail);
        self.by_first_print.insert(prints[0], tail);
        prints.append(&mut self[tail].prints);
        (self[tail].prints, self[tail].parent) = (prints, parent);
    }

    pub fn touch(&mut self, id: StretchId, now: u64) {
        let before = std::mem::replace(&mut self[id].used, now);
        if self[id].children == 0 {
            self.leaves.remove(&(before, id));
            self.leaves.insert((now, id));
        }
    }

    pub fn oldest_leaf(&self) -> Option<StretchId> {
        self.leaves.first().map(|&(_, id)| id)
    }

    pub fn forget(&mut self, leaf: StretchId) -> Stretch {
        let stretch = self.stretches.remove(leaf as usize);
        self.leaves.remove(&(stretch.used, leaf));
        self.unlist(stretch.prints[0], leaf);
        self.blocks -= stretch.len();
        if let Some(parent) = stretch.parent {
            self[parent].children -= 1;
            if self[parent].children == 0 {
                self.leaves.insert((self[parent].used, parent));
            }
        }
        stretch
    }

    fn insert(&mut self, prints: Vec<Print>, parent: Option<StretchId>, used: u64) -> StretchId {
        self.last_serial = self.last_serial.checked_add(1).unwrap_or(1);
        let (first, serial, habits) = (prints[0], self.last_serial, Habits::default());
        let stretch = Stretch { prints, parent, children: 0, serial, used, habits };
        let id = self.stretches.insert(stretch) as StretchId;
        self.by_first_print.insert(first, id);
        id
    }

    /// Another stretch may have taken the print since.
    fn unlist(&mut self, first: Print, id: StretchId) {
        if self.by_first_print.get(&first) == Some(&id) {
            self.by_first_print.remove(&first);
        }
    }
}

impl Index<StretchId> for History {
    type Output = Stretch;

    fn index(&self, id: StretchId) -> &Stretch {
        &self.stretches[id as usize]
    }
}

impl IndexMut<StretchId> for History {
    fn index_mut(&mut self, id: StretchId) -> &mut Stretch {
        &mut self.stretches[id as usize]
    }
}
