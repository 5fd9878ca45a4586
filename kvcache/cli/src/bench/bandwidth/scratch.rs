//! Keeps a run's blocks apart from the user's, and removes them however the run ends.
//!
//! On a disk the blocks go into a new folder. In a remote store they go under a random namespace.
//! A separate process removes them, so that it still happens if the benchmark is killed. That
//! process waits for the end of a pipe, which the benchmark and its daemon both hold open.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, ensure};
use kvcache_core::{ByteSize, Key};
use kvcache_daemon::{Settings, disk, remote};
use kvcache_tier::Selection;
use rustix::io::{FdFlags, fcntl_setfd};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::options::Options;
use super::valkey;
use crate::Launcher;
use crate::bench::host;

/// A write that the daemon had sent may reach the store this long after the daemon has gone.
const SETTLE_TIME: Duration = Duration::from_millis(250);

/// Where the user wants a lower tier to be measured.
#[derive(Clone, Debug)]
pub enum Place {
    Disk(PathBuf),
    Remote(remote::Settings),
}

impl Place {
    /// The places that the flags name. Each must have `room` to spare.
    pub fn all(options: &Options, room: ByteSize) -> anyhow::Result<Vec<Self>> {
        let mut places = Vec::new();
        if let Some(folder) = &options.disk {
            let checked = check_disk(folder, room);
            places.push(Self::Disk(
                checked.with_context(|| format!("cannot use --disk {folder:?}"))?,
            ));
        }
        if let Some(url) = &options.remote {
            let settings = remote_settings(url, options.remote_connections.map(usize::from))?;
            let address = &settings.address;
            ensure!(address.folder().is_none(), "to measure a folder, give its path to --disk");
            if !address.is_s3() {
                valkey::check(address, room).with_context(|| format!("cannot use {address}"))?;
            }
            places.push(Self::Remote(settings));
        }
        Ok(places)
    }
}

fn remote_settings(url: &str, connections: Option<usize>) -> anyhow::Result<remote::Settings> {
    let (timeout, compression) = (remote::DEFAULT_TIMEOUT, Default::default());
    Ok(remote::Settings { address: url.parse()?, size: None, connections, timeout, compression })
}

/// Returns the directory's real path.
fn check_disk(folder: &Path, room: ByteSize) -> anyhow::Result<PathBuf> {
    let folder = folder.canonicalize()?;
    ensure!(folder.is_dir(), "it is not a directory");
    let kind = host::mount_of(&folder).map(|mount| mount.kind).unwrap_or_default();
    ensure!(!["tmpfs", "ramfs"].contains(&&*kind), "it is on {kind}, which is memory and no disk");
    let space = rustix::fs::statvfs(&folder)?;
    // Twice the room is asked for, so that the run never fills a disk that others write to.
    let (free, wanted) = (ByteSize(space.f_bavail.saturating_mul(space.f_frsize)), 2 * room.0);
    ensure!(
        free.0 >= wanted,
        "it has {free} free, and needs {}: lower --tier-working-set",
        ByteSize(wanted)
    );
    Ok(folder)
}

/// What the cleaning process reads from its pipe. A command line would reveal the URL's password.
#[derive(Serialize, Deserialize)]
struct Order {
    digest: Key,
    disk: Option<OsString>,
    url: Option<String>,
}

pub struct Scratch {
    place: Place,
    digest: Key,
    cleaner: Child,
}

impl Scratch {
    /// Start the daemon after this, and stop it before this is dropped.
    pub fn new(launcher: &Launcher, place: &Place, digest: Key) -> anyhow::Result<Self> {
        let order = match place {
            Place::Disk(disk) => Order { digest, disk: Some(disk.into()), url: None },
            Place::Remote(own) => {
                Order { digest, disk: None, url: Some(own.address.reveal().into()) }
            }
        };
        let mut command = Command::new(&launcher.program);
        command.args(&launcher.args).args(["bench", "bandwidth", "--clean-up"]);
        // In its own process group, the cleaner misses the signals that a terminal sends.
        let cleaner = command.stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0).spawn();
        let cleaner = cleaner.context("cannot start the process that cleans up")?;
        let mut scratch = Self { place: place.clone(), digest, cleaner };
        let pipe = scratch.cleaner.stdin.as_mut().context("the cleaner has no pipe")?;
        pipe.write_all(&serde_json::to_vec(&order)?)?;
        // Without close-on-exec, the daemon inherits the pipe.
        fcntl_setfd(pipe, FdFlags::empty())?;
        Ok(scratch)
    }

    pub fn configure(&self, settings: &mut Settings, room: ByteSize) {
        match &self.place {
            Place::Disk(disk) => {
                let (folder, size) = (own_folder(disk, &self.digest), ByteSize(2 * room.0));
                let (io, compression) = Default::default();
                settings.disk = Some(disk::Settings { folder, size, io, compression });
            }
            Place::Remote(remote) => settings.remote = Some(remote.clone()),
        }
    }

    pub fn remove(mut self) -> anyhow::Result<()> {
        // Waiting closes the pipe.
        ensure!(self.cleaner.wait()?.success(), "its blocks could not be removed");
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.cleaner.wait();
    }
}

fn own_folder(disk: &Path, digest: &Key) -> PathBuf {
    disk.join(format!("kvcache-bench-{}", hex::encode(&digest[..8])))
}

/// The work of the cleaning process.
pub fn clean_up() -> anyhow::Result<()> {
    // A service manager signals every process of a unit at once.
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    let Order { digest, disk, url } = serde_json::from_str(&io::read_to_string(io::stdin())?)?;
    let folder = disk.map(|disk| own_folder(disk.as_ref(), &digest));
    if let Some(folder) = folder.filter(|folder| folder.exists()) {
        fs::remove_dir_all(&folder).with_context(|| format!("cannot remove {folder:?}"))?;
    }
    url.map_or(Ok(()), |url| delete_blocks(&url, digest)).with_context(|| {
        format!("the remote store may still have blocks under kvcache/*/{}/", hex::encode(digest))
    })
}

fn delete_blocks(url: &str, digest: Key) -> anyhow::Result<()> {
    let settings = kvcache_tier::Settings::Remote(remote_settings(url, None)?);
    let (tier, own) = (kvcache_tier::create(&settings, &[])?, Selection::Namespaces(vec![digest]));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    loop {
        thread::sleep(SETTLE_TIME);
        if runtime.block_on(tier.remove(&own)).map_err(anyhow::Error::msg)? == 0 {
            return Ok(());
        }
    }
}
