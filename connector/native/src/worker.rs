//! One rank's KV tensors, and the threads that load and store their pages.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use kvcache_client::{Direction, Job, Outcome};
use kvcache_core::Key;
use kvcache_transfer::{Dim, HostEngine, Memory, TensorView};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::client::{daemon_error, duration};
use crate::keys::{Namespace, split_keys};

#[pyclass(frozen)]
pub struct Layout(Arc<kvcache_transfer::Layout>);

#[pymethods]
impl Layout {
    #[new]
    fn new(tensors: Vec<Bound<'_, PyAny>>, pages: usize) -> PyResult<Self> {
        let views = tensors.iter().map(view).collect::<PyResult<_>>()?;
        match kvcache_transfer::Layout::new(views, pages) {
            Ok(layout) => Ok(Self(Arc::new(layout))),
            Err(error) => Err(PyValueError::new_err(error.to_string())),
        }
    }

    #[getter]
    fn page_bytes(&self) -> usize {
        self.0.page_bytes()
    }

    #[getter]
    fn run_bytes(&self) -> Vec<usize> {
        self.0.run_bytes().collect()
    }
}

fn view(tensor: &Bound<'_, PyAny>) -> PyResult<TensorView> {
    let element_bytes: usize = tensor.call_method0("element_size")?.extract()?;
    let offset: usize = tensor.call_method0("storage_offset")?.extract()?;
    let shape: Vec<usize> = tensor.getattr("shape")?.extract()?;
    let strides: Vec<usize> = tensor.call_method0("stride")?.extract()?;
    let dim =
        |(len, stride): (_, usize)| Dim { len, stride_bytes: stride.saturating_mul(element_bytes) };
    Ok(TensorView {
        memory: Arc::new(Memory::from_torch_storage(&tensor.call_method0("untyped_storage")?)?),
        offset_bytes: offset.saturating_mul(element_bytes),
        element_bytes,
        dims: shape.into_iter().zip(strides).map(dim).collect(),
    })
}

#[pyclass(frozen)]
pub struct Worker(kvcache_client::Worker);

#[pymethods]
impl Worker {
    #[new]
    #[pyo3(signature = (socket, name, layout, shard, threads = None))]
    fn new(
        socket: PathBuf,
        name: String,
        layout: &Layout,
        shard: u32,
        threads: Option<NonZeroUsize>,
    ) -> PyResult<Self> {
        let threads = threads.unwrap_or_else(HostEngine::default_threads);
        Ok(Self(kvcache_client::Worker::new(&socket, name, Arc::clone(&layout.0), shard, threads)?))
    }

    fn check_attached(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let patience = duration(timeout)?;
        py.detach(|| self.0.client().attached(patience)).map_err(daemon_error)
    }

    fn load(&self, id: u64, namespace: &Namespace, keys: &[u8], pages: Vec<u32>) -> PyResult<()> {
        let (namespace, keys) = (namespace.0.clone(), split_keys(keys)?);
        let (direction, parent) = (Direction::Load, namespace.digest);
        self.0.submit(Job { id, direction, namespace, parent, keys, pages });
        Ok(())
    }

    fn store(
        &self,
        id: u64,
        namespace: &Namespace,
        parent: Key,
        keys: &[u8],
        pages: Vec<u32>,
    ) -> PyResult<()> {
        let (namespace, keys) = (namespace.0.clone(), split_keys(keys)?);
        self.0.submit(Job { id, direction: Direction::Store, namespace, parent, keys, pages });
        Ok(())
    }

    /// For each job that has ended: its id, the blocks in place, and the error if there was one.
    fn take_outcomes(
        &self,
        py: Python<'_>,
        timeout: f64,
    ) -> PyResult<Vec<(u64, usize, Option<String>)>> {
        let outcomes = match duration(timeout)? {
            patience if patience.is_zero() => self.0.take_outcomes(patience),
            patience => py.detach(|| self.0.take_outcomes(patience)),
        };
        let flatten = |Outcome { id, blocks }| match blocks {
            Ok(blocks) => (id, blocks, None),
            Err(error) => (id, 0, Some(error.to_string())),
        };
        Ok(outcomes.into_iter().map(flatten).collect())
    }
}
