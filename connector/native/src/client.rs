//! The scheduler's connection, which only looks up.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use kvcache_client::{Error, Identity};
use kvcache_core::Wanted;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;

use crate::keys::{KeyChain, Namespace};

pyo3::create_exception!(_native, DaemonError, PyException, "The daemon cannot be used just now.");

pub fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(|error| PyValueError::new_err(error.to_string()))
}

pub fn daemon_error(error: Error) -> PyErr {
    DaemonError::new_err(error.to_string())
}

#[pyclass(frozen)]
pub struct Client(kvcache_client::Client);

#[pymethods]
impl Client {
    #[new]
    fn new(
        socket: PathBuf,
        name: String,
        namespace: &Namespace,
        engine_capacity_tokens: u64,
    ) -> PyResult<Self> {
        let identity =
            Identity { name, namespace: Some(namespace.0.clone()), engine_capacity_tokens };
        Ok(Self(kvcache_client::Client::new(&socket, identity)?))
    }

    fn check_attached(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let patience = duration(timeout)?;
        py.detach(|| self.0.attached(patience)).map_err(daemon_error)
    }

    #[pyo3(signature = (chain, blocks, repeated = false))]
    fn lookup(&self, chain: &KeyChain, blocks: usize, repeated: bool) -> PyResult<Lookup> {
        let keys = chain.slice(0, blocks)?;
        Ok(Lookup(if repeated { self.0.lookup_again(keys) } else { self.0.lookup(keys) }))
    }

    /// Each part is its keys and, if its blocks are sparse, its reach in tokens.
    fn match_parts(
        &self,
        parts: Vec<(PyRef<'_, KeyChain>, Option<NonZeroU64>)>,
        max_tokens: u64,
        repeated: bool,
    ) -> Match {
        let wanted = parts.iter().map(|(chain, reach)| Wanted {
            keys: chain.chain.keys(),
            block_tokens: chain.block_tokens,
            reach_tokens: *reach,
        });
        Match(self.0.match_parts(&wanted.collect::<Vec<_>>(), max_tokens, repeated))
    }
}

#[pyclass(frozen)]
pub struct Lookup(kvcache_client::Lookup);

#[pymethods]
impl Lookup {
    fn wait(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<usize>> {
        wait(py, &self.0, timeout)
    }
}

#[pyclass(frozen)]
pub struct Match(kvcache_client::Lookup<kvcache_core::Match>);

#[pymethods]
impl Match {
    /// The hit's tokens, and each part's blocks that need no store.
    fn wait(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<(u64, Vec<usize>)>> {
        Ok(wait(py, &self.0, timeout)?.map(|hit| (hit.tokens, hit.blocks)))
    }
}

fn wait<T: Clone + Send>(
    py: Python<'_>,
    lookup: &kvcache_client::Lookup<T>,
    timeout: f64,
) -> PyResult<Option<T>> {
    let patience = duration(timeout)?;
    // Taking the GIL back can cost milliseconds, so keep it if there is nothing to wait for.
    let answer = match lookup.wait(Duration::ZERO) {
        None if !patience.is_zero() => py.detach(|| lookup.wait(patience)),
        answer => answer,
    };
    answer.transpose().map_err(daemon_error)
}
