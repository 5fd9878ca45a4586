//! The tiers below DRAM. Each implements [`Tier`], and passes the tests in `tests/contract.rs`.
//!
//! To add one, give it a folder here, a variant of [`Settings`] and a line in [`create`].

pub mod compression;
pub mod disk;
mod folder;
mod packed;
pub mod remote;
mod s3;
mod support;
mod tier;
mod valkey;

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
    Ok(match settings {
        Settings::Disk(disk) => {
            let mut old = previous.iter().filter_map(Settings::as_disk);
            Box::new(disk::DiskTier::new(disk, old.next())?)
        }
        Settings::Remote(remote) => match remote.folder()? {
            Some((root, size)) => Box::new(folder::create(remote, root, size)?),
            None if remote.address.is_s3() => Box::new(s3::create(remote)?),
            None => Box::new(valkey::create(remote)?),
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
