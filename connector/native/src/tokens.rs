//! A prompt's tokens, as Python gives them.

use std::ops::Range;

use kvcache_transfer::read_tokens;
use pyo3::exceptions::{PyIndexError, PyOverflowError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

#[derive(FromPyObject)]
pub enum Tokens<'py> {
    List(Bound<'py, PyList>),
    /// The bytes of an array of 32-bit integers, which spares making an object of each.
    Packed(Bound<'py, PyBytes>),
}

impl Tokens<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::List(list) => list.len(),
            Self::Packed(bytes) => bytes.as_bytes().len() / size_of::<i32>(),
        }
    }

    pub fn read(&self, part: Range<usize>, into: &mut Vec<u32>) -> PyResult<()> {
        let bytes = match self {
            Self::List(list) => return read_tokens(list, part, into),
            Self::Packed(bytes) => bytes.as_bytes(),
        };
        let packed = bytes.as_chunks().0.get(part);
        let tokens = packed.ok_or_else(|| PyIndexError::new_err("there are fewer tokens"))?.iter();
        if tokens.clone().any(|&token| i32::from_ne_bytes(token) < 0) {
            return Err(PyOverflowError::new_err("a token is negative"));
        }
        into.extend(tokens.map(|&token| u32::from_ne_bytes(token)));
        Ok(())
    }
}
