//! Reads Python's objects directly: torch tensors without linking to torch, and lists of tokens.

use std::ops::Range;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::Memory;
use crate::driver::{Device, Driver, Fence, GpuError};

impl From<GpuError> for PyErr {
    fn from(error: GpuError) -> Self {
        PyRuntimeError::new_err(error.to_string())
    }
}

impl Fence {
    /// Records a fence after everything that torch has queued so far on this thread's stream.
    pub fn after_torch(py: Python<'_>, device: &Device) -> PyResult<Self> {
        let cuda = py.import("torch")?.getattr("cuda")?;
        let stream = cuda.call_method1("current_stream", (device.info().ordinal,))?;
        // SAFETY: this is torch's handle of a stream on that GPU, and torch never destroys one.
        Ok(unsafe { Self::record(device, stream.getattr("cuda_stream")?.extract()?) }?)
    }
}

impl Memory {
    /// Keeps a `torch.UntypedStorage` alive and uses its bytes. It must never be resized.
    pub fn from_torch_storage(storage: &Bound<'_, PyAny>) -> PyResult<Self> {
        let storage_type = storage.py().import("torch")?.getattr("UntypedStorage")?;
        if !storage.is_instance(&storage_type)? {
            return Err(PyValueError::new_err("expected a torch.UntypedStorage"));
        }
        let torch_device = storage.getattr("device")?;
        let device = match torch_device.getattr("type")?.extract::<String>()?.as_str() {
            "cpu" => None,
            // torch calls an AMD GPU "cuda" too.
            "cuda" => {
                Some(Device::open(&Driver::in_use()?, torch_device.getattr("index")?.extract()?)?)
            }
            other => {
                let fault = format!("there is no copy engine for {other} memory");
                return Err(PyValueError::new_err(fault));
            }
        };
        let address = storage.call_method0("data_ptr")?.extract()?;
        let len = storage.call_method0("nbytes")?.extract()?;
        // SAFETY: a storage owns this range until it is freed, which our reference prevents,
        // or resized, which vLLM never does to its KV cache.
        let mut memory = unsafe { Self::owned_by(storage.clone().unbind(), address, len, device) };
        memory.is_chunked = true;
        Ok(memory)
    }
}

/// Appends `list[part]` to `into`. Skipping PyO3's reference counts makes this about three times
/// faster.
pub fn read_tokens(
    list: &Bound<'_, PyList>,
    part: Range<usize>,
    into: &mut Vec<u32>,
) -> PyResult<()> {
    for index in part {
        // SAFETY: `list` proves that we hold the GIL, which an abi3 module always has. Both calls
        // check their arguments, and neither runs Python code that could free the borrowed item.
        let value = unsafe {
            let item = ffi::PyList_GetItem(list.as_ptr(), index as ffi::Py_ssize_t);
            ffi::PyLong_AsUnsignedLong(item)
        };
        into.push(match u32::try_from(value) {
            Ok(token) if token < u32::MAX => token,
            // The item is invalid, or is an integer of another type such as NumPy's. Let PyO3
            // convert it or report it.
            _ => {
                drop(PyErr::take(list.py()));
                list.get_item(index)?.extract()?
            }
        });
    }
    Ok(())
}
