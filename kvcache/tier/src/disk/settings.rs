//! The disk tier's settings, and the reasons to refuse them.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use kvcache_core::ByteSize;

use super::format;
use crate::compression::Mode;

pub const SIZE_MIN: ByteSize = ByteSize(64 << 10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Io {
    /// io_uring and direct I/O, each where the host allows it.
    #[default]
    Auto,
    /// Direct I/O where the host allows it, on threads instead of io_uring.
    Threads,
    /// I/O through the page cache, on threads.
    Buffered,
}

impl fmt::Display for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["auto", "threads", "buffered"][*self as usize])
    }
}

impl FromStr for Io {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let named = |io: &Self| name.trim().eq_ignore_ascii_case(&io.to_string());
        let known = [Self::Auto, Self::Threads, Self::Buffered];
        known.into_iter().find(named).ok_or("use auto, threads or buffered")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub folder: PathBuf,
    /// The limit for all of the tier's files together.
    pub size: ByteSize,
    pub io: Io,
    pub compression: Mode,
}

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("a disk tier of {0} is too small: the least is {SIZE_MIN}")]
    TooSmall(ByteSize),
    #[error("the directory {0:?} is in use by another daemon: give each a --disk of its own")]
    InUse(PathBuf),
    #[error(
        "the directory {0:?} has format version {1}, and this release reads up to {known}: \
         upgrade kvcache, or choose another --disk",
        known = format::VERSION
    )]
    Newer(PathBuf, u32),
    #[error(
        "the directory {0:?} has more blocks than {1} of memory can index: raise the daemon's \
         memory limit, or lower --dram, or lower --disk-size to drop the oldest blocks"
    )]
    IndexTooLarge(PathBuf, ByteSize),
    #[error("cannot use the directory {0:?}: {1}")]
    Io(PathBuf, std::io::Error),
}

impl OpenError {
    /// Whether the daemon starts without the disk. It does if the disk's state is the cause.
    pub fn leaves_other_tiers_serving(&self) -> bool {
        let faults = [libc::ENOSPC, libc::EDQUOT, libc::EIO].map(Some);
        match self {
            Self::Io(_, error) => faults.contains(&error.raw_os_error()),
            _ => matches!(self, Self::IndexTooLarge(..)),
        }
    }
}
