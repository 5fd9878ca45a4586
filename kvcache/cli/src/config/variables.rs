//! Settings from the environment.

use std::env;

use anyhow::bail;

use super::Setting;
use crate::names::{self, ENVIRONMENT_ONLY, VARIABLE_PREFIX as PREFIX};

pub fn read() -> Vec<Setting> {
    let setting = |name: String| {
        let origin = names::variable(&name);
        let value = env::var_os(&origin).filter(|value| !value.is_empty())?;
        Some(Setting { name, values: vec![value], origin })
    };
    names::all().into_iter().filter_map(setting).collect()
}

/// Refuses only likely typos. Other unknown variables must pass, since Kubernetes sets
/// `KVCACHE_PORT` and more for a Service named kvcache.
pub fn check_spelling() -> anyhow::Result<()> {
    let others = ENVIRONMENT_ONLY.map(|(other, _)| other.to_owned());
    let known: Vec<_> = names::all().iter().map(|n| names::variable(n)).chain(others).collect();
    for variable in names::variables_set().filter_map(|name| name.into_string().ok()) {
        let endings = known.iter().map(|name| &name[PREFIX.len()..]);
        if !known.contains(&variable)
            && let Some(meant) = names::correction(&variable[PREFIX.len()..], endings)
        {
            bail!("unknown variable {}: did you mean {PREFIX}{meant}?", variable.escape_debug());
        }
    }
    Ok(())
}
