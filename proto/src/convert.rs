//! Converts between wire messages and the core's types.

use std::num::{NonZeroU32, NonZeroU64};

use kvcache_core::{Extent, Grant, KEY_BYTES, Key, Namespace, PromptPart};
use tonic::Status;

use crate::{KEYS_PER_CALL_MAX, PARTS_MAX, PROMPTS_MAX, v1};

pub fn parse_keys(joined: &[u8]) -> Result<&[Key], Status> {
    match joined.as_chunks() {
        (keys, []) if keys.len() <= KEYS_PER_CALL_MAX => Ok(keys),
        (keys, []) => Err(Status::invalid_argument(format!(
            "{} keys exceed the limit of {KEYS_PER_CALL_MAX} in one call",
            keys.len()
        ))),
        _ => Err(Status::invalid_argument(format!(
            "keys has {} bytes, which is not a whole number of {KEY_BYTES}-byte keys",
            joined.len()
        ))),
    }
}

fn parse_key(field: &str, bytes: &[u8]) -> Result<Key, Status> {
    bytes.try_into().map_err(|_| {
        Status::invalid_argument(format!("{field} has {} bytes, not {KEY_BYTES}", bytes.len()))
    })
}

pub fn parse_namespace(namespace: Option<&v1::Namespace>) -> Result<Namespace, Status> {
    namespace.ok_or_else(|| Status::invalid_argument("namespace is missing"))?.parse()
}

impl v1::Job {
    pub fn parse_parent(&self) -> Result<Key, Status> {
        parse_key("parent", &self.parent)
    }
}

impl v1::MatchRequest {
    pub fn parse_parts(&self) -> Result<Vec<PromptPart<'_>>, Status> {
        if !(1..=PARTS_MAX).contains(&self.parts.len()) {
            let fault = format!("a match has 1 to {PARTS_MAX} parts, not {}", self.parts.len());
            return Err(Status::invalid_argument(fault));
        }
        self.parts.iter().map(v1::Part::parse).collect()
    }
}

impl v1::DuplicatesRequest {
    /// The keys of each cached prompt, and of each expiring one.
    pub fn parse_prompts(&self) -> Result<[Vec<&[Key]>; 2], Status> {
        let expiring = || self.expiring.iter().map(|prompt| &prompt.keys);
        let bytes: usize = self.cached.iter().chain(expiring()).map(|keys| keys.len()).sum();
        if self.cached.len() + self.expiring.len() > PROMPTS_MAX
            || bytes > KEYS_PER_CALL_MAX * KEY_BYTES
        {
            return Err(Status::invalid_argument(format!(
                "a call has at most {PROMPTS_MAX} prompts, with {KEYS_PER_CALL_MAX} keys in all"
            )));
        }
        let cached: Result<_, _> = self.cached.iter().map(|keys| parse_keys(keys)).collect();
        Ok([cached?, expiring().map(|keys| parse_keys(keys)).collect::<Result<_, _>>()?])
    }
}

impl v1::Deeper {
    pub fn parse_namespaces(&self, parts: &[PromptPart]) -> Result<Vec<Namespace>, Status> {
        let sizes = self.namespaces.iter().map(|namespace| namespace.block_tokens);
        if !sizes.eq(parts.iter().map(|part| part.block_tokens.get())) {
            let fault = "deeper needs one namespace for each part, with the same block_tokens";
            return Err(Status::invalid_argument(fault));
        }
        self.namespaces.iter().map(v1::Namespace::parse).collect()
    }
}

impl v1::ReportRequest {
    /// A report that has only totals needs no namespace.
    pub fn parse_namespace(&self) -> Result<Key, Status> {
        match self.requests.is_empty() && self.prefill_tokens_per_second == 0.0 {
            true => Ok(Key::default()),
            false => parse_key("namespace", &self.namespace),
        }
    }
}

impl v1::Part {
    fn parse(&self) -> Result<PromptPart<'_>, Status> {
        Ok(PromptPart {
            keys: parse_keys(&self.keys)?,
            block_tokens: NonZeroU32::new(self.block_tokens)
                .ok_or(Status::invalid_argument("a part's block_tokens is zero"))?,
            reach_tokens: NonZeroU64::new(self.reach_tokens),
            is_chunked: self.chunked,
        })
    }
}

impl From<PromptPart<'_>> for v1::Part {
    fn from(PromptPart { keys, block_tokens, reach_tokens, is_chunked }: PromptPart) -> Self {
        Self {
            keys: keys.as_flattened().to_vec().into(),
            block_tokens: block_tokens.get(),
            reach_tokens: reach_tokens.map_or(0, NonZeroU64::get),
            chunked: is_chunked,
        }
    }
}

impl v1::Namespace {
    pub fn parse(&self) -> Result<Namespace, Status> {
        let namespace = Namespace {
            digest: parse_key("namespace.digest", &self.digest)?,
            model: self.model.as_str().into(),
            block_tokens: self.block_tokens,
            shard_bytes: self.shard_bytes.clone(),
            shard_nodes: self.shard_nodes.iter().map(|&node| node.try_into().ok()).collect(),
        };
        namespace.validate().map_err(|error| Status::invalid_argument(error.to_string()))?;
        Ok(namespace)
    }
}

impl From<Namespace> for v1::Namespace {
    fn from(
        Namespace { digest, model, block_tokens, shard_bytes, shard_nodes }: Namespace,
    ) -> Self {
        let shard_nodes =
            shard_nodes.iter().map(|node| node.map_or(-1, u32::cast_signed)).collect();
        Self {
            digest: digest.to_vec().into(),
            model: model.to_string(),
            block_tokens,
            shard_bytes,
            shard_nodes,
        }
    }
}

impl From<Grant> for v1::BeginResponse {
    fn from(grant: Grant) -> Self {
        let extent = |Extent { segment, offset, len }| v1::Extent { segment, offset, length: len };
        Self {
            lease: grant.lease,
            skipped_blocks: grant.skipped as u32,
            blocks: grant.blocks as u32,
            extents: grant.extents.into_iter().map(extent).collect(),
            promoted_blocks: grant.promoted,
            promoted_extents: grant.promoted_extents.into_iter().map(extent).collect(),
            more: false,
        }
    }
}
