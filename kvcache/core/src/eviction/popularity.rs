//! Tells a prefix that many requests share, such as a system prompt, from one user's context.

/// The count of a prefix's uses decays with this time constant, in lookups.
const HORIZON: f32 = 256.0;
/// Three recent uses pass this, and two never do.
const USES_MIN: f32 = 2.5;
/// The share of the pool that a prefix may take if every request has it. A prefix that fewer
/// requests have gets less in proportion, so all popular prefixes together fit in this share too.
const POOL_SHARE: f32 = 0.5;

/// How often lookups have lately contained the prefix that ends with one node of the history.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Popularity {
    uses: f32,
    last_lookup: u64,
    prefix_blocks: u32,
}

impl Popularity {
    /// `lookups` counts all lookups so far, including the one that is being recorded.
    pub fn after_use(self, lookups: u64, prefix_blocks: usize) -> Self {
        let (uses, prefix_blocks) = (self.uses(lookups) + 1.0, prefix_blocks as u32);
        Self { uses, last_lookup: lookups, prefix_blocks }
    }

    pub fn is_high(self, lookups: u64, pool_blocks: usize) -> bool {
        let all_uses = HORIZON * (1.0 - (-(lookups as f32) / HORIZON).exp());
        let uses = self.uses(lookups);
        uses >= USES_MIN
            && self.prefix_blocks as f32 <= uses / all_uses * POOL_SHARE * pool_blocks as f32
    }

    fn uses(self, lookups: u64) -> f32 {
        self.uses * (-((lookups - self.last_lookup) as f32) / HORIZON).exp()
    }
}
