//! A fake driver of a test's own. `tests/fake_gpu/device.h` says how to steer it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};

use kvcache_transfer::gpu::{DRIVER_VARIABLE, Device, Driver, Method, Paths, Vendor};
use tempfile::TempDir;

use crate::support::{Process, TestHost};

pub const VENDORS: [Vendor; 2] = [Vendor::Cuda, Vendor::Hip];

pub struct FakeGpu {
    folder: TempDir,
    pub library: PathBuf,
}

fn built(vendor: Vendor) -> &'static Path {
    static BUILT: [OnceLock<PathBuf>; 2] = [const { OnceLock::new() }; 2];
    BUILT[vendor as usize].get_or_init(|| {
        let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("fake-{vendor}.so"));
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fake_gpu/build.sh");
        let status = Command::new("sh").args([script, &vendor.to_string()]).arg(&library).status();
        assert!(status.unwrap().success());
        library
    })
}

impl FakeGpu {
    pub fn new(vendor: Vendor) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let library = folder.path().join(["libcuda.so.1", "libamdhip64.so.7"][vendor as usize]);
        fs::copy(built(vendor), &library).unwrap();
        Self { folder, library }
    }

    pub fn set(&self, name: &str, value: impl ToString) -> &Self {
        fs::write(self.folder.path().join(name), value.to_string()).unwrap();
        self
    }

    pub fn unset(&self, name: &str) {
        fs::remove_file(self.folder.path().join(name)).unwrap();
    }

    pub fn driver(&self) -> Arc<Driver> {
        Driver::open(&self.library).unwrap()
    }

    pub fn paths(&self, method: Method) -> Paths {
        Paths::check(&Device::open(&self.driver(), 0).unwrap(), method).unwrap()
    }

    pub fn command(&self, host: &TestHost, args: &[&str]) -> Command {
        let mut command = host.command(args);
        command.env(DRIVER_VARIABLE, &self.library);
        command
    }

    pub fn serve(&self, host: &TestHost, flags: &[&str]) -> Process {
        host.start(self.command(host, &["serve"]).args(flags))
    }

    /// What each call of this kind has noted, in every process.
    pub fn calls(&self, kind: &str) -> Vec<String> {
        let log = fs::read_to_string(self.folder.path().join("calls")).unwrap_or_default();
        log.lines().filter_map(|line| Some(line.strip_prefix(kind)?.trim().into())).collect()
    }

    pub fn forget_calls(&self) {
        self.assert_used_well();
        self.set("calls", "");
    }

    fn assert_used_well(&self) {
        assert_eq!([self.calls("fault").len(), self.calls("uncleared error").len()], [0, 0]);
    }
}

impl Drop for FakeGpu {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.assert_used_well();
        }
    }
}
