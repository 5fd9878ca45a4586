//! Where kvcache's files are in a shared folder, and who may open them.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use crate::packed::format::ROOT;

const GROUP_MAY_WRITE: u32 = 0o020;
/// The number of hexadecimal digits in the name of a namespace's folder and of each of our files.
const NAME_DIGITS: usize = 64;

#[derive(Debug)]
pub struct Files {
    /// The folder that the user named.
    pub root: PathBuf,
}

impl Files {
    /// Packs are written here, and then moved into place.
    pub fn unfinished(&self) -> PathBuf {
        self.root.join(ROOT).join("tmp")
    }

    /// Each daemon has a file here that counts the bytes that it has added and deleted.
    pub fn counters(&self) -> PathBuf {
        self.root.join(ROOT).join("usage")
    }

    pub fn namespaces(&self) -> io::Result<Vec<PathBuf>> {
        let folders = own_entries(&self.root.join(ROOT), Metadata::is_dir)?;
        folders.map(|entry| Ok(entry?.0)).collect()
    }

    /// Opens a file for writing, and makes it and its folders if they are missing.
    pub fn create(&self, path: &Path) -> io::Result<File> {
        let folder = path.parent().unwrap_or(path);
        let is_for_group = self.make_folder(folder)?.mode() & GROUP_MAY_WRITE != 0;
        let file = options().write(true).create(true).mode(0o600).open(path).map_err(at(path))?;
        if is_for_group {
            // Some file systems have fixed permissions, which then apply.
            let _ = file.set_permissions(Permissions::from_mode(0o660));
        }
        Ok(file)
    }

    /// A new folder is private, unless its parent's group may write and this user is in that group.
    ///
    /// The parent of the root is never made, since it may be a volume that is not mounted.
    pub fn make_folder(&self, folder: &Path) -> io::Result<Metadata> {
        let inspect = if folder == self.root { fs::metadata } else { fs::symlink_metadata };
        match found(inspect(folder)).map_err(at(folder))? {
            Some(metadata) if metadata.is_dir() => return Ok(metadata),
            Some(_) => return Err(at(folder)(ErrorKind::NotADirectory.into())),
            None => {}
        }
        let parent = folder.parent().unwrap_or(folder);
        let parent = match folder == self.root {
            true => fs::metadata(parent).map_err(at(parent))?,
            false => self.make_folder(parent)?,
        };
        match DirBuilder::new().mode(0o700).create(folder) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(at(folder)(error)),
            Ok(()) if parent.mode() & GROUP_MAY_WRITE == 0 => {}
            Ok(()) => drop(
                chown(folder, None, Some(parent.gid()))
                    .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o2770))),
            ),
        }
        fs::metadata(folder).map_err(at(folder))
    }
}

/// A link or a pipe under one of our names is neither followed nor waited for.
pub fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    options
}

pub fn random_name() -> String {
    hex::encode(rand::random::<[u8; NAME_DIGITS / 2]>())
}

/// The entries of a folder that have our kind of name, and are of the wanted type. No other is
/// ever counted or deleted.
pub fn own_entries(
    folder: &Path,
    is_wanted: fn(&Metadata) -> bool,
) -> io::Result<impl Iterator<Item = io::Result<(PathBuf, Metadata)>> + use<>> {
    let entries = found(fs::read_dir(folder)).map_err(at(folder))?;
    let entries = entries.filter(|_| !folder.is_symlink());
    let inspect = move |entry: io::Result<fs::DirEntry>| {
        let entry = entry?;
        let name = entry.file_name().into_encoded_bytes();
        let is_digit = |byte: &u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        if name.len() != NAME_DIGITS || !name.iter().all(is_digit) {
            return Ok(None);
        }
        Ok(found(entry.metadata())?.filter(is_wanted).map(|metadata| (entry.path(), metadata)))
    };
    Ok(entries.into_iter().flatten().map(inspect).filter_map(Result::transpose))
}

/// Another daemon may delete a file at any time. NFS then calls its handle stale.
pub fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// Adds the path to an error.
pub fn at(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
