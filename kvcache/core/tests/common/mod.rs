use std::num::NonZeroUsize;

use kvcache_core::{Key, KeyChain, Namespace};

pub fn namespace(id: u8, shard_bytes: &[u32]) -> Namespace {
    let shard_bytes = shard_bytes.to_vec();
    Namespace {
        digest: [id; 32],
        model: format!("model-{id}").as_str().into(),
        block_tokens: 1,
        shard_bytes,
        shard_nodes: Vec::new(),
    }
}

/// One key for each token.
pub fn keys(namespace: &Namespace, tokens: impl IntoIterator<Item = u32>) -> Vec<Key> {
    let mut chain = KeyChain::new(namespace.digest, NonZeroUsize::MIN, Vec::new());
    chain.extend(&tokens.into_iter().collect::<Vec<_>>());
    chain.keys().to_vec()
}
