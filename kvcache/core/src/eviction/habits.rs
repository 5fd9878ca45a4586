//! What is known of a stretch that may tell when it comes back.

/// How many traits a stretch has, and how many values each can take.
pub(super) const TRAITS: usize = 5;
pub(super) const VALUES: usize = 24;

pub(super) type Traits = [u8; TRAITS];

/// From this many branches on, a stretch is a common prefix and not part of one conversation.
const COMMON_BRANCHES: u32 = 3;
/// The weight of the latest gap in a conversation's pace.
const PACE_WEIGHT: f32 = 0.4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Role {
    /// It was stored, and no lookup has asked for it.
    #[default]
    Unannounced,
    /// Its last prompt was the first to have it.
    New,
    Reused {
        branches: u32,
    },
    /// A later prompt had the blocks before it, and then went another way.
    Passed,
}

/// One prompt, as the history saw it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Visit {
    /// How many earlier prompts it continues.
    pub turn: u32,
    /// The usual time between those, as a power of two.
    pub pace: f32,
    pub new_blocks: u32,
    pub blocks: u32,
}

/// A block whose return the model is waiting for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Watch {
    pub sample: u64,
    pub offset: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Habits {
    pub role: Role,
    pub visit: Visit,
    pub watch: Option<Watch>,
}

impl Habits {
    pub fn is_common(&self) -> bool {
        matches!(self.role, Role::Reused { branches } if branches >= COMMON_BRANCHES)
    }

    /// The turn and pace of a prompt that has this stretch `age` after its last use.
    pub fn continued(&self, age: u64) -> Visit {
        let (Visit { turn, pace, .. }, gap) = (self.visit, (age.max(1) as f32).log2());
        let pace = if turn == 0 { gap } else { pace + (gap - pace) * PACE_WEIGHT };
        Visit { turn: turn.saturating_add(1), pace, ..Visit::default() }
    }

    pub fn traits(&self) -> Traits {
        let Visit { turn, pace, new_blocks, blocks } = self.visit;
        let last = VALUES as u32 - 1;
        let role = match self.role {
            Role::Unannounced | Role::New => 0,
            Role::Passed => 1,
            Role::Reused { branches } => 2 + octave(branches),
        };
        // A long first prompt and a long follow-up tell different things.
        let follows = u32::from(turn > 0);
        let growth = (octave(new_blocks) + follows * (last / 2)).min(last - 1);
        let growth = if self.is_common() { last } else { growth };
        let dilution = follows * (1 + octave(blocks / new_blocks.max(1)));
        let turn = if turn < 4 { turn } else { octave(turn) + 1 };
        [role, turn, follows * (1 + pace as u32), growth, dilution]
            .map(|value| value.min(last) as u8)
    }
}

/// 0 for 0, 1 for 1, 2 for 2 and 3, 3 for 4 to 7, and so on.
fn octave(count: u32) -> u32 {
    u32::BITS - count.leading_zeros()
}
