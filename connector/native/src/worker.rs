//! One rank's KV tensors, and the threads that load and store their pages.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use kvcache_client::{Direction, Job, Outcome};
use kvcache_core::Key;
use kvcache_transfer::gpu::{self, Method, Paths};
use kvcache_transfer::{Dim, HostEngine, Memory, TensorView};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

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

    #[getter]
    fn gpu_name(&self) -> Option<&str> {
        Some(&self.0.device()?.info().name)
    }

    #[getter]
    fn gpu_uuid(&self) -> Option<&str> {
        Some(&self.0.device()?.info().uuid)
    }

    #[getter]
    fn numa_node(&self) -> Option<u32> {
        self.0.device()?.info().numa_node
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
pub struct Part(Arc<kvcache_client::Part>);

#[pymethods]
impl Part {
    #[new]
    fn new(shard: u32, groups: Vec<Option<PyRef<'_, Layout>>>, is_sparse: bool) -> Self {
        let groups = groups.iter().map(|layout| Some(Arc::clone(&layout.as_ref()?.0))).collect();
        Self(kvcache_client::Part { shard, groups, is_sparse }.into())
    }
}

#[pyclass(frozen)]
pub struct Fence(Arc<gpu::Fence>);

fn method(name: &str) -> PyResult<Method> {
    match name {
        "auto" => Ok(Method::Auto),
        "dma" => Ok(Method::Dma),
        "kernel" => Ok(Method::Kernel),
        "plain" => Ok(Method::Plain),
        _ => Err(PyValueError::new_err(format!("unknown method of GPU copies: {name:?}"))),
    }
}

#[pyclass(frozen)]
pub struct Worker(kvcache_client::Worker, Option<Paths>);

/// A job as Python describes it. A load has no `parent`.
#[derive(FromPyObject)]
struct JobFields<'py> {
    id: u64,
    namespace: PyRef<'py, Namespace>,
    part: PyRef<'py, Part>,
    keys: Bound<'py, PyBytes>,
    pages: Vec<u32>,
    parent: Option<Key>,
    is_write_back: bool,
}

#[pymethods]
impl Worker {
    /// The worker copies on the device that `layout` is on.
    #[new]
    #[pyo3(signature = (socket, name, layout, threads = None, gpu_copies = "auto"))]
    fn new(
        socket: PathBuf,
        name: String,
        layout: &Layout,
        threads: Option<NonZeroUsize>,
        gpu_copies: &str,
    ) -> PyResult<Self> {
        let method = method(gpu_copies)?;
        let Some(device) = layout.0.device() else {
            let threads = threads.unwrap_or_else(HostEngine::default_threads);
            return Ok(Self(kvcache_client::Worker::new(&socket, name, threads)?, None));
        };
        let paths = Paths::check(device, method)?;
        match kvcache_client::Worker::on_gpu(&socket, name, paths.clone()) {
            Ok(worker) => Ok(Self(worker, Some(paths))),
            Err(error) => Err(error.downcast::<gpu::GpuError>()?.into()),
        }
    }

    /// Describes the GPU and how it copies. It is `None` for pages in host memory.
    #[getter]
    fn gpu_paths(&self) -> Option<String> {
        let paths = self.1.as_ref()?;
        Some(format!("{}, under {}: {paths}", paths.device().info(), paths.device().driver()))
    }

    fn prepare_gpu(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let timeout = duration(timeout)?;
        py.detach(|| self.0.prepare_gpu(timeout));
        Ok(())
    }

    /// A fence behind all the work that torch has queued. It is `None` for pages in host memory.
    fn fence(&self, py: Python<'_>) -> PyResult<Option<Fence>> {
        let record = |paths: &Paths| Ok(Fence(gpu::Fence::after_torch(py, paths.device())?.into()));
        self.1.as_ref().map(record).transpose()
    }

    fn set_timeout(&self, seconds: f64) -> PyResult<()> {
        self.0.set_timeout(duration(seconds)?);
        Ok(())
    }

    fn cut_jobs_short(&self) {
        self.0.cut_jobs_short();
    }

    fn begin_serving(&self) {
        self.0.begin_serving();
    }

    /// The pool's bytes that are pinned, and the GPU's bytes and the seconds that this took.
    fn pin_cost(&self) -> (u64, u64, f64) {
        let cost = self.0.pin_cost();
        (cost.host_bytes, cost.gpu_bytes, cost.time.as_secs_f64())
    }

    fn take_warnings(&self) -> Vec<String> {
        self.0.take_warnings()
    }

    fn check_attached(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let timeout = duration(timeout)?;
        py.detach(|| self.0.client().attached(timeout)).map_err(daemon_error)
    }

    /// Queues all of the jobs, or none. On a GPU they start once the fence `after` is reached.
    #[pyo3(signature = (jobs, after = None))]
    fn submit(&self, jobs: Vec<JobFields>, after: Option<&Fence>) -> PyResult<()> {
        let convert = |JobFields { id, namespace, part, keys, pages, parent, is_write_back }| {
            Ok(Job {
                id,
                direction: if parent.is_some() { Direction::Store } else { Direction::Load },
                namespace: namespace.0.clone(),
                part: Arc::clone(&part.0),
                parent: parent.unwrap_or(namespace.0.digest),
                keys: split_keys(keys.as_bytes())?.to_vec(),
                pages,
                is_write_back,
                after: after.map(|fence| Arc::clone(&fence.0)),
            })
        };
        self.0.submit(jobs.into_iter().map(convert).collect::<PyResult<Vec<_>>>()?);
        Ok(())
    }

    /// For each job that has ended: its id, the blocks in place, and the error if there was one.
    fn take_outcomes(
        &self,
        py: Python<'_>,
        timeout: f64,
    ) -> PyResult<Vec<(u64, usize, Option<String>)>> {
        let outcomes = match duration(timeout)? {
            timeout if timeout.is_zero() => self.0.take_outcomes(timeout),
            timeout => py.detach(|| self.0.take_outcomes(timeout)),
        };
        let flatten = |Outcome { id, blocks }| match blocks {
            Ok(blocks) => (id, blocks, None),
            Err(error) => (id, 0, Some(error.to_string())),
        };
        Ok(outcomes.into_iter().map(flatten).collect())
    }
}
