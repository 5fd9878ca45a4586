//! The features of a history node, from which the model predicts when its blocks are reused.

use super::popularity::Popularity;

/// The number of features that the model uses.
pub(super) const FEATURE_COUNT: usize = 5;
/// The number of discrete values that each feature can take.
pub(super) const VALUE_COUNT: usize = 24;

pub(super) type FeatureValues = [u8; FEATURE_COUNT];

/// A node with this many children is a shared prefix, and not part of a single conversation.
const SHARED_PREFIX_BRANCHES: u32 = 3;
/// The weight of the newest interval in the moving average of a conversation's intervals.
const INTERVAL_WEIGHT: f32 = 0.4;

/// How the latest prompt to reach a node used it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Role {
    /// The node was stored, and no lookup has asked for it.
    #[default]
    StoredOnly,
    /// The prompt was the first to contain the node.
    New,
    /// An earlier prompt contained the node too. `branches` is its number of children.
    Reused { branches: u32 },
    /// The prompt shared the blocks before the node and then diverged, as after an edit.
    Diverged,
}

/// The features of the latest prompt that contained a node.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PromptFeatures {
    /// How many earlier prompts of its conversation the prompt continues.
    pub turn: u32,
    /// The moving average of log2 of the ticks between those prompts.
    pub log_interval: f32,
    /// How many of the prompt's blocks the history did not have.
    pub new_blocks: u32,
    pub blocks: u32,
}

/// A training sample that is still waiting for its block to be reused.
#[derive(Clone, Copy, Debug)]
pub(super) struct OpenSample {
    /// The sample's number in the model.
    pub number: u64,
    /// The sampled block's position in its node.
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Features {
    pub role: Role,
    pub prompt: PromptFeatures,
    pub sample: Option<OpenSample>,
    pub popularity: Popularity,
    /// The node has the blocks of a new prompt, and enters the admission window when first stored.
    pub awaits_window: bool,
    /// Its user has said that its context will not come back.
    pub is_finished: bool,
}

impl Features {
    pub fn is_shared_prefix(&self) -> bool {
        matches!(self.role, Role::Reused { branches } if branches >= SHARED_PREFIX_BRANCHES)
    }

    /// The turn and interval of a prompt that reuses this node `age` ticks after its last use.
    pub fn next_turn(&self, age: u64) -> PromptFeatures {
        let (PromptFeatures { turn, log_interval, .. }, gap) =
            (self.prompt, (age.max(1) as f32).log2());
        let log_interval =
            if turn == 0 { gap } else { log_interval + (gap - log_interval) * INTERVAL_WEIGHT };
        PromptFeatures { turn: turn.saturating_add(1), log_interval, ..PromptFeatures::default() }
    }

    /// The features as small integers, which index the curves of the model.
    pub fn values(&self) -> FeatureValues {
        let PromptFeatures { turn, log_interval, new_blocks, blocks } = self.prompt;
        let last = VALUE_COUNT as u32 - 1;
        let role = match self.role {
            Role::StoredOnly | Role::New => 0,
            Role::Diverged => 1,
            Role::Reused { branches } => 2 + log2_bucket(branches),
        };
        // The number of new blocks predicts differently for a first prompt and for a follow-up, so
        // the two use different ranges of values.
        let is_follow_up = u32::from(turn > 0);
        let growth = (log2_bucket(new_blocks) + is_follow_up * (last / 2)).min(last - 1);
        let growth = if self.is_shared_prefix() { last } else { growth };
        let length_ratio = is_follow_up * (1 + log2_bucket(blocks / new_blocks.max(1)));
        let turn = if turn < 4 { turn } else { log2_bucket(turn) + 1 };
        [role, turn, is_follow_up * (1 + log_interval as u32), growth, length_ratio]
            .map(|value| value.min(last) as u8)
    }
}

/// 0 for 0, 1 for 1, 2 for 2 and 3, 3 for 4 to 7, and so on.
fn log2_bucket(count: u32) -> u32 {
    u32::BITS - count.leading_zeros()
}
