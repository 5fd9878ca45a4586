//! The tiers below DRAM. Each implements [`Tier`], and passes the tests in `tests/contract.rs`.
//!
//! To add one, give it a folder here, a variant of [`Settings`] and a line in [`create_within`].

pub mod compression;
pub mod disk;
mod folder;
mod packed;
pub mod remote;
mod s3;
mod support;
mod tier;
mod valkey;

use kvcache_core::ByteSize;
pub use tier::{
    Block, Change, Eviction, Health, Packing, PendingRead, Profile, ReadResult, Scope, Selection,
    Tier, Usage, WriteResult,
};

/// Says which tier to use, and how.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Settings {
    Disk(disk::Settings),
    Remote(remote::Settings),
}

/// The memory that tiers may take beside the pool.
#[derive(Debug, Clone, Copy)]
pub struct MemoryLimits {
    pub disk_index: disk::IndexMemory,
    /// For the remote tier's reads, and as much again for its writes.
    pub remote_buffers: ByteSize,
}

impl MemoryLimits {
    pub const NONE: Self = {
        let any = ByteSize(u64::MAX);
        Self { disk_index: disk::IndexMemory { budget: any, limit: any }, remote_buffers: any }
    };
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Disk(#[from] disk::OpenError),
    #[error(transparent)]
    Remote(#[from] remote::AddressError),
}

/// Fails only for bad settings. A tier that is down for now is created, and reports its fault.
///
/// In a takeover, `previous` has the tiers of the old daemon, which still uses them.
pub fn create(settings: &Settings, previous: &[Settings]) -> Result<Box<dyn Tier>, Error> {
    create_within(settings, previous, MemoryLimits::NONE)
}

/// Like [`create`], but within limits on memory.
pub fn create_within(
    settings: &Settings,
    previous: &[Settings],
    MemoryLimits { disk_index, remote_buffers: buffers }: MemoryLimits,
) -> Result<Box<dyn Tier>, Error> {
    Ok(match settings {
        Settings::Disk(disk) => {
            let mut old = previous.iter().filter_map(Settings::as_disk);
            Box::new(disk::DiskTier::new(disk, old.next(), disk_index)?)
        }
        Settings::Remote(remote) => match remote.folder()? {
            Some((root, size)) => Box::new(folder::create(remote, buffers, root, size)?),
            None if remote.address.is_s3() => Box::new(s3::create(remote, buffers)?),
            None => Box::new(valkey::create(remote, buffers)?),
        },
    })
}

impl Settings {
    pub fn compression(&self) -> compression::Mode {
        match self {
            Self::Disk(disk) => disk.compression,
            Self::Remote(remote) => remote.compression,
        }
    }

    pub fn set_compression(&mut self, mode: compression::Mode) {
        match self {
            Self::Disk(disk) => disk.compression = mode,
            Self::Remote(remote) => remote.compression = mode,
        }
    }

    pub fn as_disk(&self) -> Option<&disk::Settings> {
        if let Self::Disk(disk) = self { Some(disk) } else { None }
    }

    pub fn as_remote(&self) -> Option<&remote::Settings> {
        if let Self::Remote(remote) = self { Some(remote) } else { None }
    }
}
