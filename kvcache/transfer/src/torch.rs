//! Borrows the memory of torch tensors without linking to torch.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::Memory;

impl Memory {
    /// Keeps a `torch.UntypedStorage` alive and uses its bytes. It must never be resized.
    pub fn from_torch_storage(storage: &Bound<'_, PyAny>) -> PyResult<Self> {
        let storage_type = storage.py().import("torch")?.getattr("UntypedStorage")?;
        if !storage.is_instance(&storage_type)? {
            return Err(PyValueError::new_err("expected a torch.UntypedStorage"));
        }
        let device: String = storage.getattr("device")?.getattr("type")?.extract()?;
        if device != "cpu" {
            return Err(PyValueError::new_err(format!(
                "there is no copy engine for {device} memory"
            )));
        }
        let address = storage.call_method0("data_ptr")?.extract()?;
        let len = storage.call_method0("nbytes")?.extract()?;
        // SAFETY: a CPU storage owns this range until it is freed, which our reference prevents,
        // or resized, which vLLM never does to its KV cache.
        Ok(unsafe { Self::owned_by(storage.clone().unbind(), address, len) })
    }
}
