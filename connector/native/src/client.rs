//! The scheduler's connection, which only looks up.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use kvcache_client::{Error, Identity, Search};
use kvcache_core::Wanted;
use kvcache_proto::v1::ChangesResponse;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::keys::{KeyChain, Namespace, split_keys};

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

    fn match_parts(&self, parts: Parts, max_tokens: u64, repeated: bool) -> Match {
        Match(self.0.match_parts(&wanted(&parts), max_tokens, repeated))
    }

    /// The same in every tier.
    #[pyo3(signature = (parts, namespaces, max_tokens, repeated, prefill_tokens_per_second = 0.0, publish = false, resumes = false))]
    #[expect(clippy::too_many_arguments, reason = "they are the arguments in Python")]
    fn search(
        &self,
        parts: Parts,
        namespaces: Vec<PyRef<'_, Namespace>>,
        max_tokens: u64,
        repeated: bool,
        prefill_tokens_per_second: f64,
        publish: bool,
        resumes: bool,
    ) -> Match {
        let namespaces = namespaces.iter().map(|namespace| namespace.0.clone()).collect();
        let search = Search { namespaces, prefill_tokens_per_second, publish, resumes };
        Match(self.0.search(&wanted(&parts), max_tokens, repeated, search))
    }

    fn changes(
        &self,
        cursor: Option<u64>,
        namespace: &Namespace,
        locate: &[u8],
    ) -> PyResult<Changes> {
        Ok(Changes(self.0.changes(cursor, &namespace.0, &split_keys(locate)?)))
    }

    fn report(&self, loaded_tokens: u64, saved_seconds: f64) {
        self.0.report(loaded_tokens, saved_seconds);
    }
}

/// Each part is its keys and, if its blocks are sparse, its reach in tokens.
type Parts<'py> = Vec<(PyRef<'py, KeyChain>, Option<NonZeroU64>)>;

fn wanted<'a>(parts: &'a Parts) -> Vec<Wanted<'a>> {
    let wanted = parts.iter().map(|(chain, reach)| Wanted {
        keys: chain.chain.keys(),
        block_tokens: chain.block_tokens,
        reach_tokens: *reach,
    });
    wanted.collect()
}

#[pyclass(frozen)]
pub struct Changes(kvcache_client::Lookup<ChangesResponse>);

/// The fields of a `ChangesResponse`, in order.
type Changed<'py> = (u64, bool, Bound<'py, PyBytes>, Bound<'py, PyBytes>, bool);

#[pymethods]
impl Changes {
    fn wait<'py>(&self, py: Python<'py>, timeout: f64) -> PyResult<Option<Changed<'py>>> {
        Ok(wait(py, &self.0, timeout)?.map(|own| {
            let [keys, states] = [own.keys, own.states].map(|bytes| PyBytes::new(py, &bytes));
            (own.cursor, own.lost, keys, states, own.is_writing)
        }))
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

    /// The same without the remote tier, while that is being asked.
    fn so_far(&self) -> Option<(u64, Vec<usize>)> {
        self.0.so_far().map(|hit| (hit.tokens, hit.blocks))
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
