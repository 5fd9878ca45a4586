//! Prefix keys. The format is public: docs/protocol.md defines it and has test vectors.

use std::cmp::Reverse;
use std::num::NonZeroUsize;

use sha2::{Digest, Sha256};

pub const KEY_BYTES: usize = 32;

/// Names one block of KV and, through the hash chain, every token before it.
pub type Key = [u8; KEY_BYTES];

/// What an [`Extra`] describes. The tag keeps equal bytes of two kinds apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum ExtraTag {
    Salt = 1,
    Lora = 2,
    Media = 3,
    PromptEmbeds = 4,
    /// Confines a chain to the engine that drew these random bytes.
    Scope = 5,
    /// The start of a sequence whose keys each cover some tokens after their block.
    FirstTokens = 6,
    /// The engine's own hash of the block, where that may cover inputs that no other tag does.
    EngineHash = 7,
}

impl ExtraTag {
    pub fn from_name(name: &str) -> Option<Self> {
        match name {
            "salt" => Some(Self::Salt),
            "lora" => Some(Self::Lora),
            "media" => Some(Self::Media),
            "prompt_embeds" => Some(Self::PromptEmbeds),
            "scope" => Some(Self::Scope),
            "first_tokens" => Some(Self::FirstTokens),
            "engine_hash" => Some(Self::EngineHash),
            _ => None,
        }
    }
}

/// Something besides tokens that changes the KV of `block`, and so of every block after it.
#[derive(Clone, Debug)]
pub struct Extra {
    pub block: usize,
    pub tag: ExtraTag,
    pub value: Vec<u8>,
}

/// The keys of a growing token sequence, one for each full block.
#[derive(Clone, Debug)]
pub struct KeyChain {
    namespace: Key,
    block_bytes: usize,
    /// Extras of the blocks not yet hashed, the next one last.
    extras: Vec<Extra>,
    keys: Vec<Key>,
    /// The encoded tokens of the unfinished block.
    partial: Vec<u8>,
}

impl KeyChain {
    /// Extras of one block are hashed in the order given.
    pub fn new(namespace: Key, block_tokens: NonZeroUsize, mut extras: Vec<Extra>) -> Self {
        extras.sort_by_key(|extra| extra.block);
        extras.reverse();
        Self {
            namespace,
            block_bytes: block_tokens.get().saturating_mul(size_of::<u32>()),
            extras,
            keys: Vec::new(),
            partial: Vec::new(),
        }
    }

    /// These are hashed after any extras that their blocks already have. None of them may be for a
    /// block that has been hashed.
    pub fn add_extras(&mut self, extras: Vec<Extra>) {
        if !extras.is_empty() {
            self.extras.splice(..0, extras.into_iter().rev());
            self.extras.sort_by_key(|extra| Reverse(extra.block));
        }
    }

    pub fn extend(&mut self, mut tokens: &[u32]) {
        while !tokens.is_empty() {
            let missing = (self.block_bytes - self.partial.len()).div_ceil(size_of::<u32>());
            let (now, later) = tokens.split_at(missing.min(tokens.len()));
            let filled = self.partial.len();
            self.partial.resize(filled + size_of_val(now), 0);
            for (bytes, token) in self.partial[filled..].as_chunks_mut().0.iter_mut().zip(now) {
                *bytes = token.to_le_bytes();
            }
            if self.partial.len() == self.block_bytes {
                self.finish_block();
            }
            tokens = later;
        }
    }

    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    fn finish_block(&mut self) {
        let mut hasher = Sha256::new();
        hasher.update(self.keys.last().unwrap_or(&self.namespace));
        hasher.update(&self.partial);
        while let Some(extra) = self.extras.pop_if(|extra| extra.block == self.keys.len()) {
            hasher.update([extra.tag as u8]);
            hasher.update((extra.value.len() as u64).to_le_bytes());
            hasher.update(&extra.value);
        }
        self.keys.push(hasher.finalize().into());
        self.partial.clear();
    }
}
