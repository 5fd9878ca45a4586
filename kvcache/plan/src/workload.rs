//! The requests to simulate: read from a trace, or generated for users who return to their
//! contexts.

use std::path::Path;

use anyhow::ensure;
use hashbrown::HashMap;

use crate::trace::{self, BLOCK_TOKENS, TOKENS_MAX};

/// The most blocks that all prompts together may have. Their ids then take 512 MiB.
const BLOCKS_MAX: u64 = 1 << 27;
const REQUESTS_MAX: u64 = 1 << 22;

/// A block's id, counted from zero. Like a key, it identifies the block's tokens and all before
/// them.
pub(crate) type Block = u32;

#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// When the request is sent, in seconds from the start. For a follow-up, it is from the end of
    /// the previous request.
    pub at: f64,
    /// Whether the request waits for the one before it in the list to end.
    pub is_follow_up: bool,
    /// False for a request that only warms the caches, and is left out of the results.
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

/// A generated workload. Each user sends a context with a new question, waits for the answer,
/// thinks, and asks again.
#[derive(Clone, Copy, Debug)]
pub struct Users {
    pub users: u64,
    /// The tokens in each prompt, including the question.
    pub context: u64,
    /// The share of the context, at its start, that all users have in common.
    pub shared_fraction: f64,
    pub question_tokens: u64,
    /// Each user's turns after the first, which fills the caches and is not counted.
    pub turns: u64,
    /// The mean time between an answer and the next question. It is exponentially distributed.
    pub think_seconds: f64,
}

/// A block's parent and its id in the trace. With the parent included, an id that the trace reuses
/// after another prefix is not a hit.
type TraceId = (Option<Block>, u64);

/// Gives a trace's blocks consecutive ids.
#[derive(Default)]
struct Interner {
    trace_ids: Vec<TraceId>,
    blocks: HashMap<TraceId, Block>,
}

impl Interner {
    fn intern(&mut self, parent: Option<Block>, id: u64) -> Block {
        // Most blocks were numbered straight after their parent. Trying that saves a hash lookup.
        let guess = parent.map_or(0, |parent| parent + 1);
        if self.trace_ids.get(guess as usize) == Some(&(parent, id)) {
            return guess;
        }
        *self.blocks.entry((parent, id)).or_insert_with(|| {
            self.trace_ids.push((parent, id));
            self.trace_ids.len() as Block - 1
        })
    }
}

impl Workload {
    pub fn read_trace(path: &Path) -> anyhow::Result<Self> {
        let (mut requests, mut total) = (Vec::new(), 0);
        let mut interner = Interner::default();
        trace::read(path, |line| {
            total += line.hash_ids.len() as u64;
            check_size(requests.len() as u64 + 1, total)?;
            let mut parent = None;
            let number = |&id: &u64| *parent.insert(interner.intern(parent, id));
            let full = &line.hash_ids[..(line.input_length / BLOCK_TOKENS) as usize];
            requests.push(Request {
                at: line.timestamp / 1e3,
                is_follow_up: false,
                counted: true,
                prompt_tokens: line.input_length,
                output_tokens: line.output_length,
                blocks: full.iter().map(number).collect(),
            });
            Ok(())
        })?;
        let start = requests.iter().map(|request| request.at).fold(f64::INFINITY, f64::min);
        requests.iter_mut().for_each(|request| request.at -= start);
        Ok(Self { requests, distinct_blocks: interner.trace_ids.len() })
    }

    /// The tokens of each request's prompt, and the ids of its full blocks. Prompts share an id only
    /// if they are the same up to the end of that block.
    pub fn prompts(&self) -> impl Iterator<Item = (u64, &[u32])> {
        self.requests.iter().map(|request| (request.prompt_tokens, &request.blocks[..]))
    }

    pub fn of_users(users: Users) -> anyhow::Result<Self> {
        let Users { context, question_tokens, .. } = users;
        ensure!((1..=TOKENS_MAX).contains(&context), "a context has 1 to {TOKENS_MAX} tokens");
        let requests = users.users.saturating_mul(users.turns.saturating_add(1));
        check_size(requests, requests.saturating_mul(context / BLOCK_TOKENS))?;
        let reused = context.saturating_sub(question_tokens) / BLOCK_TOKENS;
        let shared = reused.min((context as f64 * users.shared_fraction) as u64 / BLOCK_TOKENS);

        let mut workload = Self::default();
        let mut random = fastrand::Rng::with_seed(0);
        let common = workload.extended(&[], shared);
        for _ in 0..users.users {
            let own = workload.extended(&common, reused);
            for turn in 0..=users.turns {
                let request = Request {
                    at: -(1.0 - random.f64()).ln() * users.think_seconds,
                    is_follow_up: turn > 0,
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

    /// Gives a length to the answers that have none, and returns how many there were.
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

    /// The length of the longest request, counting both its prompt and its answer.
    pub fn longest_request_tokens(&self) -> u64 {
        self.requests.iter().map(|r| r.prompt_tokens + r.output_tokens).max().unwrap_or(0)
    }

    /// The capacity that a cache would need in order never to evict.
    pub fn distinct_tokens(&self) -> u64 {
        self.distinct_blocks as u64 * BLOCK_TOKENS
    }

    /// Returns `prefix` followed by new blocks, `len` blocks in all.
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
