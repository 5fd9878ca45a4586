//! Turns the start of a trace into a script. Its prompts share what the trace says that they share.

use std::collections::HashMap;

use kvcache_plan::{BLOCK_TOKENS, Workload};

use super::prompt::{Passage, Role};
use super::script::{Phase, Script, Step};

pub struct Limits {
    pub requests: usize,
    /// Longer prompts are cut to this length.
    pub tokens: u64,
    pub samples: usize,
    pub cache_tokens: Option<u64>,
}

#[derive(Clone, Copy)]
struct LastUse {
    step: usize,
    /// The new tokens that had been sent by the end of that step.
    sent_tokens: u64,
}

/// Also returns how many prompts were cut.
pub fn script(trace: &Workload, limits: &Limits) -> (Script, usize) {
    let (mut steps, mut uses, mut sent_tokens, mut cut) =
        (Vec::new(), HashMap::<u32, LastUse>::new(), 0, 0);
    for (step, (length, blocks)) in trace.prompts().take(limits.requests).enumerate() {
        let tokens = length.min(limits.tokens);
        cut += usize::from(tokens < length);
        let blocks = &blocks[..(tokens / BLOCK_TOKENS) as usize];
        let known: Vec<_> = blocks.iter().map_while(|block| uses.get(block).copied()).collect();
        let reused = known.len() as u64 * BLOCK_TOKENS;
        // The block in the middle of a prompt decides, since it stands for most of the prompt.
        let middle = known.get((tokens / 2 / BLOCK_TOKENS) as usize);
        let is_evicted = |last: &LastUse| {
            limits.cache_tokens.is_some_and(|size| sent_tokens - last.sent_tokens >= size)
        };
        let phase = match middle {
            None => Phase::Cold,
            Some(last) if is_evicted(last) => Phase::Overflowed,
            Some(_) => Phase::Warm,
        };
        sent_tokens += tokens - reused;
        uses.extend(blocks.iter().map(|&block| (block, LastUse { step, sent_tokens })));
        let passage = |&id| Passage { role: Role::User, id: u64::from(id), tokens: BLOCK_TOKENS };
        let rest = Some(tokens % BLOCK_TOKENS).filter(|&rest| rest > 0);
        let rest = rest.map(|rest| Passage::fresh(Role::User, rest));
        let prompt = blocks.iter().map(passage).chain(rest).collect();
        steps.push(Step { phase, prompt, repeats: middle.map(|last| last.step) });
    }
    // Cold prompts share little with each other, so none brings another back into the engine.
    let cold = steps.iter().enumerate().filter(|(_, step)| step.phase == Phase::Cold);
    let again = |(at, step): (usize, &Step)| Step {
        phase: Phase::Overflowed,
        prompt: step.prompt.clone(),
        repeats: Some(at),
    };
    let last_steps: Vec<_> = cold.rev().take(limits.samples).map(again).collect();
    let overflow_at = steps.len();
    steps.extend(last_steps);
    (Script { steps, overflow_at }, cut)
}
