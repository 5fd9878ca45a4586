//! Models how the connector lets DRAM drop what vLLM has, and stores it again before vLLM evicts it.
//!
//! The rules and constants are those of the connector's `write_back.py` and `eviction_margin.py`.

use hashbrown::HashMap;

use super::offload::Offload;
use super::pages::Pages;
use crate::pool;
use crate::workload::Block;

const BURST_FACTOR: f64 = 1.15;
const MARGIN_MIN_SHARE: f64 = 1.0 / 32.0;
const HALF_LIFE_IN_CACHES: f64 = 4.0;

pub(super) struct WriteBack<'a> {
    engine_tokens: f64,
    /// The tokens that requests have claimed since the last write-backs, and its recent peak.
    burst: f64,
    peak: f64,
    /// The prompts that DRAM has been told of, by their last block, and in the order of that.
    marked: HashMap<Block, (u64, &'a [Block])>,
    marks: u64,
}

impl<'a> WriteBack<'a> {
    pub fn new(engine_tokens: u64) -> Self {
        let engine_tokens = engine_tokens as f64;
        Self { engine_tokens, burst: 0.0, peak: 0.0, marked: HashMap::new(), marks: 0 }
    }

    /// A request has been admitted that needs new pages for this many tokens.
    pub fn note_demand(&mut self, tokens: u64) {
        self.burst += tokens as f64;
        let half_lives = tokens as f64 / (HALF_LIFE_IN_CACHES * self.engine_tokens);
        self.peak = self.burst.max(self.peak * 0.5f64.powf(half_lives));
    }

    /// Whether pages that are released now will stay cached for long enough to be written back.
    pub fn has_slack(&self, pages: &Pages) -> bool {
        pages.available() > self.margin()
    }

    pub fn mark(&mut self, blocks: &'a [Block], pages: &Pages, offload: &mut Offload) {
        if let Some(&last) = blocks.last().filter(|_| self.has_slack(pages)) {
            self.marks += 1;
            self.marked.insert(last, (self.marks, blocks));
            offload.mark_duplicates(&pool::keys(blocks));
        }
    }

    /// Writes back the prompts that end within the margin, and what is left of those that the
    /// engine has begun to evict.
    pub fn run(&mut self, pages: &Pages, offload: &mut Offload, now: f64) {
        if std::mem::take(&mut self.burst) == 0.0 {
            return;
        }
        let has_slack = self.has_slack(pages);
        let lost = self.marked.extract_if(|&last, _| !has_slack || pages.hit(&[last]) == 0);
        let mut due: Vec<_> = lost.map(|(_, prompt)| prompt).collect();
        due.sort_unstable();
        let expiring = pages.next_evicted(self.margin());
        due.extend(expiring.filter_map(|block| self.marked.remove(&block)));
        for (_, blocks) in due {
            let left = &blocks[..pages.hit(blocks)];
            if left.len() < blocks.len() {
                offload.unmark_duplicates(&pool::keys(blocks), blocks.len() - left.len());
            }
            if !left.is_empty() {
                offload.write_back(&pool::keys(left), pages.last_run(left), now);
            }
        }
    }

    fn margin(&self) -> u64 {
        (BURST_FACTOR * self.peak + MARGIN_MIN_SHARE * self.engine_tokens) as u64
    }
}
