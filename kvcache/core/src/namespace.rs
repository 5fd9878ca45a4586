//! Namespaces: sets of engines whose KV bytes are interchangeable.

use std::fmt;

use hashbrown::HashMap;
use slab::Slab;

use crate::allocator::slot_bytes;
use crate::ids::NamespaceId;
use crate::{ByteSize, Error, Key, NAMESPACES_MAX};

pub const SHARDS_MAX: usize = u64::BITS as usize;
const SHARD_BYTES_MAX: u32 = 1 << 30;
const MODEL_NAME_BYTES_MAX: usize = 1024;

/// The kind of cache that a namespace holds. A hybrid model has a namespace for each of its kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// The model's first, and usually only, namespace of full attention.
    Main,
    FullAttention,
    Window,
    State,
}

impl CacheKind {
    /// Whether its blocks stand alone instead of forming chains.
    pub fn is_sparse(self) -> bool {
        matches!(self, Self::Window | Self::State)
    }

    fn suffix(self) -> &'static str {
        match self {
            Self::Main => "",
            Self::FullAttention => " (full attention)",
            Self::Window => " (window)",
            Self::State => " (state)",
        }
    }
}

/// A model's name and its kind of cache. On the wire, on the disk and in output, they are one
/// string such as `NAME (window)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelLabel {
    pub name: String,
    pub kind: CacheKind,
}

impl From<&str> for ModelLabel {
    fn from(label: &str) -> Self {
        let split = |kind: CacheKind| Some((label.strip_suffix(kind.suffix())?, kind));
        let kinds = [CacheKind::FullAttention, CacheKind::Window, CacheKind::State];
        let (name, kind) = kinds.into_iter().find_map(split).unwrap_or((label, CacheKind::Main));
        Self { name: name.into(), kind }
    }
}

impl fmt::Display for ModelLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, self.kind.suffix())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namespace {
    /// This covers all that changes KV bytes or their meaning, and starts every key chain.
    pub digest: Key,
    /// This plays no part in matching blocks.
    pub model: ModelLabel,
    pub block_tokens: u32,
    /// The size of each rank's shard of a block.
    pub shard_bytes: Vec<u32>,
    /// The NUMA node of each rank's GPU, where known. It guides placement, and not matching.
    pub shard_nodes: Vec<Option<u32>>,
}

impl Namespace {
    pub fn block_bytes(&self) -> u64 {
        self.shard_bytes.iter().copied().map(u64::from).sum()
    }

    /// The pool space that one block takes.
    pub fn block_footprint(&self) -> u64 {
        self.shard_bytes.iter().map(|&bytes| u64::from(slot_bytes(bytes))).sum()
    }

    /// `name` may be the model's name alone, or have this namespace's kind after it.
    pub fn is_of_model(&self, name: &str) -> bool {
        let suffix = name.strip_prefix(&self.model.name);
        suffix.is_some_and(|suffix| suffix.is_empty() || suffix == self.model.kind.suffix())
    }

    /// Whether `name` is this namespace's model, or at least eight leading digits of its digest.
    pub fn answers_to(&self, name: &str) -> bool {
        let digits: String = self.digest.iter().map(|byte| format!("{byte:02x}")).collect();
        self.is_of_model(name)
            || (name.len() >= 8 && digits.starts_with(&name.to_ascii_lowercase()))
    }

    pub fn bytes_per_token(&self) -> u64 {
        self.block_bytes().div_ceil(u64::from(self.block_tokens).max(1))
    }

    /// How many tokens a pool of this size holds when it serves this namespace alone.
    pub fn capacity_tokens(&self, pool_bytes: u64) -> u64 {
        (pool_bytes / self.block_footprint().max(1)).saturating_mul(self.block_tokens.into())
    }

    pub fn validate(&self) -> Result<(), Error> {
        let fault = if self.block_tokens == 0 {
            "block_tokens is zero".to_owned()
        } else if !(1..=SHARDS_MAX).contains(&self.shard_bytes.len()) {
            format!("a block has 1 to {SHARDS_MAX} shards, not {}", self.shard_bytes.len())
        } else if self.shard_bytes.iter().any(|bytes| !(1..=SHARD_BYTES_MAX).contains(bytes)) {
            format!("a shard holds from 1 byte to {}", ByteSize(SHARD_BYTES_MAX.into()))
        } else if self.shard_nodes.len() > self.shard_bytes.len() {
            "there are more shard_nodes than shards".to_owned()
        } else if self.model.name.len() + self.model.kind.suffix().len() > MODEL_NAME_BYTES_MAX {
            format!("the model name is longer than {MODEL_NAME_BYTES_MAX} bytes")
        } else {
            return Ok(());
        };
        Err(Error::InvalidNamespace(fault))
    }

    pub(crate) fn validate_shard(&self, shard: usize) -> Result<(), Error> {
        self.validate()?;
        let shards = self.shard_bytes.len();
        if shard < shards { Ok(()) } else { Err(Error::NoSuchShard { shard, shards }) }
    }
}

#[derive(Clone, Debug)]
pub struct NamespaceUsage {
    pub namespace: Namespace,
    pub blocks: u64,
}

/// The namespaces that have blocks in the pool. One that has been cleared keeps its entry until its
/// last block is removed, but its digest no longer finds it.
#[derive(Debug, Default)]
pub(crate) struct Namespaces {
    entries: Slab<NamespaceUsage>,
    by_digest: HashMap<Key, NamespaceId>,
}

impl Namespaces {
    pub fn find(&self, wanted: &Namespace) -> Result<Option<NamespaceId>, Error> {
        let Some(&id) = self.by_digest.get(&wanted.digest) else { return Ok(None) };
        let known = self.get(id);
        if (known.block_tokens, &known.shard_bytes) == (wanted.block_tokens, &wanted.shard_bytes) {
            Ok(Some(id))
        } else {
            Err(Error::NamespaceConflict)
        }
    }

    pub fn relabel(&mut self, namespace: &Namespace) {
        if let Ok(Some(id)) = self.find(namespace) {
            self.entries[usize::from(id)].namespace.model = namespace.model.clone();
        }
    }

    pub fn is_full(&self) -> bool {
        self.entries.len() >= NAMESPACES_MAX
    }

    pub fn get(&self, id: NamespaceId) -> &Namespace {
        &self.entries[usize::from(id)].namespace
    }

    pub fn add_block(&mut self, namespace: &Namespace) -> NamespaceId {
        let id = self.by_digest.get(&namespace.digest).copied().unwrap_or_else(|| {
            let id = self.insert_unlisted(namespace.clone());
            self.list(id);
            id
        });
        self.count_block(id);
        id
    }

    pub fn insert_unlisted(&mut self, namespace: Namespace) -> NamespaceId {
        self.entries.insert(NamespaceUsage { namespace, blocks: 0 }) as NamespaceId
    }

    pub fn count_block(&mut self, id: NamespaceId) {
        self.entries[usize::from(id)].blocks += 1;
    }

    /// Returns whether that was the namespace's last block, which frees its id.
    pub fn remove_block(&mut self, id: NamespaceId) -> bool {
        let blocks = &mut self.entries[usize::from(id)].blocks;
        *blocks -= 1;
        let is_empty = *blocks == 0;
        if is_empty {
            self.unlist(id);
            self.entries.remove(usize::from(id));
        }
        is_empty
    }

    pub fn list(&mut self, id: NamespaceId) {
        self.by_digest.insert(self.get(id).digest, id);
    }

    pub fn unlist(&mut self, id: NamespaceId) {
        if self.is_listed(id) {
            self.by_digest.remove(&self.entries[usize::from(id)].namespace.digest);
        }
    }

    pub fn is_listed(&self, id: NamespaceId) -> bool {
        self.by_digest.get(&self.get(id).digest) == Some(&id)
    }

    /// Those that have not been cleared.
    pub fn live(&self) -> impl Iterator<Item = (NamespaceId, &NamespaceUsage)> {
        self.iter().filter(|&(id, _)| self.is_listed(id))
    }

    pub fn of_model(&self, name: &str) -> impl Iterator<Item = (NamespaceId, &NamespaceUsage)> {
        self.iter().filter(|(id, usage)| usage.namespace.is_of_model(name) && self.is_listed(*id))
    }

    pub fn iter(&self) -> impl Iterator<Item = (NamespaceId, &NamespaceUsage)> {
        self.entries.iter().map(|(id, usage)| (id as NamespaceId, usage))
    }

    pub fn usage(&self) -> Vec<NamespaceUsage> {
        self.live().map(|(_, usage)| usage.clone()).collect()
    }
}
