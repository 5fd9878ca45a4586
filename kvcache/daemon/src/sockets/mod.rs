//! Binds the daemon's three sockets, and removes their files when it stops.

mod group;

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kvcache_proto::socket_path;
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

pub(crate) use self::group::Group;
use crate::error::Error;

const BACKLOG: i32 = 1024;

#[derive(Debug)]
pub(crate) struct Sockets {
    pub grpc: Listener,
    pub pool: Listener,
    /// A daemon that takes over connects here. No group may use this socket.
    pub next: Listener,
}

impl Sockets {
    pub fn bind(socket: &Path, group: Option<&Group>) -> Result<Self, Error> {
        let _lock = (make_directory(socket, group).and_then(|made| lock_directory(&made)))
            .map_err(|error| Error::Listen(socket.into(), error))?;
        let sockets = Self {
            grpc: Listener::bind(socket.into())?,
            pool: Listener::bind(socket_path::pool(socket))?,
            next: Listener::bind(socket_path::next(socket))?,
        };
        group.map(|group| sockets.admit(group)).transpose()?;
        Ok(sockets)
    }

    /// Takes another daemon's sockets, in the order of [`Self::each`]. Their files are not removed
    /// on drop until [`Self::set_owned`].
    pub fn adopt(socket: &Path, [grpc, pool, next]: [OwnedFd; 3]) -> Result<Self, Error> {
        let adopt = |file: OwnedFd, path: PathBuf| match path.symlink_metadata() {
            Ok(found) => Ok(Listener {
                socket: file.into(),
                path,
                inode: found.ino(),
                is_owned: false.into(),
            }),
            Err(error) => Err(Error::Listen(path, error)),
        };
        Ok(Self {
            grpc: adopt(grpc, socket.into())?,
            pool: adopt(pool, socket_path::pool(socket))?,
            next: adopt(next, socket_path::next(socket))?,
        })
    }

    pub fn each(&self) -> [&Listener; 3] {
        [&self.grpc, &self.pool, &self.next]
    }

    pub fn set_owned(&self, is_owned: bool) {
        self.each().iter().for_each(|own| own.is_owned.store(is_owned, Ordering::Relaxed));
    }

    pub fn admit(&self, group: &Group) -> Result<(), Error> {
        [&self.grpc.path, &self.pool.path].into_iter().try_for_each(|path| {
            group.admit(path, 0o660).map_err(|error| Error::Listen(path.clone(), error))
        })
    }
}

/// A listening socket. If it owns its file, dropping it removes that file.
#[derive(Debug)]
pub(crate) struct Listener {
    socket: UnixListener,
    path: PathBuf,
    inode: u64,
    is_owned: AtomicBool,
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Listener {
    pub fn to_tokio(&self) -> Result<tokio::net::UnixListener, Error> {
        (self.socket.try_clone().and_then(tokio::net::UnixListener::from_std))
            .map_err(|error| Error::Listen(self.path.clone(), error))
    }

    fn bind(path: PathBuf) -> Result<Self, Error> {
        match path.symlink_metadata() {
            Ok(file) if !file.file_type().is_socket() => return Err(Error::NotASocket(path)),
            Ok(_) if is_listening(&path) => return Err(Error::SocketInUse(path)),
            Ok(_) => {
                fs::remove_file(&path).map_err(|error| Error::Listen(path.clone(), error))?;
                tracing::info!("replacing the stale socket {}", path.display());
            }
            Err(_) => {}
        }
        let listen = || -> io::Result<(UnixListener, u64)> {
            let socket = new_socket()?;
            // The file takes this mode as it is created, so others can never connect in between.
            rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
            rustix::net::bind(&socket, &SocketAddrUnix::new(&path)?)?;
            rustix::net::listen(&socket, BACKLOG)?;
            Ok((socket.into(), path.symlink_metadata()?.ino()))
        };
        let (socket, inode) = listen().map_err(|error| Error::Listen(path.clone(), error))?;
        Ok(Self { socket, path, inode, is_owned: true.into() })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Someone may have removed our file and started another daemon there.
        if *self.is_owned.get_mut()
            && self.path.symlink_metadata().is_ok_and(|file| file.ino() == self.inode)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Returns the next connection. A failure, such as running out of descriptors, is waited out.
pub(crate) async fn accept<T, F: Future<Output = io::Result<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        match attempt().await {
            Ok(connection) => return connection,
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Whether a process has this socket, even a frozen one or another user's.
pub fn is_listening(path: &Path) -> bool {
    let connect = || rustix::net::connect(new_socket()?, &SocketAddrUnix::new(path)?);
    matches!(connect(), Ok(()) | Err(Errno::AGAIN | Errno::ACCESS | Errno::PROTOTYPE))
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

/// Returns the socket's directory.
fn make_directory(socket: &Path, group: Option<&Group>) -> io::Result<PathBuf> {
    socket_path::validate(socket)?;
    let absolute = std::path::absolute(socket)?;
    let directory = absolute.parent().unwrap_or(&absolute);
    // Any other directory got its permissions from someone else, who may depend on them.
    let is_ours = |folder: &&Path| match folder.metadata() {
        Ok(found) => *folder == socket_path::user_directory() && found.uid() == geteuid().as_raw(),
        Err(_) => true,
    };
    let ours: Vec<_> = directory.ancestors().filter(is_ours).collect();
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    socket_path::check_owner(socket)?;
    if let Some(group) = group {
        ours.iter().try_for_each(|folder| group.admit(folder, 0o750))?;
        group.check_can_enter(directory)?;
    }
    Ok(directory.into())
}

/// Keeps two daemons that start together from each replacing the other's socket as stale.
fn lock_directory(directory: &Path) -> io::Result<File> {
    let lock = File::open(directory)?;
    // In a shared directory anyone could hold the lock for good, so the wait is bounded.
    for _ in 0..100 {
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
            _ => break,
        }
    }
    Ok(lock)
}
