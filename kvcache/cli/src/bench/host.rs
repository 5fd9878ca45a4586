//! The hardware that a figure was measured on.

use std::{fmt, fs, thread};

use serde::Serialize;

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
            cpu: proc_field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into()),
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

/// The value of the first `name: value` line of a file under /proc.
pub fn proc_field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    Some(fields.find(|field| field.0.trim() == name)?.1.trim().into())
}
