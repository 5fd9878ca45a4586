//! A segment is the unit in which the tier takes disk space. It serves one namespace.

use std::fs::File;

use super::format::Header;

#[derive(Debug)]
pub struct SegmentFile {
    /// The number in the names of its two files.
    pub number: u64,
    pub header: Header,
    /// This file has the header, and then the entries that describe the blocks.
    pub index: File,
    pub data: File,
    /// Whether `data` was opened for direct I/O.
    pub is_direct: bool,
}
