//! The scheduler's connection, which only looks up.

use std::path::PathBuf;
use std::time::Duration;

use kvcache_client::{Error, Identity};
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

    fn lookup(&self, chain: &KeyChain, blocks: usize) -> PyResult<Lookup> {
        Ok(Lookup(self.0.lookup(chain.slice(0, blocks)?)))
    }
}

#[pyclass(frozen)]
pub struct Lookup(kvcache_client::Lookup);

#[pymethods]
impl Lookup {
    fn wait(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<usize>> {
        let patience = duration(timeout)?;
        // Taking the GIL back can cost milliseconds, so keep it if there is nothing to wait for.
        let answer = match self.0.wait(Duration::ZERO) {
            None if !patience.is_zero() => py.detach(|| self.0.wait(patience)),
            answer => answer,
        };
        answer.transpose().map_err(daemon_error)
    }
}
