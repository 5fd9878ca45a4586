//! Namespaces and key chains.

use std::num::NonZeroU32;

use kvcache_core::{Extra, ExtraTag, KEY_BYTES, Key};
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::tokens::Tokens;

/// Tokens are converted this many at a time, so that they are hashed while still in the L1 cache.
const BATCH_TOKENS: usize = 2048;

#[pyclass(frozen)]
pub struct Namespace(pub kvcache_core::Namespace);

#[pymethods]
impl Namespace {
    #[new]
    #[pyo3(signature = (digest, model, block_tokens, shard_bytes, shard_nodes = Vec::new()))]
    fn new(
        digest: Key,
        model: &str,
        block_tokens: u32,
        shard_bytes: Vec<u32>,
        shard_nodes: Vec<Option<u32>>,
    ) -> PyResult<Self> {
        let model = model.into();
        let namespace =
            kvcache_core::Namespace { digest, model, block_tokens, shard_bytes, shard_nodes };
        namespace.validate().map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(Self(namespace))
    }
}

/// A block, the name of a tag, and a value.
type NamedExtra = (usize, String, Vec<u8>);

fn parse_extras(extras: Vec<NamedExtra>) -> PyResult<Vec<Extra>> {
    let parse = |(block, name, value): NamedExtra| match ExtraTag::from_name(&name) {
        Some(tag) => Ok(Extra { block, tag, value }),
        None => Err(PyValueError::new_err(format!("unknown kind of extra: {name:?}"))),
    };
    extras.into_iter().map(parse).collect()
}

#[pyclass]
pub struct KeyChain {
    namespace: Key,
    pub block_tokens: NonZeroU32,
    pub chain: kvcache_core::KeyChain,
}

#[pymethods]
impl KeyChain {
    #[new]
    #[pyo3(signature = (digest, block_tokens, extras = Vec::new()))]
    fn new(digest: Key, block_tokens: NonZeroU32, extras: Vec<NamedExtra>) -> PyResult<Self> {
        let extras = parse_extras(extras)?;
        let chain = kvcache_core::KeyChain::new(digest, block_tokens.try_into()?, extras);
        Ok(Self { namespace: digest, block_tokens, chain })
    }

    #[pyo3(signature = (tokens, extras = Vec::new()))]
    fn extend(&mut self, tokens: Tokens<'_>, extras: Vec<NamedExtra>) -> PyResult<()> {
        self.chain.add_extras(parse_extras(extras)?);
        let mut batch = Vec::with_capacity(BATCH_TOKENS.min(tokens.len()));
        for start in (0..tokens.len()).step_by(BATCH_TOKENS) {
            batch.clear();
            tokens.read(start..tokens.len().min(start + BATCH_TOKENS), &mut batch)?;
            self.chain.extend(&batch);
        }
        Ok(())
    }

    fn __len__(&self) -> usize {
        self.chain.keys().len()
    }

    /// The keys of blocks `start` to `stop`, joined.
    fn keys<'py>(
        &self,
        py: Python<'py>,
        start: usize,
        stop: usize,
    ) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, self.slice(start, stop)?.as_flattened()))
    }

    /// The key before `block`.
    fn parent<'py>(&self, py: Python<'py>, block: usize) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, self.slice(0, block)?.last().unwrap_or(&self.namespace)))
    }
}

impl KeyChain {
    pub fn slice(&self, start: usize, stop: usize) -> PyResult<&[Key]> {
        self.chain.keys().get(start..stop).ok_or_else(|| {
            PyIndexError::new_err(format!("no blocks {start} to {stop} in {}", self.__len__()))
        })
    }
}

/// A prompt's keys, as their chain or joined. Only joined keys can be sent to another process.
#[derive(FromPyObject)]
pub enum Keys<'py> {
    Chain(PyRef<'py, KeyChain>),
    Joined(Bound<'py, PyBytes>),
}

impl Keys<'_> {
    pub fn as_slice(&self) -> PyResult<&[Key]> {
        match self {
            Self::Chain(own) => Ok(own.chain.keys()),
            Self::Joined(bytes) => split_keys(bytes.as_bytes()),
        }
    }
}

pub fn split_keys(joined: &[u8]) -> PyResult<&[Key]> {
    match joined.as_chunks() {
        (keys, []) => Ok(keys),
        _ => Err(PyValueError::new_err(format!("each key has {KEY_BYTES} bytes"))),
    }
}
