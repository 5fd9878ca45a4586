//! The engine's memory of recent prompts. It stays in this process, and holds only hashes.

use std::ops::Range;

use kvcache_core::{Key, Recognition, Text};
use pyo3::prelude::*;

use crate::keys::KeyChain;
use crate::tokens::Tokens;

struct Prompt<'a, 'py> {
    tokens: Tokens<'py>,
    keys: &'a [Key],
    block_tokens: usize,
}

impl Text for Prompt<'_, '_> {
    type Error = PyErr;

    fn tokens(&self) -> usize {
        self.tokens.len()
    }

    fn read(&self, part: Range<usize>, into: &mut Vec<u32>) -> PyResult<()> {
        self.tokens.read(part, into)
    }

    fn prefix_hash(&self, position: usize) -> u32 {
        let key = self.keys.get(position / self.block_tokens).or(self.keys.last());
        key.and_then(|key| key.first_chunk()).map_or(0, |start| u32::from_le_bytes(*start))
    }
}

#[pyclass]
pub struct RecentText(kvcache_core::RecentText);

#[pymethods]
impl RecentText {
    #[new]
    fn new(seed: u64) -> Self {
        Self(kvcache_core::RecentText::new(seed))
    }

    /// Remembers a prompt, and says how many of its tokens from `start` on were seen lately in this
    /// `scope`. If they were behind another start, it also says how many tokens changed.
    fn observe(
        &mut self,
        scope: &[u8],
        tokens: Tokens<'_>,
        chain: &KeyChain,
        start: usize,
    ) -> PyResult<(usize, usize)> {
        let prompt = Prompt {
            tokens,
            keys: chain.chain.keys(),
            block_tokens: chain.block_tokens.get() as usize,
        };
        let found = self.0.recognise(scope, &prompt, start)?;
        self.0.remember(scope, &prompt, start)?;
        Ok(match found {
            Recognition::Unknown => (0, 0),
            Recognition::Repeated { tokens } => (tokens, 0),
            Recognition::Moved { tokens, changed_tokens } => (tokens, changed_tokens),
        })
    }
}
