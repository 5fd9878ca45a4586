//! A folder that many daemons share, on NFS, Lustre or any other file system.
//!
//! Nothing is locked, so a daemon that dies or freezes holds up no other.

mod counters;
mod files;
mod space;

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::UNIX_EPOCH;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use kvcache_core::ByteSize;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};

use self::files::{at, found, options, own_entries, random_name};
use self::space::Space;
use crate::packed::PackedTier;
use crate::packed::read::CHUNK_BYTES;
use crate::packed::store::{Chunks, IfTaken, PackStore, Tuning};
use crate::remote::store::{PROBE_VALUE, Store, StoreResult};
use crate::remote::{AddressError, Settings};
use crate::tier::Eviction;

pub fn create(
    settings: &Settings,
    buffers: ByteSize,
    root: PathBuf,
    ByteSize(size): ByteSize,
) -> Result<PackedTier<Folder>, AddressError> {
    let space = Arc::new(Space::new(root, size));
    PackedTier::start(settings, buffers, || Ok(Folder(Arc::clone(&space))))
}

pub struct Folder(Arc<Space>);

/// A call to a dead file server never returns, so it gets a thread that nothing has to wait for.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> StoreResult<T> {
    let result = tokio::task::spawn_blocking(work).await.map_err(io::Error::other).flatten();
    result.map_err(|error| error.to_string())
}

impl Folder {
    fn path(&self, name: &str) -> PathBuf {
        self.0.files.root.join(name)
    }

    /// The packs of one namespace, or of all.
    fn packs(&self, prefix: &str) -> BoxStream<'static, StoreResult<PathBuf>> {
        let (space, prefix) = (Arc::clone(&self.0), self.path(prefix));
        let folders = blocking(move || {
            let folders = space.files.namespaces()?.into_iter();
            Ok(Vec::from_iter(folders.filter(|folder| folder.starts_with(&prefix))))
        });
        let list = |folder: PathBuf| {
            blocking(move || {
                own_entries(&folder, Metadata::is_file)?.map(|entry| Ok(entry?.0)).collect()
            })
        };
        let each = |paths: Vec<PathBuf>| stream::iter(paths).map(Ok);
        let folders = stream::once(folders).map_ok(each).try_flatten();
        folders.and_then(list).map_ok(each).try_flatten().boxed()
    }
}

#[async_trait]
impl Store for Folder {
    async fn remove(&self, name: &str) -> StoreResult<()> {
        let (space, path) = (Arc::clone(&self.0), self.path(name));
        blocking(move || space.delete(&path).map(drop)).await
    }

    async fn remove_all(&self, prefix: &str) -> StoreResult<u64> {
        let delete = |removed, path: PathBuf| {
            let space = Arc::clone(&self.0);
            blocking(move || Ok(removed + u64::from(space.delete(&path)?)))
        };
        self.packs(prefix).try_fold(0, delete).await
    }

    async fn probe_reads(&self) -> StoreResult<()> {
        let space = Arc::clone(&self.0);
        blocking(move || {
            space.files.make_folder(&space.files.root)?;
            space.files.namespaces().map(drop)
        })
        .await
    }

    async fn probe_writes(&self) -> StoreResult<()> {
        let space = Arc::clone(&self.0);
        blocking(move || {
            let path = space.files.unfinished().join(random_name());
            let written = write_file(&space, &path, &[PROBE_VALUE.into()]);
            written.and(space.delete(&path).map(drop))
        })
        .await
    }
}

#[async_trait]
impl PackStore for Folder {
    const TUNING: Tuning =
        Tuning { default_connections: 16, eviction: Eviction::ByLastUse, absent_retry_waits: &[] };

    async fn open(&self, name: &str, range: Range<u64>) -> StoreResult<Option<Chunks>> {
        let path = self.path(name);
        let opened = blocking(move || {
            let Some(mut file) = open_file(&path).map_err(at(&path))? else { return Ok(None) };
            file.seek(SeekFrom::Start(range.start))?;
            read_chunk(file.take(range.end - range.start)).map(Some)
        });
        let Some((first, rest)) = opened.await? else { return Ok(None) };
        let rest = stream::try_unfold(rest, async |rest| match rest {
            Some(file) => blocking(move || read_chunk(file).map(Some)).await,
            None => Ok(None),
        });
        Ok(Some(stream::iter([Ok(first)]).chain(rest).boxed()))
    }

    async fn create(&self, name: &str, parts: &[Bytes], taken: IfTaken) -> StoreResult<bool> {
        let (space, path, parts) = (Arc::clone(&self.0), self.path(name), parts.to_vec());
        blocking(move || {
            let unfinished = space.files.unfinished().join(random_name());
            let written = write_file(&space, &unfinished, &parts);
            let result = written.and_then(|()| move_into_place(&space, &unfinished, &path, taken));
            if !matches!(result, Ok(true)) {
                space.delete(&unfinished)?;
            }
            result
        })
        .await
    }

    fn list(&self, prefix: &str) -> BoxStream<'static, StoreResult<String>> {
        let space = Arc::clone(&self.0);
        let name = move |path: PathBuf| {
            path.strip_prefix(&space.files.root).unwrap_or(&path).to_string_lossy().into()
        };
        self.packs(prefix).map_ok(name).boxed()
    }

    async fn touch(&self, names: &[String]) -> StoreResult<()> {
        let paths = Vec::from_iter(names.iter().map(|name| self.path(name)));
        // A daemon that may only read the folder cannot do this, which is no fault.
        blocking(move || Ok(paths.iter().filter_map(|path| touch(path).ok()).count())).await?;
        Ok(())
    }

    fn space(&self) -> Option<(u64, u64)> {
        Some((self.0.size, self.0.used.load(Ordering::Relaxed)))
    }
}

/// The exact time keeps a prompt's packs in order, but only a file's owner may set it. Others get
/// the file system's own time, which is too coarse for that.
fn touch(path: &Path) -> rustix::io::Result<()> {
    let set = |time| {
        let times = Timestamps { last_access: time, last_modification: time };
        rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)
    };
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().try_into().unwrap_or_default();
    set(now).or_else(|_| set(Timespec { tv_sec: 0, tv_nsec: UTIME_NOW }))
}

fn open_file(path: &Path) -> io::Result<Option<File>> {
    let open = || found(options().read(true).open(path));
    if let Some(file) = open()? {
        return Ok(Some(file));
    }
    // NFS remembers that a name was absent, until the folders above it are opened again.
    path.ancestors().skip(1).take(3).find(|folder| File::open(folder).is_ok());
    open()
}

/// Returns the next bytes, and the file if it may have more.
fn read_chunk(mut file: io::Take<File>) -> io::Result<(Bytes, Option<io::Take<File>>)> {
    let len = file.limit().min(CHUNK_BYTES);
    let mut chunk = Vec::with_capacity(len as usize);
    found((&mut file).take(len).read_to_end(&mut chunk))?;
    let has_more = chunk.len() as u64 == len && file.limit() > 0;
    Ok((chunk.into(), has_more.then_some(file)))
}

fn write_file(space: &Arc<Space>, path: &Path, parts: &[Bytes]) -> io::Result<()> {
    let len = parts.iter().map(|part| part.len() as u64).sum();
    let write = || {
        let mut file = BufWriter::with_capacity(CHUNK_BYTES as usize, space.admit(path, len)?);
        parts.iter().try_for_each(|part| file.write_all(part))?;
        // A file server reports a failed write only when the data is synced.
        file.into_inner()?.sync_data()
    };
    let is_full = |error: &io::Error| {
        matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
    };
    let result = write();
    if result.as_ref().is_err_and(is_full) {
        space.delete(path)?;
        // The caller's next attempt then finds room, unless other files take it first.
        let _ = space.shrink_by(2 * len);
    }
    result
}

fn move_into_place(space: &Space, from: &Path, to: &Path, taken: IfTaken) -> io::Result<bool> {
    space.files.make_folder(to.parent().unwrap_or(to))?;
    if taken == IfTaken::Replace {
        space.delete(to)?;
    }
    // A link fails if the name is taken, even on NFS. Where there are no links, the last pack wins.
    match fs::hard_link(from, to) {
        Ok(()) => found(fs::remove_file(from)).map(|_| true),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
        Err(_) => fs::rename(from, to).map(|()| true),
    }
    .map_err(at(to))
}
