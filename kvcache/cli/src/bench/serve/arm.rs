//! One server under test, and what became of each request to it.

use std::thread;

use anyhow::Context;
use indicatif::ProgressBar;

use super::prompt::{Passage, Role, Writer};
use super::script::Step;
use crate::endpoint::{Answer, Endpoint};

/// The words in two short prompts, whose sizes give the tokens in a word.
const PROBE_WORDS: [u64; 2] = [16, 112];
/// A server that fails this many requests in a row gets no more.
const FAILURES_IN_A_ROW_MAX: usize = 8;
/// The traffic that overflows the cache is not timed, so several of its requests run at once.
const FILLERS_AT_ONCE: u64 = 4;

pub struct Arm {
    pub endpoint: Endpoint,
    writer: Writer,
    /// For each step so far, its answer or why it has none.
    pub outcomes: Vec<Result<Answer, String>>,
    pub filler_tokens: u64,
    pub filler_failures: Vec<String>,
    failures_in_a_row: usize,
}

impl Arm {
    /// Also takes the cost of a server's first requests, which would otherwise be timed.
    pub fn prepare(endpoint: Endpoint) -> anyhow::Result<Self> {
        let (mut writer, mut sizes) = (Writer::new(), Vec::new());
        for words in PROBE_WORDS {
            let answer = endpoint.chat(&writer.messages(&[Passage::fresh(Role::User, words)]));
            let answer =
                answer.with_context(|| format!("a first chat with {} failed", endpoint.url()))?;
            sizes.extend(answer.prompt_tokens);
        }
        if let [short, long] = sizes[..] {
            let ratio =
                long.saturating_sub(short) as f64 / (PROBE_WORDS[1] - PROBE_WORDS[0]) as f64;
            writer.tokens_per_word = ratio.max(1.0);
        }
        let (outcomes, filler_tokens, filler_failures, failures_in_a_row) = Default::default();
        Ok(Self { endpoint, writer, outcomes, filler_tokens, filler_failures, failures_in_a_row })
    }

    pub fn send(&mut self, step: &Step) {
        let outcome = if self.is_given_up() {
            Err(format!("not sent, after {FAILURES_IN_A_ROW_MAX} failures in a row"))
        } else if step.repeats.is_some_and(|earlier| self.outcomes[earlier].is_err()) {
            Err("not sent, since the request that it follows failed".into())
        } else {
            let outcome = self.ask(&step.prompt);
            self.count(outcome.is_ok());
            outcome
        };
        self.outcomes.push(outcome);
    }

    /// Sends new prompts of `prompt_tokens` each, until they add up to `total` or the server is
    /// given up.
    pub fn overflow(&mut self, total: u64, prompt_tokens: u64, bar: &ProgressBar) {
        while self.filler_tokens < total && !self.is_given_up() {
            let count = (total - self.filler_tokens).div_ceil(prompt_tokens).min(FILLERS_AT_ONCE);
            let mut outcomes = vec![Err(String::new()); count as usize];
            thread::scope(|scope| {
                for outcome in &mut outcomes {
                    scope.spawn(|| {
                        *outcome = self.ask(&[Passage::fresh(Role::User, prompt_tokens)])
                    });
                }
            });
            for outcome in outcomes {
                self.count(outcome.is_ok());
                match outcome {
                    Ok(answer) => {
                        let counted = answer.prompt_tokens.filter(|&tokens| tokens > 0);
                        self.filler_tokens =
                            self.filler_tokens.saturating_add(counted.unwrap_or(prompt_tokens));
                    }
                    Err(cause) => self.filler_failures.push(cause),
                }
            }
            bar.set_position(self.filler_tokens.min(total));
        }
    }

    fn ask(&self, prompt: &[Passage]) -> Result<Answer, String> {
        self.endpoint.chat(&self.writer.messages(prompt)).map_err(|error| format!("{error:#}"))
    }

    fn count(&mut self, is_answered: bool) {
        if !self.is_given_up() {
            self.failures_in_a_row = if is_answered { 0 } else { self.failures_in_a_row + 1 };
        }
    }

    fn is_given_up(&self) -> bool {
        self.failures_in_a_row >= FAILURES_IN_A_ROW_MAX
    }
}
