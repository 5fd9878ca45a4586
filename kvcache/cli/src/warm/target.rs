//! The blocks that the daemon must have for a prompt to hit in full.

use anyhow::ensure;
use kvcache_core::{CacheKind, Namespace};
use kvcache_proto::v1;

use crate::admin::prefix::{self, Keys};
use crate::endpoint::Model;

#[derive(Debug, thiserror::Error)]
#[error("later requests would share {tokens} tokens, which do not fill a block of {block}")]
pub struct TooShort {
    tokens: usize,
    block: usize,
}

pub struct Target {
    pub keys: Keys,
    namespaces: Vec<Namespace>,
}

impl Target {
    pub fn new(
        models: &[v1::Model],
        model: &Model,
        tokens: &[u32],
        salt: Option<&str>,
    ) -> anyhow::Result<Self> {
        let namespaces = namespaces_in_use(models, model)?;
        // A hit ends where a block of every kind of cache does.
        let sizes = || namespaces.iter().map(|own| own.block_tokens as usize);
        let is_boundary = |end: &usize| sizes().all(|size| end.is_multiple_of(size));
        let end = (0..=tokens.len()).rfind(is_boundary).unwrap_or(0);
        ensure!(end > 0, TooShort { tokens: tokens.len(), block: sizes().max().unwrap_or(0) });
        Ok(Self { keys: Keys::new(namespaces.clone(), &tokens[..end], salt)?, namespaces })
    }

    /// The tokens that `reply` has in every kind of the model's cache.
    pub fn tokens_in(&self, reply: &v1::PrefixResponse) -> usize {
        let parts = || self.namespaces.iter().zip(&reply.ends);
        let longest = |kind: CacheKind| {
            let of_kind = parts().filter(|(own, _)| own.model.kind == kind);
            of_kind.map(|(own, &end)| own.block_tokens as usize * end as usize).max()
        };
        parts().filter_map(|(own, _)| longest(own.model.kind)).min().unwrap_or(0)
    }
}

/// Leaves out what older weights or settings have left under the same name, where that is known.
/// An engine announces only the first of its kinds of cache.
pub fn namespaces_in_use(models: &[v1::Model], model: &Model) -> anyhow::Result<Vec<Namespace>> {
    let names: Vec<_> =
        [&model.name].into_iter().chain(&model.aliases).map(String::as_str).collect();
    let is_attached = |own: &v1::Model| own.engines > 0;
    let is_stale = |own: &v1::Model| {
        !is_attached(own) && models.iter().any(|other| is_attached(other) && other.name == own.name)
    };
    let current: Vec<_> = models.iter().filter(|own| !is_stale(own)).cloned().collect();
    prefix::namespaces(&current, &names)
}
