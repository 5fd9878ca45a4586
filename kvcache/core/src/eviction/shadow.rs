//! A pool that exists only as counts on the history, to see what another size or policy would hit.

use super::history::{History, Stretch, StretchId};
use super::ranking::{Rank, Ranking};

#[derive(Clone, Copy, Debug, Default)]
struct Held {
    /// Leading blocks of the stretch.
    blocks: u32,
    /// Children of which it holds any block.
    children: u32,
}

#[derive(Debug, Default)]
pub(super) struct Shadow {
    held: Vec<Held>,
    leaves: Ranking,
    blocks: usize,
}

impl Shadow {
    /// Takes in the whole of `path`, and returns how many of its blocks were there already.
    pub fn serve(&mut self, history: &History, path: &[StretchId]) -> usize {
        path.iter().map(|&id| self.fill(history, id)).sum()
    }

    /// Follows a stretch that has just grown by `added` blocks, if it has all before them.
    pub fn grow(
        &mut self,
        history: &History,
        id: StretchId,
        added: usize,
        rank_of: impl Fn(StretchId) -> Rank,
    ) {
        let held = self.held(id).blocks as usize;
        let has_all = |parent| self.held(parent).blocks as usize == history[parent].len();
        if held + added == history[id].len() && history[id].parent.is_none_or(has_all) {
            self.fill(history, id);
            if held == 0 {
                self.offer(id, rank_of);
            }
        }
    }

    /// Makes a stretch that it holds a candidate for eviction, unless a child depends on it.
    pub fn offer(&mut self, id: StretchId, rank_of: impl Fn(StretchId) -> Rank) {
        if self.held(id).children == 0 {
            self.leaves.set(id, rank_of(id));
        }
    }

    pub fn refresh(&mut self, count: usize, rank_of: impl Fn(StretchId) -> Rank) {
        self.leaves.refresh(count, rank_of);
    }

    pub fn trim(&mut self, history: &History, blocks: usize, rank_of: impl Fn(StretchId) -> Rank) {
        while self.blocks > blocks
            && let Some((_, id)) = self.leaves.lowest()
        {
            let excess = self.blocks - blocks;
            if excess < self.held(id).blocks as usize {
                self.held(id).blocks -= excess as u32;
                self.blocks = blocks;
            } else {
                self.forget(id, &history[id], &rank_of);
            }
        }
    }

    pub fn split(&mut self, head: StretchId, tail: StretchId, head_len: usize) {
        let blocks = self.held(tail).blocks.min(head_len as u32);
        self.held(tail).blocks -= blocks;
        let children = u32::from(self.held(tail).blocks > 0);
        *self.held(head) = Held { blocks, children };
        if children == 0 {
            self.leaves.remove(tail);
        }
    }

    /// It must hold all of both.
    pub fn join(&mut self, head: StretchId, tail: StretchId) {
        self.held(tail).blocks += std::mem::take(self.held(head)).blocks;
    }

    /// Drops a stretch of which it holds no child.
    pub fn forget(&mut self, id: StretchId, leaf: &Stretch, rank_of: impl Fn(StretchId) -> Rank) {
        let blocks = std::mem::take(self.held(id)).blocks as usize;
        if blocks > 0 {
            self.blocks -= blocks;
            self.leaves.remove(id);
            if let Some(parent) = leaf.parent {
                self.held(parent).children -= 1;
                self.offer(parent, rank_of);
            }
        }
    }

    fn fill(&mut self, history: &History, id: StretchId) -> usize {
        let stretch = &history[id];
        let before = std::mem::replace(&mut self.held(id).blocks, stretch.len() as u32) as usize;
        self.blocks += stretch.len() - before;
        if let Some(parent) = stretch.parent.filter(|_| before == 0) {
            self.held(parent).children += 1;
            self.leaves.remove(parent);
        }
        before
    }

    fn held(&mut self, id: StretchId) -> &mut Held {
        if self.held.len() <= id as usize {
            self.held.resize(id as usize + 1, Held::default());
        }
        &mut self.held[id as usize]
    }
}
