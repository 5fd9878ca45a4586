//! Converts the settings of in-process LMCache, which runs inside each vLLM worker.

use anyhow::{bail, ensure};

use super::conversion::Conversion;
use super::entries::{Entries, Entry};
use super::{reasons, store};
use crate::names;

const DEFAULT_CPU_GIB: f64 = 5.0;
const CONVERTED: [&str; 7] = [
    "local_cpu",
    "max_local_cpu_size",
    "local_disk",
    "max_local_disk_size",
    "remote_url",
    "cache_policy",
    "extra_config",
];

pub fn convert(
    mut entries: Entries,
    workers: Option<u32>,
    conversion: &mut Conversion,
) -> anyhow::Result<()> {
    check_keys(&entries)?;
    let count = f64::from(workers.unwrap_or(1));
    conversion.note(match workers {
        Some(workers) => format!(
            "LMCache's sizes are for each worker, and were multiplied by {workers}. An MLA model \
             is stored once for all ranks, so it needs only one worker's size."
        ),
        None => "LMCache's sizes are for each worker, and 1 worker was assumed. For more, use \
                 `kvcache migrate --workers N`."
            .into(),
    });

    let dram = entries.take("max_local_cpu_size").map(|size| size.gib()).transpose()?;
    if dram.is_none() {
        conversion.note(format!("dram is from LMCache's default of {DEFAULT_CPU_GIB} GiB."));
    }
    match dram.unwrap_or(DEFAULT_CPU_GIB) {
        0.0 => conversion.leave_out("max_local_cpu_size of 0", "kvcache always has a DRAM pool"),
        gib => conversion.set_size("dram", gib * count),
    }
    if let Some(switch) = entries.take("local_cpu").filter(|switch| !switch.is_true()) {
        conversion.leave_out(&switch.label, "the DRAM pool always caches what passes through it");
    }

    let size = entries.take("max_local_disk_size");
    match (entries.take("local_disk"), size.as_ref().map_or(Ok(0.0), Entry::gib)?, size) {
        (Some(disk), 0.0, _) => conversion.leave_out(&disk.label, "it has no max_local_disk_size"),
        (Some(disk), gib, _) => conversion.set_disk(&disk.label, &disk.value, gib * count),
        (None, gib, Some(size)) if gib > 0.0 => {
            conversion.leave_out(&size.label, "there is no local_disk");
        }
        (None, ..) => {}
    }
    if let Some(url) = entries.take("remote_url") {
        store::convert(&url.label, &url.value, &mut entries, conversion);
    }
    conversion.set_policy(entries.take("cache_policy"));
    conversion.leave_out_rest(entries);
    Ok(())
}

/// Refuses a misspelt key, or a file that is not LMCache's. Either would otherwise silently give a
/// pool of the default size.
fn check_keys(entries: &Entries) -> anyhow::Result<()> {
    let ours: Vec<_> = names::all().iter().map(|name| names::key(name)).collect();
    for Entry { key, label, .. } in entries.0.iter().filter(|e| !CONVERTED.contains(&&*e.key)) {
        if let Some(meant) = names::correction(key, CONVERTED) {
            bail!("LMCache has no key {label}: did you mean {meant}?");
        }
        ensure!(
            !ours.contains(key) || label.starts_with("LMCACHE_"),
            "YAML is read as LMCache's, and {label} is kvcache's: write it in TOML, as {key} = \"...\""
        );
    }
    let is_known = |key| CONVERTED.contains(&key) || reasons::of(key).is_some();
    ensure!(
        entries.0.is_empty() || entries.keys().any(is_known),
        "found none of LMCache's keys, such as max_local_cpu_size, at the top level"
    );
    Ok(())
}
