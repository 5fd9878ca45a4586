//! The tier's directory: its lock, its version file and its segments. Other files are left alone.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::format::{ENTRY_BYTES, Entry, Header, Layout, PAGE_BYTES, VERSION};
use super::io::probe_direct;
use super::segment::SegmentFile;
use super::settings::OpenError;

const VERSION_FILE: &str = "kvcache-format";
const PROBE_FILE: &str = "kvcache-probe";

/// A segment, and the entries of its index.
pub type FoundSegment = (SegmentFile, Vec<Option<Entry>>);

#[derive(Debug)]
pub struct Folder {
    path: PathBuf,
    pub is_direct: bool,
    next_number: u64,
    /// What the version file says. It is raised only when a newer layout is first used, so that
    /// older releases can open the directory until then.
    version: u32,
    /// This holds the lock, which the kernel releases however the process ends.
    _directory: File,
}

impl Folder {
    /// Also returns the numbers of its segments. A directory that is refused is left unchanged.
    pub fn open(path: &Path, may_be_direct: bool) -> Result<(Self, Vec<u64>), OpenError> {
        let failed = |error| OpenError::Io(path.into(), error);
        DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed)?;
        let directory = File::open(path).map_err(failed)?;
        directory.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => OpenError::InUse(path.into()),
            TryLockError::Error(error) => failed(error),
        })?;
        let (version, is_marked) = check_version(path)?;
        let numbers = segment_numbers(path).map_err(failed)?;
        let next_number = numbers.last().map_or(0, |last| last + 1);
        let mut folder = Self {
            path: path.into(),
            is_direct: false,
            next_number,
            version,
            _directory: directory,
        };
        if !is_marked {
            folder.mark(version).map_err(failed)?;
        }
        folder.is_direct = may_be_direct && folder.takes_direct_io().map_err(failed)?;
        Ok((folder, numbers))
    }

    pub fn create_segment(&mut self, header: Header) -> io::Result<SegmentFile> {
        if header.layout as u32 > self.version {
            self.mark(header.layout as u32)?;
        }
        let number = self.next_number;
        self.next_number += 1;
        let create = || {
            allocate(&self.create_file(&name(number, "data"))?, header.data_bytes())?;
            let index = self.create_file(&name(number, "index"))?;
            allocate(&index, header.index_bytes())?;
            index.write_all_at(&header.encode(), 0)?;
            let data = self.open_file(&name(number, "data"), self.is_direct)?;
            Ok(SegmentFile { number, header, index, data, is_direct: self.is_direct })
        };
        create().inspect_err(|_| drop(self.remove_segment(number)))
    }

    pub fn remove_segment(&self, number: u64) -> io::Result<()> {
        let remove = |kind| match fs::remove_file(self.path.join(name(number, kind))) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        };
        remove("index").and(remove("data"))
    }

    fn mark(&mut self, version: u32) -> io::Result<()> {
        self.create_file(VERSION_FILE)?.write_all_at(format!("{version}\n").as_bytes(), 0)?;
        self.version = version;
        Ok(())
    }

    /// Deletes a segment that a crash or damage has left without its header or its data file.
    pub fn read_segment(&self, number: u64) -> io::Result<Option<FoundSegment>> {
        let open = |kind, direct| match self.open_file(&name(number, kind), direct) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        };
        let (index, data, mut bytes) =
            (open("index", false)?, open("data", self.is_direct)?, vec![]);
        index.as_ref().map(|mut index| index.read_to_end(&mut bytes)).transpose()?;
        let header = bytes.get(..PAGE_BYTES).and_then(Header::decode);
        let (Some(header), Some(index), Some(data)) = (header, index, data) else {
            tracing::warn!("dropping {} from the disk tier: it is not whole", name(number, "*"));
            return self.remove_segment(number).map(|()| None);
        };
        let (count, length) = (header.entries(), data.metadata()?.len());
        let records = (0..count).zip(bytes[PAGE_BYTES..].chunks_exact(ENTRY_BYTES));
        let entries: Vec<_> = records
            .map(|(number, record)| Entry::decode(&header, number, record))
            .take_while(|entry| entry.is_none_or(|entry| entry.end_offset() <= length))
            .collect();
        if entries.len() < count as usize || length < header.data_bytes() {
            // A file was truncated. Its lost blocks will read as zeros, so erase their entries
            // first.
            index.set_len((PAGE_BYTES + entries.len() * ENTRY_BYTES) as u64)?;
            index.set_len(header.index_bytes())?;
            data.set_len(header.data_bytes())?;
        }
        Ok(Some((SegmentFile { number, header, index, data, is_direct: self.is_direct }, entries)))
    }

    fn takes_direct_io(&self) -> io::Result<bool> {
        if self.create_file(PROBE_FILE).is_err() && !segment_numbers(&self.path)?.is_empty() {
            return Ok(false); // A disk with no room for another file still has blocks to read.
        }
        let written = self.open_file(PROBE_FILE, true).and_then(|file| probe_direct(&file));
        fs::remove_file(self.path.join(PROBE_FILE))?;
        // A full disk refuses the write only after it has accepted direct I/O.
        Ok(written.map_or_else(|error| error.kind() == io::ErrorKind::StorageFull, |()| true))
    }

    fn create_file(&self, name: &str) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).truncate(true).mode(0o600);
        options.custom_flags(libc::O_NOFOLLOW).open(self.path.join(name))
    }

    fn open_file(&self, name: &str, direct: bool) -> io::Result<File> {
        let flags = libc::O_NOFOLLOW | if direct { libc::O_DIRECT } else { 0 };
        OpenOptions::new().read(true).write(true).custom_flags(flags).open(self.path.join(name))
    }
}

/// Refuses a directory that a later release has written. Returns its version, and whether its
/// version file says so.
pub fn check_version(path: &Path) -> Result<(u32, bool), OpenError> {
    let start = |name: &str| {
        let mut bytes = Vec::new();
        File::open(path.join(name)).ok()?.take(PAGE_BYTES as u64).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    };
    let marked = start(VERSION_FILE).and_then(|text| {
        String::from_utf8(text).ok()?.trim_start_matches('\u{feff}').trim().parse::<u32>().ok()
    });
    // Each segment's header has the version too, in case the version file has been lost.
    let numbers = segment_numbers(path).unwrap_or_default().into_iter();
    let headers = numbers.filter_map(|number| Header::version(&start(&name(number, "index"))?));
    match headers.chain(marked).fold(Layout::Slots as u32, u32::max) {
        found if found > VERSION => Err(OpenError::Newer(path.into(), found)),
        found => Ok((found, marked == Some(found))),
    }
}

fn name(number: u64, kind: &str) -> String {
    format!("kvcache-{number:08}.{kind}")
}

fn segment_numbers(path: &Path) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for file in fs::read_dir(path)? {
        let file = file?.file_name().to_string_lossy().into_owned();
        let number = file.strip_prefix("kvcache-").and_then(|rest| rest.split_once('.'));
        let number = number.and_then(|(number, _)| number.parse::<u64>().ok());
        let is_ours =
            |&n: &u64| n < u64::MAX / 2 && [name(n, "index"), name(n, "data")].contains(&file);
        numbers.extend(number.filter(is_ours));
    }
    numbers.sort_unstable();
    numbers.dedup();
    Ok(numbers)
}

/// Reserves the space, so that a full disk shows now and direct writes never extend the file.
fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) => file.set_len(bytes),
        result => Ok(result?),
    }
}
