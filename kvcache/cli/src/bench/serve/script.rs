//! The requests that every server gets, in their order.

use serde::Serialize;

use super::options::Workload;
use super::prompt::{Passage, Role};

/// A conversation has this many turns when it is first sent.
const CHAT_TURNS: u64 = 8;
const AGENT_STEPS: u64 = 8;
/// A question takes this fraction of a prompt.
const QUESTION_DIVISOR: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Cold,
    Warm,
    Overflowed,
}

impl Phase {
    pub const ALL: [Self; 3] = [Self::Cold, Self::Warm, Self::Overflowed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cold => "cold",
            Self::Warm => "warm",
            Self::Overflowed => "overflowed",
        }
    }
}

pub struct Step {
    pub phase: Phase,
    pub prompt: Vec<Passage>,
    /// The earlier step whose prompt this one repeats. If that failed, this one would be cold.
    pub repeats: Option<usize>,
}

pub struct Script {
    pub steps: Vec<Step>,
    /// The steps from here on are sent after the traffic that overflows the engine's cache.
    pub overflow_at: usize,
}

impl Script {
    /// Each sample is a session of three requests, of which the last has about `tokens`.
    pub fn generate(workload: Workload, samples: usize, tokens: u64) -> Self {
        let (mut steps, mut last_steps) = (Vec::new(), Vec::new());
        for _ in 0..samples {
            let ([cold, warm, overflowed], at) = (session(workload, tokens), steps.len());
            steps.push(Step { phase: Phase::Cold, prompt: cold, repeats: None });
            steps.push(Step { phase: Phase::Warm, prompt: warm, repeats: Some(at) });
            last_steps.push(Step {
                phase: Phase::Overflowed,
                prompt: overflowed,
                repeats: Some(at + 1),
            });
        }
        let overflow_at = steps.len();
        steps.extend(last_steps);
        Self { steps, overflow_at }
    }
}

fn session(workload: Workload, tokens: u64) -> [Vec<Passage>; 3] {
    let question = tokens / QUESTION_DIVISOR;
    let (user, assistant) =
        (|n| Passage::fresh(Role::User, n), |n| Passage::fresh(Role::Assistant, n));
    // Replies are scripted, since the servers' own would make their next prompts differ in length.
    let grow = |opening: u64, turns: u64, reply: u64, next: u64| {
        let later = (0..turns + 2).flat_map(|_| [assistant(reply), user(next)]);
        let all: Vec<_> = [user(opening)].into_iter().chain(later).collect();
        [4, 2, 0].map(|unsent| all[..all.len() - unsent].to_vec())
    };
    match workload {
        Workload::Documents => {
            let document = user(tokens - question);
            [(); 3].map(|()| vec![document, user(question)])
        }
        Workload::Chat => {
            let turn = tokens / 32;
            grow(tokens - (CHAT_TURNS + 2) * turn, CHAT_TURNS, turn - question, question)
        }
        Workload::Agent => {
            let step = tokens / 12;
            grow(tokens - (AGENT_STEPS + 2) * step, AGENT_STEPS, question, step - question)
        }
    }
}
