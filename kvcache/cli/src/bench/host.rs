//! The hardware that a figure was measured on.

use std::{fmt, fs, thread};

use serde::Serialize;

use crate::procfs;

#[derive(Debug, Serialize)]
pub struct Host {
    cpu: String,
    cores: usize,
    kernel: String,
}

impl Host {
    pub fn describe() -> Self {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        Self {
            cpu: procfs::field("/proc/cpuinfo", "model name")
                .unwrap_or(std::env::consts::ARCH.into()),
            cores: thread::available_parallelism().map_or(1, usize::from),
            kernel: release.trim().into(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} cores of {}, Linux {}", self.cores, self.cpu, self.kernel)
    }
}
