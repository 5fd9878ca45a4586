//! Turns token ids into keys. The daemon never sees the tokens.

use std::fs::File;
use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use clap::Args;
use kvcache_core::{ByteSize, Extra, ExtraTag, Key, KeyChain, Namespace};
use kvcache_proto::{KEYS_PER_CALL_MAX, v1};
use serde_json::Value;

use crate::output::printable;

pub const NOT_CACHED: &str = "no tier has the start of this prompt: send it to the engine first, \
                              with the same tokens and cache_salt";
const FILE_BYTES_MAX: ByteSize = ByteSize(64 << 20);

#[derive(Debug, Args)]
pub struct Prompt {
    /// The model's name, or the start of its namespace, as `kvcache models` lists them
    #[arg(long, value_name = "NAME")]
    model: String,
    /// A file of the prompt's token ids: a reply from vLLM's /tokenize, a JSON list, or plain
    /// numbers. Give - to read standard input
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// The cache_salt that requests with this prompt use
    #[arg(long, value_name = "TEXT")]
    salt: Option<String>,
}

/// A prompt's keys in each of a model's namespaces.
pub struct Keys {
    pub tokens: usize,
    chains: Vec<(Namespace, KeyChain)>,
}

impl Prompt {
    pub fn keys(&self, models: &[v1::Model]) -> anyhow::Result<Keys> {
        let tokens =
            self.read().with_context(|| format!("cannot read tokens from {:?}", self.tokens))?;
        Keys::new(namespaces(models, &[&self.model])?, &tokens, self.salt.as_deref())
    }

    fn read(&self) -> anyhow::Result<Vec<u32>> {
        let file: Box<dyn Read> = if self.tokens.as_os_str() == "-" {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(&self.tokens)?)
        };
        let mut bytes = Vec::new();
        file.take(FILE_BYTES_MAX.0 + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= FILE_BYTES_MAX.0, "it is larger than {FILE_BYTES_MAX}");
        let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
        parse(text.context("it is not UTF-8 text")?.trim_start_matches('\u{feff}').trim())
    }
}

/// The namespaces that answer to any of a model's `names`.
pub fn namespaces(models: &[v1::Model], names: &[&str]) -> anyhow::Result<Vec<Namespace>> {
    let mut found = Vec::new();
    for model in models {
        let (mut digest, block_tokens) = (Key::default(), model.block_tokens);
        hex::decode_to_slice(&model.namespace, &mut digest)?;
        let (shard_bytes, shard_nodes) = Default::default();
        let model = model.name.as_str().into();
        found.push(Namespace { digest, model, block_tokens, shard_bytes, shard_nodes });
    }
    found.retain(|namespace| names.iter().any(|name| namespace.answers_to(name)));
    if found.is_empty() {
        let known: Vec<_> = models.iter().map(|model| printable(&model.name)).collect();
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        bail!("there is no model {:?}: the daemon has {known}", names.first().unwrap_or(&""));
    }
    Ok(found)
}

/// Errors give an item's position and never its value, since prompts are private.
fn parse(text: &str) -> anyhow::Result<Vec<u32>> {
    let not_an_id = |index: usize| format!("item {} is not a token id", index + 1);
    if !text.starts_with(['[', '{']) {
        let words =
            text.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
        return words
            .enumerate()
            .map(|(index, word)| word.parse().ok().with_context(|| not_an_id(index)))
            .collect();
    }
    let json: Value = serde_json::from_str(text)?;
    let list =
        json.get("tokens").unwrap_or(&json).as_array().context("it has no list of \"tokens\"")?;
    let id = |(index, item): (_, &Value)| {
        item.as_u64().and_then(|id| id.try_into().ok()).with_context(|| not_an_id(index))
    };
    list.iter().enumerate().map(id).collect()
}

impl Keys {
    pub fn new(
        namespaces: Vec<Namespace>,
        tokens: &[u32],
        salt: Option<&str>,
    ) -> anyhow::Result<Self> {
        let salt = salt.into_iter().filter(|salt| !salt.is_empty());
        let extras: Vec<_> =
            salt.map(|salt| Extra { block: 0, tag: ExtraTag::Salt, value: salt.into() }).collect();
        let mut chains = Vec::new();
        for namespace in namespaces {
            let block_tokens = NonZeroUsize::try_from(namespace.block_tokens as usize)?;
            let mut chain = KeyChain::new(namespace.digest, block_tokens, extras.clone());
            chain.extend(tokens);
            chains.push((namespace, chain));
        }
        let blocks: usize = chains.iter().map(|(_, chain)| chain.keys().len()).sum();
        ensure!(blocks <= KEYS_PER_CALL_MAX, "the prompt has more than {KEYS_PER_CALL_MAX} blocks");
        ensure!(blocks > 0, "the prompt's {} tokens do not fill a block", tokens.len());
        Ok(Self { tokens: tokens.len(), chains })
    }

    /// The key by which the daemon knows a pin of these prefixes.
    pub fn last(&self) -> Option<&Key> {
        self.chains.iter().rev().find_map(|(_, chain)| chain.keys().last())
    }

    pub fn prefixes(&self) -> Vec<v1::Prefix> {
        let prefix = |(namespace, chain): &(Namespace, KeyChain)| v1::Prefix {
            namespace: namespace.digest.to_vec().into(),
            keys: chain.keys().as_flattened().to_vec().into(),
        };
        self.chains.iter().map(prefix).collect()
    }

    /// The number of the prompt's tokens that `reply` covers, in the namespace that has the most.
    /// If the model has only recurrent state, one saved state covers every token before it.
    pub fn tokens_in(&self, reply: &v1::PrefixResponse) -> u64 {
        let is_sparse = self.chains.iter().all(|(namespace, _)| namespace.model.kind.is_sparse());
        let blocks = if is_sparse { &reply.ends } else { &reply.blocks };
        let tokens = |((namespace, _), &blocks): (&(Namespace, _), _)| {
            u64::from(namespace.block_tokens) * u64::from(blocks)
        };
        self.chains.iter().zip(blocks).map(tokens).max().unwrap_or(0)
    }
}
