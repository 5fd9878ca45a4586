//! The three spellings of a setting: `--disk-size`, `disk_size` and `KVCACHE_DISK_SIZE`.
//!
//! Elsewhere a setting goes by its flag without the leading dashes, such as `disk-size`.

use std::env;
use std::ffi::OsString;

use clap::Arg;
use kvcache_daemon::TOKEN_VARIABLE;
use kvcache_daemon::remote::PASSWORD_VARIABLE;
use kvcache_transfer::gpu::DRIVER_VARIABLE;

use crate::flags;

pub const VARIABLE_PREFIX: &str = "KVCACHE_";
/// The variables that have no flag or key, each with its description in docs/reference/settings.md.
pub const ENVIRONMENT_ONLY: [(&str, &str); 3] = [
    (
        TOKEN_VARIABLE,
        "The [HTTP token](../guides/deploy.md#http), unless `--http-token-file` is set",
    ),
    (PASSWORD_VARIABLE, "The password for Valkey or Redis, unless the URL has one"),
    (
        DRIVER_VARIABLE,
        "The path of the [GPU driver's library](../guides/gpu.md), if not the usual one",
    ),
];

/// Every setting. Each has a variable, and each except `config` has a key.
pub fn all() -> Vec<String> {
    let definition = flags::definition();
    let shown = definition.get_arguments().filter(|arg| !arg.is_hide_set());
    shown.filter_map(Arg::get_long).map(String::from).collect()
}

pub fn key(setting: &str) -> String {
    setting.replace('-', "_")
}

pub fn variable(setting: &str) -> String {
    format!("{VARIABLE_PREFIX}{}", key(setting).to_uppercase())
}

/// The `KVCACHE_*` variables that are set, except those in [`ENVIRONMENT_ONLY`].
pub fn variables_set() -> impl Iterator<Item = OsString> {
    let ours = |name: &OsString| name.as_encoded_bytes().starts_with(VARIABLE_PREFIX.as_bytes());
    let names = env::vars_os().map(|(name, _)| name).filter(ours);
    names.filter(|name| ENVIRONMENT_ONLY.iter().all(|(other, _)| name != other))
}

/// The name in `known` that differs from `name` only by letter case and one or two typos.
pub fn correction<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let normalize = |name: &str| key(name).to_lowercase();
    let distance = |other: &str| strsim::osa_distance(&normalize(name), &normalize(other));
    let candidates = known.into_iter().filter(|other| other.len().abs_diff(name.len()) <= 2);
    let closest = candidates.min_by_key(|other| distance(other))?;
    (distance(closest) <= if closest.len() > 7 { 2 } else { 1 }).then_some(closest)
}
