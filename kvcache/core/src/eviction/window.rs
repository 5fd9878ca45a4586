//! The admission window, as in W-TinyLFU: the latest new prompts stay, whatever their score.
//!
//! Most new prompts never come back, so a full pool would decline them. But a retry, a second
//! replica and a user's first trial all send a prompt again at once.

use std::collections::VecDeque;

use super::history::NodeId;

/// The window keeps this fraction of the pool, and always the latest prompt.
const POOL_DIVISOR: usize = 64;
const PROMPTS_MAX: usize = 64;

/// The history's node for the new blocks of each prompt, and their number. The oldest is first.
#[derive(Debug, Default)]
pub(super) struct Window(VecDeque<(NodeId, usize)>);

impl Window {
    pub fn add(&mut self, node: NodeId, blocks: usize, pool_blocks: usize) {
        let mut total = blocks + self.0.iter().map(|(_, blocks)| blocks).sum::<usize>();
        while (total > pool_blocks / POOL_DIVISOR || self.0.len() >= PROMPTS_MAX)
            && let Some((_, oldest)) = self.0.pop_front()
        {
            total -= oldest;
        }
        self.0.push_back((node, blocks));
    }

    pub fn remove(&mut self, node: NodeId) {
        self.0.retain(|&(own, _)| own != node);
    }

    /// The number of new blocks that the node had when it entered, if it is in the window.
    pub fn blocks_of(&self, node: NodeId) -> Option<usize> {
        self.0.iter().find(|&&(own, _)| own == node).map(|&(_, blocks)| blocks)
    }
}
