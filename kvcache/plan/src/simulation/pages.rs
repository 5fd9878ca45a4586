//! vLLM's own cache: pages that requests hold, and freed ones that stay hits until they are taken.

use crate::BLOCK_TOKENS;
use crate::workload::Block;

#[derive(Clone, Copy, Default)]
struct Entry {
    cached: bool,
    holders: u32,
    /// Neighbours in the ring of cached blocks that no request holds.
    older: Block,
    newer: Block,
}

/// What one request holds.
#[derive(Debug, Default)]
pub(super) struct Holding {
    /// Leading blocks of its prompt that are in the cache.
    pub blocks: usize,
    /// Those, and the room for its other tokens.
    tokens: u64,
}

pub(super) struct Pages {
    /// By block, and then the ring's end.
    entries: Vec<Entry>,
    page_tokens: u64,
    free_tokens: u64,
    idle_blocks: u64,
}

impl Pages {
    pub fn new(tokens: u64, page_tokens: u64, distinct_blocks: usize) -> Self {
        let end = distinct_blocks as Block;
        let entries =
            vec![Entry { older: end, newer: end, ..Entry::default() }; distinct_blocks + 1];
        Self { entries, page_tokens, free_tokens: tokens, idle_blocks: 0 }
    }

    /// Blocks are freed from the last, so those that are cached always come first.
    pub fn hit(&self, blocks: &[Block]) -> usize {
        blocks.partition_point(|&block| self.entries[block as usize].cached)
    }

    /// How many tokens each of so many requests can certainly grow by.
    pub fn room_for_each(&self, requests: u64) -> u64 {
        (self.available() / requests).saturating_sub(self.page_tokens)
    }

    /// Takes the blocks of a hit and room for `tokens` in all, or else nothing.
    pub fn admit(&mut self, hit: &[Block], tokens: u64) -> Option<Holding> {
        let held = hit.partition_point(|&block| self.entries[block as usize].holders > 0) as u64;
        if tokens.next_multiple_of(self.page_tokens) - held * BLOCK_TOKENS > self.available() {
            return None;
        }
        hit.iter().for_each(|&block| self.hold(block));
        let mut holding = Holding { blocks: hit.len(), tokens: hit.len() as u64 * BLOCK_TOKENS };
        self.grow(&mut holding, tokens);
        Some(holding)
    }

    /// Whether there was room for `tokens` in all.
    pub fn grow(&mut self, holding: &mut Holding, tokens: u64) -> bool {
        let more = tokens.next_multiple_of(self.page_tokens).saturating_sub(holding.tokens);
        if more > self.available() {
            return false;
        }
        while self.free_tokens < more {
            let oldest = self.entries[self.end() as usize].newer;
            self.unlink(oldest);
            self.entries[oldest as usize].cached = false;
            self.free_tokens += BLOCK_TOKENS;
        }
        self.free_tokens -= more;
        holding.tokens += more;
        true
    }

    /// Lets other requests hit the leading blocks `computed`.
    pub fn publish(&mut self, holding: &mut Holding, computed: &[Block]) {
        for &block in computed.iter().skip(holding.blocks) {
            if self.entries[block as usize].cached {
                self.hold(block);
                self.free_tokens += BLOCK_TOKENS;
            } else {
                (self.entries[block as usize].cached, self.entries[block as usize].holders) =
                    (true, 1);
            }
            holding.blocks += 1;
        }
    }

    pub fn release(&mut self, holding: Holding, blocks: &[Block]) {
        self.free_tokens += holding.tokens - holding.blocks as u64 * BLOCK_TOKENS;
        for &block in blocks[..holding.blocks].iter().rev() {
            self.entries[block as usize].holders -= 1;
            if self.entries[block as usize].holders == 0 {
                let end = self.end();
                let newest = std::mem::replace(&mut self.entries[end as usize].older, block);
                self.entries[newest as usize].newer = block;
                (self.entries[block as usize].older, self.entries[block as usize].newer) =
                    (newest, end);
                self.idle_blocks += 1;
            }
        }
    }

    fn available(&self) -> u64 {
        self.free_tokens + self.idle_blocks * BLOCK_TOKENS
    }

    fn end(&self) -> Block {
        self.entries.len() as Block - 1
    }

    fn hold(&mut self, block: Block) {
        if self.entries[block as usize].holders == 0 {
            self.unlink(block);
        }
        self.entries[block as usize].holders += 1;
    }

    fn unlink(&mut self, block: Block) {
        let Entry { older, newer, .. } = self.entries[block as usize];
        self.entries[older as usize].newer = newer;
        self.entries[newer as usize].older = older;
        self.idle_blocks -= 1;
    }
}
