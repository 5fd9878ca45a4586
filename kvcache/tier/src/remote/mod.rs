//! What the tiers that many daemons share have in common: addresses, clients and guarded calls.

mod address;
mod buffer_limit;
pub(crate) mod clients;
pub(crate) mod guard;
pub(crate) mod store;
mod threads;
pub(crate) mod value;
pub(crate) mod value_names;
pub(crate) mod value_tier;

use std::path::PathBuf;
use std::time::Duration;

use kvcache_core::ByteSize;

pub use self::address::{Address, AddressError, PASSWORD_VARIABLE};
use crate::compression::Mode;

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);
const SIZE_MIN: ByteSize = ByteSize(1 << 20);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub address: Address,
    /// The most that kvcache keeps in a shared folder. Other stores evict by their own rules.
    pub size: Option<ByteSize>,
    /// The number of connections for reads. Writes get half as many.
    pub connections: Option<usize>,
    /// How long the store may take to answer. A transfer gets longer, in step with its size.
    pub timeout: Duration,
    pub compression: Mode,
}

impl Settings {
    /// The path and the size of a shared folder, or `None` for another store.
    pub fn folder(&self) -> Result<Option<(PathBuf, ByteSize)>, AddressError> {
        let fault = match (self.address.folder(), self.size) {
            (None, None) => return Ok(None),
            (Some(path), Some(size)) if size.0 >= SIZE_MIN.0 => return Ok(Some((path, size))),
            (Some(_), Some(_)) => format!("needs a --remote-size of at least {SIZE_MIN}"),
            (Some(_), None) => "names a folder, which needs --remote-size too".into(),
            (None, Some(_)) => "names no folder, so leave out --remote-size: Valkey is limited by \
                                its maxmemory, and a bucket by a lifecycle rule"
                .into(),
        };
        Err(AddressError(fault))
    }
}
