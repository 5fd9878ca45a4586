//! The children of each block in the index's tree, as linked lists.

use crate::ids::BlockId;

/// No block has this id. It takes less room than an `Option` would.
const NONE: BlockId = BlockId::MAX;

#[derive(Clone, Copy, Debug)]
struct Links {
    first_child: BlockId,
    previous_sibling: BlockId,
    next_sibling: BlockId,
}

/// Indexed by `BlockId`.
#[derive(Debug, Default)]
pub(crate) struct Children(Vec<Links>);

impl Children {
    pub fn add(&mut self, parent: BlockId, child: BlockId) {
        let unlinked = Links { first_child: NONE, previous_sibling: NONE, next_sibling: NONE };
        self.0.resize(self.0.len().max(parent.max(child) as usize + 1), unlinked);
        let next = std::mem::replace(&mut self.links(parent).first_child, child);
        (self.links(child).previous_sibling, self.links(child).next_sibling) = (NONE, next);
        if next != NONE {
            self.links(next).previous_sibling = child;
        }
    }

    pub fn remove(&mut self, parent: BlockId, child: BlockId) {
        let Links { previous_sibling: previous, next_sibling: next, .. } = *self.links(child);
        match previous {
            NONE => self.links(parent).first_child = next,
            _ => self.links(previous).next_sibling = next,
        }
        if next != NONE {
            self.links(next).previous_sibling = previous;
        }
    }

    pub fn of(&self, parent: BlockId) -> impl Iterator<Item = BlockId> {
        let some = |id| Some(id).filter(|&id| id != NONE);
        let first = self.0.get(parent as usize).and_then(|links| some(links.first_child));
        std::iter::successors(first, move |&id| some(self.0[id as usize].next_sibling))
    }

    fn links(&mut self, id: BlockId) -> &mut Links {
        &mut self.0[id as usize]
    }
}
