//! Notices when a prompt repeats the text of a recent one behind a start that differs.
//!
//! It keeps the hashes of short runs of tokens, sampled at a fixed stride. To look a place up, it
//! tries every shift within one stride, so it finds text that has moved by any number of tokens. It
//! therefore reads only a small part of a prompt. Its memory is fixed: new hashes replace old ones.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::quality::FixedState;

const RUN_TOKENS: usize = 6;
const STRIDE: usize = 128;
/// A prompt's first tokens are sampled more densely, so that short prompts are recognised too.
const SHORT_STRIDE: usize = 32;
const SHORT_TOKENS: usize = 1024;
/// So are the tokens just after a hit's end, to show how many of them change.
const DENSE_STRIDE: usize = 4;
const DENSE_TOKENS: usize = 128;
const PLACES_MAX: usize = 7;
/// This is 2 MiB, and the runs of about sixteen million tokens.
const ENTRIES: usize = 1 << 17;

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    /// The half of the run's hash that does not choose the entry.
    check: u32,
    /// The number of the last prompt that had the run.
    prompt: u32,
    position: u32,
    /// A hash of all that came before the run in its prompt.
    prefix: u32,
}

fn slot(hash: u64) -> usize {
    hash as usize % ENTRIES
}

fn check(hash: u64) -> u32 {
    (hash >> u32::BITS) as u32
}

/// A prompt, which is read only in parts.
pub trait Text {
    type Error;

    fn tokens(&self) -> usize;
    fn read(&self, part: Range<usize>, into: &mut Vec<u32>) -> Result<(), Self::Error>;
    /// A hash of the tokens before `position`. It may cover some later ones too, up to a block.
    fn prefix_hash(&self, position: usize) -> u32;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recognition {
    Unknown,
    /// Most of it was seen lately, after the same start.
    Repeated {
        tokens: usize,
    },
    /// Most of it was seen lately, but its first `changed_tokens` were not.
    Moved {
        tokens: usize,
        changed_tokens: usize,
    },
}

#[derive(Debug)]
pub struct RecentText {
    entries: Vec<Entry>,
    hasher: FixedState,
    prompts: u32,
}

impl RecentText {
    /// With a secret `seed`, nobody can make runs collide on purpose.
    pub fn new(seed: u64) -> Self {
        Self {
            entries: vec![Entry::default(); ENTRIES],
            hasher: FixedState::with_seed(seed),
            prompts: 0,
        }
    }

    /// Compares the text from `start` on with earlier texts of the same `scope`, and no others.
    pub fn recognise<T: Text>(
        &self,
        scope: &[u8],
        text: &T,
        start: usize,
    ) -> Result<Recognition, T::Error> {
        let stride = if text.tokens() <= SHORT_TOKENS { SHORT_STRIDE } else { STRIDE };
        Search { recent: self, scope: self.hasher.hash_one(scope), text, stride }.recognise(start)
    }

    /// `start` is where its hit ended.
    pub fn remember<T: Text>(
        &mut self,
        scope: &[u8],
        text: &T,
        start: usize,
    ) -> Result<(), T::Error> {
        let (scope, end) =
            (self.hasher.hash_one(scope), text.tokens().saturating_sub(RUN_TOKENS - 1));
        let positions = (0..end.min(SHORT_TOKENS))
            .step_by(SHORT_STRIDE)
            .chain((SHORT_TOKENS..end).step_by(STRIDE))
            .chain((start..end.min(start.saturating_add(DENSE_TOKENS))).step_by(DENSE_STRIDE));
        self.prompts = self.prompts.wrapping_add(1);
        // Each loop does one thing for all runs, so that the CPU can overlap its cache misses.
        let positions = Vec::from_iter(positions);
        let mut columns = [const { Vec::new() }; RUN_TOKENS];
        for (offset, column) in columns.iter_mut().enumerate() {
            column.reserve(positions.len());
            positions.iter().try_for_each(|at| text.read(at + offset..at + offset + 1, column))?;
        }
        let sample = |(index, &position): (usize, &usize)| {
            let run = columns.each_ref().map(|column| column[index]);
            let (hash, prefix) =
                (self.hasher.hash_one((scope, &run[..])), text.prefix_hash(position));
            let (prompt, position) = (self.prompts, position as u32);
            (slot(hash), Entry { check: check(hash), prompt, position, prefix })
        };
        for (slot, entry) in Vec::from_iter(positions.iter().enumerate().map(sample)) {
            self.entries[slot] = entry;
        }
        Ok(())
    }
}

/// A run of the present prompt that an earlier prompt had.
#[derive(Clone, Copy, Debug)]
struct Known {
    position: usize,
    prompt: u32,
    /// How many tokens later it comes now, modulo 2^32.
    shift: u32,
    has_same_prefix: bool,
}

struct Search<'a, T> {
    recent: &'a RecentText,
    scope: u64,
    text: &'a T,
    stride: usize,
}

impl<T: Text> Search<'_, T> {
    /// Tries a few places, each in the middle of the share of the text that it stands for.
    fn recognise(&self, start: usize) -> Result<Recognition, T::Error> {
        let tokens = self.text.tokens().saturating_sub(start);
        let span = tokens.saturating_sub(RUN_TOKENS - 1 + self.stride);
        let places = (span / self.stride).min(PLACES_MAX);
        let (mut unknown, mut repeated, mut moved) = (0, 0, Vec::new());
        for place in 0..places {
            match self.find(start + span * (2 * place + 1) / (2 * places) - self.stride / 2)? {
                Some(run) if run.has_same_prefix => repeated += 1,
                Some(run) => moved.push(run.position),
                None if 2 * (unknown + 1) >= places => return Ok(Recognition::Unknown),
                None => unknown += 1,
            }
        }
        if 2 * repeated > places {
            return Ok(Recognition::Repeated { tokens: tokens * repeated / places });
        }
        if 2 * moved.len() <= places.max(2) {
            return Ok(Recognition::Unknown);
        }
        let changed_tokens = (self.end_of_change(start..moved[0])? - start).max(1);
        Ok(Recognition::Moved { tokens: tokens * moved.len() / places, changed_tokens })
    }

    /// Where the known text resumes. `within` starts at a hit's end, and ends at a known run.
    fn end_of_change(&self, within: Range<usize>) -> Result<usize, T::Error> {
        let Range { start: mut unknown, end: mut known } = within;
        // A hit ends with a whole block, so the change can begin some tokens later.
        for run in self.known_runs(unknown..known.min(unknown + DENSE_TOKENS))? {
            if run.shift != 0 || run.position != unknown {
                return Ok(run.position);
            }
            unknown = known.min(unknown + DENSE_STRIDE);
        }
        while known - unknown > 2 * self.stride {
            let middle = (unknown + known - self.stride) / 2;
            match self.find(middle)? {
                Some(run) => known = run.position,
                None => unknown = middle + self.stride,
            }
        }
        Ok(self.known_runs(unknown..known)?.first().map_or(known, |run| run.position))
    }

    /// Finds known text within one stride. A common phrase is known almost everywhere, so a run
    /// counts only if the next sample of the same prompt follows it.
    fn find(&self, first: usize) -> Result<Option<Known>, T::Error> {
        for run in self.known_runs(first..first + self.stride)? {
            let next = run.position + self.stride;
            if self
                .known_runs(next..next + 1)?
                .iter()
                .any(|own| (own.prompt, own.shift) == (run.prompt, run.shift))
            {
                return Ok(Some(run));
            }
        }
        Ok(None)
    }

    fn known_runs(&self, positions: Range<usize>) -> Result<Vec<Known>, T::Error> {
        let RecentText { entries, hasher, .. } = self.recent;
        let mut tokens = Vec::with_capacity(positions.len() + RUN_TOKENS);
        self.text.read(positions.start..positions.end + RUN_TOKENS - 1, &mut tokens)?;
        let hashes = Vec::from_iter(
            tokens.windows(RUN_TOKENS).map(|run| hasher.hash_one((self.scope, run))),
        );
        // The reads are in a loop of their own, so that the CPU can overlap their cache misses.
        let found = Vec::from_iter(hashes.iter().map(|&run| entries[slot(run)]));
        let runs = positions.zip(tokens.windows(RUN_TOKENS)).zip(hashes.into_iter().zip(found));
        let known = runs.filter_map(|((position, run), (hash, entry))| {
            // One token over and over is no sign of the same text: it stands in for any image.
            let is_known = entry.check == check(hash) && run.iter().any(|token| *token != run[0]);
            is_known.then(|| {
                let shift = (position as u32).wrapping_sub(entry.position);
                let has_same_prefix = shift == 0 && entry.prefix == self.text.prefix_hash(position);
                Known { position, prompt: entry.prompt, shift, has_same_prefix }
            })
        });
        Ok(known.collect())
    }
}
