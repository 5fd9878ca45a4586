//! Collects the converted settings, with notes on what could not be converted.

use std::path::Path;

use super::entries::{Entries, Entry};
use super::reasons;
use crate::output::exact_size;

/// A flag without its dashes, and its value.
pub type Setting = (&'static str, String);

#[derive(Default)]
pub struct Conversion {
    pub keeps_secrets: bool,
    pub settings: Vec<Setting>,
    pub notes: Vec<String>,
    /// The name of each setting that has no equivalent, and why. Values may be secret, so they
    /// never appear.
    pub left_out: Vec<String>,
}

impl Conversion {
    pub fn has(&self, name: &str) -> bool {
        self.settings.iter().any(|(own, _)| *own == name)
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    pub fn leave_out(&mut self, label: &str, reason: &str) {
        self.left_out.push(format!("{label}: {reason}"));
    }

    pub fn leave_out_rest(&mut self, entries: Entries) {
        for Entry { key, label, .. } in entries.0 {
            self.leave_out(&label, reasons::of(&key).unwrap_or("kvcache has no such setting"));
        }
    }

    /// LMCache's "GB" is 2^30 bytes.
    pub fn set_size(&mut self, name: &'static str, gib: f64) {
        self.settings.push((name, exact_size(((gib * 1024.0).ceil() as u64) << 20)));
    }

    /// LMCache can spread a tier over several directories, separated by commas.
    pub fn first_path<'a>(&mut self, label: &str, paths: &'a str) -> Option<&'a str> {
        let mut paths = paths.split(',').map(str::trim).filter(|path| !path.is_empty());
        let first = paths.next()?;
        if paths.next().is_some() {
            let reason = "kvcache uses one directory, so the first path gets the whole size";
            self.leave_out(&format!("{label}, after its first path"), reason);
        }
        Some(first.strip_prefix("file://").unwrap_or(first))
    }

    pub fn set_disk(&mut self, label: &str, paths: &str, gib: f64) {
        let Some(first) = self.first_path(label, paths) else { return };
        self.settings.push(("disk", Path::new(first).join("kvcache").to_string_lossy().into()));
        self.set_size("disk-size", gib);
        self.note("disk is a new subdirectory of LMCache's. LMCache's files can be deleted.");
    }

    pub fn set_policy(&mut self, entry: Option<Entry>) {
        match entry {
            Some(entry) if entry.value.eq_ignore_ascii_case("lru") => {
                self.settings.push(("policy", "lru".into()));
                self.note("Remove policy to use the default, which learns what gets reused.");
            }
            Some(entry) => {
                self.leave_out(&entry.label, "kvcache has learned (the default) and lru")
            }
            None => {}
        }
    }
}
