//! Where the daemon listens.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::user_path;

pub const VARIABLE: &str = "KVCACHE_SOCKET";

const POOL_SUFFIX: &str = ".pool";
/// Linux's limit on a socket's path, less its terminator and the pool socket's suffix.
const PATH_BYTES_MAX: usize = 107 - POOL_SUFFIX.len();

/// `$KVCACHE_SOCKET`, or else a path that depends on the user alone, so that a daemon and an
/// engine agree on it however each was started.
pub fn default() -> PathBuf {
    let chosen = std::env::var_os(VARIABLE).filter(|path| !path.is_empty());
    let path = chosen.map_or_else(|| user_directory().join("kvcache.sock"), PathBuf::from);
    // `validate` later refuses a path that could not be expanded.
    user_path::expand(path.clone()).unwrap_or(path)
}

/// The socket that passes descriptors, beside the gRPC one.
pub fn pool(socket: &Path) -> PathBuf {
    with_suffix(socket, POOL_SUFFIX)
}

/// The socket through which a new daemon takes over.
pub fn next(socket: &Path) -> PathBuf {
    with_suffix(socket, ".next")
}

fn with_suffix(socket: &Path, suffix: &str) -> PathBuf {
    let mut path = socket.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// Refuses a path that no daemon could listen on.
pub fn validate(socket: &Path) -> io::Result<()> {
    let fault = match socket.to_str() {
        None => "is not UTF-8".to_owned(),
        Some("") => "is empty".to_owned(),
        Some(path) if path.len() > PATH_BYTES_MAX => {
            format!("is longer than {PATH_BYTES_MAX} bytes")
        }
        Some(_) => match user_path::expand(socket.into()) {
            Ok(_) => return Ok(()),
            Err(cause) => format!("cannot be used: {cause}"),
        },
    };
    Err(io::Error::new(io::ErrorKind::InvalidInput, format!("the socket path {socket:?} {fault}")))
}

/// Refuses a default directory that belongs to another user, who could see or supply this user's
/// KV. Root is allowed: it could do that anyway, and may run a daemon for a group.
pub fn check_owner(socket: &Path) -> io::Result<()> {
    let directory = user_directory();
    if socket.starts_with(&directory)
        && ![0, rustix::process::geteuid().as_raw()].contains(&directory.symlink_metadata()?.uid())
    {
        let fault =
            format!("{} belongs to another user: choose another socket", directory.display());
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, fault));
    }
    Ok(())
}

/// The directory of the default socket.
pub fn user_directory() -> PathBuf {
    format!("/tmp/kvcache-{}", rustix::process::geteuid().as_raw()).into()
}
