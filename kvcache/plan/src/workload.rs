//! The requests to serve: a trace's, or those of users who keep coming back to their contexts.

use std::path::Path;

use anyhow::ensure;
use hashbrown::HashMap;

use crate::trace::{self, BLOCK_TOKENS, TOKENS_MAX};

/// Of all prompts together: 512 MiB of ids.
const BLOCKS_MAX: u64 = 1 << 27;
const REQUESTS_MAX: u64 = 1 << 22;

/// Numbered from zero. It stands for its tokens and all before them.
pub(crate) type Block = u32;

#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// Seconds from the start, or from the end of the request that this one follows.
    pub at: f64,
    /// It is sent only once the request before it in the list has ended.
    pub follows: bool,
    /// False for one that only warms the caches.
    pub counted: bool,
    pub prompt_tokens: u64,
    /// Zero if it is not known.
    pub output_tokens: u64,
    /// The prompt's full blocks.
    pub blocks: Vec<Block>,
}

#[derive(Clone, Debug, Default)]
pub struct Workload {
    pub(crate) requests: Vec<Request>,
    pub(crate) distinct_blocks: usize,
}

/// Each sends its context with a new question, waits for the answer, thinks, and asks again.
#[derive(Clone, Copy, Debug)]
pub struct Users {
    pub users: u64,
    /// Tokens in each prompt, the question among them.
    pub context: u64,
    /// The share of the context, at its start, that all have in common.
    pub shared_fraction: f64,
    pub question_tokens: u64,
    /// After the first, which fills the caches and is not counted.
    pub turns: u64,
    /// The mean. Times are drawn from an exponential distribution.
    pub think_seconds: f64,
}

/// With the parent, so that an id which a trace reuses after another prefix is no hit.
type Name = (Option<Block>, u64);

#[derive(Default)]
struct Numbers {
    names: Vec<Name>,
    by_name: HashMap<Name, Block>,
}

impl Numbers {
    fn of(&mut self, parent: Option<Block>, id: u64) -> Block {
        // Most blocks were numbered straight after their parent, which saves a hash.
        let guess = parent.map_or(0, |parent| parent + 1);
        if self.names.get(guess as usize) == Some(&(parent, id)) {
            return guess;
        }
        *self.by_name.entry((parent, id)).or_insert_with(|| {
            self.names.push((parent, id));
            self.names.len() as Block - 1
        })
    }
}

impl Workload {
    pub fn read_trace(path: &Path) -> anyhow::Result<Self> {
        let (mut requests, mut total) = (Vec::new(), 0);
        let mut numbers = Numbers::default();
        trace::read(path, |line| {
            total += line.hash_ids.len() as u64;
            check_size(requests.len() as u64 + 1, total)?;
            let mut parent = None;
            let number = |&id: &u64| *parent.insert(numbers.of(parent, id));
            let full = &line.hash_ids[..(line.input_length / BLOCK_TOKENS) as usize];
            requests.push(Request {
                at: line.timestamp / 1e3,
                follows: false,
                counted: true,
                prompt_tokens: line.input_length,
                output_tokens: line.output_length,
                blocks: full.iter().map(number).collect(),
            });
            Ok(())
        })?;
        let start = requests.iter().map(|request| request.at).fold(f64::INFINITY, f64::min);
        requests.iter_mut().for_each(|request| request.at -= start);
        Ok(Self { requests, distinct_blocks: numbers.names.len() })
    }

    pub fn of_users(users: Users) -> anyhow::Result<Self> {
        let Users { context, question_tokens, .. } = users;
        ensure!((1..=TOKENS_MAX).contains(&context), "a context has 1 to {TOKENS_MAX} tokens");
        let requests = users.users.saturating_mul(users.turns.saturating_add(1));
        check_size(requests, requests.saturating_mul(context / BLOCK_TOKENS))?;
        let lasting = context.saturating_sub(question_tokens) / BLOCK_TOKENS;
        let shared = lasting.min((context as f64 * users.shared_fraction) as u64 / BLOCK_TOKENS);

        let mut workload = Self::default();
        let mut random = fastrand::Rng::with_seed(0);
        let common = workload.extended(&[], shared);
        for _ in 0..users.users {
            let own = workload.extended(&common, lasting);
            for turn in 0..=users.turns {
                let request = Request {
                    at: -(1.0 - random.f64()).ln() * users.think_seconds,
                    follows: turn > 0,
                    counted: turn > 0,
                    prompt_tokens: context,
                    output_tokens: 0,
                    blocks: workload.extended(&own, context / BLOCK_TOKENS),
                };
                workload.requests.push(request);
            }
        }
        Ok(workload)
    }

    /// Gives a length to the answers that have none.
    pub fn assume_output_tokens(&mut self, tokens: u64) -> usize {
        let unknown = self.requests.iter_mut().filter(|request| request.output_tokens == 0);
        unknown.map(|request| request.output_tokens = tokens).count()
    }

    pub fn speed_up(&mut self, factor: f64) {
        self.requests.iter_mut().for_each(|request| request.at /= factor);
    }

    pub fn requests(&self) -> usize {
        self.requests.len()
    }

    pub fn prompt_tokens(&self) -> u64 {
        self.requests.iter().map(|request| request.prompt_tokens).sum()
    }

    pub fn mean_prompt_tokens(&self) -> u64 {
        self.prompt_tokens() / self.requests.len().max(1) as u64
    }

    pub fn output_tokens(&self) -> u64 {
        self.requests.iter().map(|request| request.output_tokens).sum()
    }

    /// A prompt and its answer together.
    pub fn longest_request_tokens(&self) -> u64 {
        self.requests.iter().map(|r| r.prompt_tokens + r.output_tokens).max().unwrap_or(0)
    }

    /// What a cache would need in order never to evict.
    pub fn distinct_tokens(&self) -> u64 {
        self.distinct_blocks as u64 * BLOCK_TOKENS
    }

    /// `prefix` and then new blocks, `len` in all.
    fn extended(&mut self, prefix: &[Block], len: u64) -> Vec<Block> {
        let first = self.distinct_blocks as Block;
        self.distinct_blocks += len as usize - prefix.len();
        prefix.iter().copied().chain(first..self.distinct_blocks as Block).collect()
    }
}

fn check_size(requests: u64, blocks: u64) -> anyhow::Result<()> {
    ensure!(requests <= REQUESTS_MAX, "a workload may have {REQUESTS_MAX} requests at most");
    let tokens_max = BLOCKS_MAX * BLOCK_TOKENS;
    ensure!(blocks <= BLOCKS_MAX, "a workload may have {tokens_max} prompt tokens at most");
    Ok(())
}
