//! Settings from the environment.

use std::env;
use std::ffi::OsString;

use anyhow::bail;
use kvcache_daemon::TOKEN_VARIABLE;
use kvcache_daemon::remote::PASSWORD_VARIABLE;
use kvcache_transfer::gpu::DRIVER_VARIABLE;

use super::{Given, key, names, near_miss};

const PREFIX: &str = "KVCACHE_";
/// Those that have no flag or key, and what each is for.
pub const OTHERS: [(&str, &str); 3] = [
    (TOKEN_VARIABLE, "The [token](guides/deploy.md#http) for HTTP, unless a file gives it"),
    (PASSWORD_VARIABLE, "The password for Valkey or Redis, unless the URL has one"),
    (DRIVER_VARIABLE, "Another file for [the GPU's driver](guides/gpu.md)"),
];

pub fn name(setting: &str) -> String {
    format!("{PREFIX}{}", key(setting).to_uppercase())
}

/// Those that are set and have our prefix, but for [`OTHERS`].
pub fn present() -> impl Iterator<Item = OsString> {
    let ours = |name: &OsString| name.as_encoded_bytes().starts_with(PREFIX.as_bytes());
    let names = env::vars_os().map(|(name, _)| name).filter(ours);
    names.filter(|name| OTHERS.iter().all(|(other, _)| name != other))
}

pub(super) fn read() -> Vec<Given> {
    let given = |setting: String| {
        let origin = name(&setting);
        let value = env::var_os(&origin).filter(|value| !value.is_empty())?;
        Some(Given { name: setting, values: vec![value], origin })
    };
    names().into_iter().filter_map(given).collect()
}

/// Only a near miss is an error: Kubernetes sets `KVCACHE_PORT` and more for a service of our name.
pub(super) fn check_spelling() -> anyhow::Result<()> {
    let others = OTHERS.map(|(other, _)| other.to_owned());
    let known: Vec<_> = names().iter().map(|setting| name(setting)).chain(others).collect();
    for variable in present().filter_map(|name| name.into_string().ok()) {
        let endings = known.iter().map(|name| &name[PREFIX.len()..]);
        if !known.contains(&variable)
            && let Some(meant) = near_miss(&variable[PREFIX.len()..], endings)
        {
            bail!("unknown variable {}: did you mean {PREFIX}{meant}?", variable.escape_debug());
        }
    }
    Ok(())
}
