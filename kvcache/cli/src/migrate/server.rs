//! Converts the flags of `lmcache server`, whose sizes are for all workers together.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use anyhow::{Context, ensure};

use super::conversion::Conversion;
use super::entries::{self, Entries};
use super::store;
use crate::names;
use crate::output::shortened;

const DEFAULT_HTTP_PORT: u16 = 8080;
const TWO_TIERS: &str =
    "kvcache has one disk directory, and one remote store: Valkey, Redis, S3 or a shared folder";
const CONVERTED: [&str; 6] =
    ["l1-size-gb", "l1-manager", "l2-adapter", "eviction-policy", "http-host", "http-port"];

/// `words` may be one string, as copied from a script.
pub fn convert(words: &[String], conversion: &mut Conversion) -> anyhow::Result<()> {
    let words = match words {
        [line] => shlex::split(line).context("the command line has an unclosed quote")?,
        _ => words.to_vec(),
    };
    let start = words.iter().position(|word| word.ends_with("server"));
    let start = start.context("the command line must be `lmcache server FLAGS`")?;
    let (mut flags, mut tiers) = (Entries::default(), Vec::new());
    let mut words = words[start..].iter().peekable();
    while let Some(word) = words.next() {
        // A word that is not a flag is an extra value of the previous flag, and is skipped.
        let Some(flag) = word.strip_prefix("--") else { continue };
        let (name, value) = flag.split_once('=').unwrap_or_else(|| {
            (flag, words.next_if(|next| !next.starts_with("--")).map_or("true", String::as_str))
        });
        let (label, key) = (format!("--{}", shortened(name)), entries::key(name));
        if let Some(meant) = names::correction(name, CONVERTED) {
            ensure!(entries::key(meant) == key, "LMCache has no {label}: did you mean --{meant}?");
        }
        if key == "l1_manager" || key == "l2_adapter" {
            let mut fields = Entries::default();
            fields.add_json("", &label, value)?;
            tiers.push((label, fields));
        } else {
            flags.set(name, &label, value);
        }
    }

    let mut dram = flags.take("l1_size_gb").map_or(Ok(0.0), |size| size.gib())?;
    let mut folders = Vec::new();
    for (label, mut fields) in tiers {
        let kind = fields.take("type").map(|kind| kind.value.to_lowercase()).unwrap_or_default();
        let label = format!("{label} of type {}", shortened(&kind));
        match &*kind {
            "dram" => dram += fields.take("size_gb").map_or(Ok(0.0), |size| size.gib())?,
            "fs" | "fs_native" => {
                folders.push((label, fields));
                continue;
            }
            "resp" | "valkey" | "s3" if !conversion.has("remote") => {
                let mut field = |key| fields.take(key).map(|entry| entry.value).unwrap_or_default();
                let address = match &*kind {
                    "resp" => format!("{}:{}", field("host"), field("port")),
                    "valkey" => field("startup_nodes"),
                    _ => field("s3_endpoint").trim_start_matches("s3://").into(),
                };
                store::convert(&label, &format!("{kind}://{address}"), &mut fields, conversion);
            }
            _ => {
                conversion.leave_out(&label, TWO_TIERS);
                continue;
            }
        }
        conversion.leave_out_rest(fields);
    }
    // Adapters are listed nearest first, so the last folder is the likeliest to be shared.
    for (label, mut fields) in folders.into_iter().rev() {
        folder(&label, &mut fields, conversion)?;
        conversion.leave_out_rest(fields);
    }
    if dram > 0.0 {
        conversion.set_size("dram", dram);
        conversion.note("The server's sizes are for all workers, as kvcache's are.");
    } else {
        conversion.note("With no --l1-size-gb, dram is a quarter of free memory.");
    }
    conversion.set_policy(flags.take("eviction_policy"));
    http(&mut flags, conversion)?;
    conversion.leave_out_rest(flags);
    Ok(())
}

/// A folder is the remote store, unless there is another. It is then taken for a local disk.
fn folder(label: &str, fields: &mut Entries, conversion: &mut Conversion) -> anyhow::Result<()> {
    let gib = fields.take("max_capacity_gb").map_or(Ok(0.0), |size| size.gib())?;
    let path = fields.take("base_path").map(|path| path.value).unwrap_or_default();
    if !conversion.has("remote") {
        store::folder(label, &path, gib, conversion);
    } else if conversion.has("disk") {
        conversion.leave_out(label, TWO_TIERS);
    } else if gib == 0.0 || path.is_empty() {
        let reason = "remote is taken. If this folder is local, set disk and disk_size";
        conversion.leave_out(label, reason);
    } else {
        conversion.set_disk(label, &path, gib);
        conversion.note(format!(
            "{label} became disk, since remote is taken. Only one daemon can use that directory: \
             if hosts share it, remove disk and disk_size."
        ));
    }
    Ok(())
}

fn http(flags: &mut Entries, conversion: &mut Conversion) -> anyhow::Result<()> {
    let (host, port) = (flags.take("http_host"), flags.take("http_port"));
    if host.is_none() && port.is_none() {
        return Ok(());
    }
    let host = host.filter(|host| !host.value.eq_ignore_ascii_case("localhost"));
    let host = host.map_or(Ok(IpAddr::V4(Ipv4Addr::LOCALHOST)), |host| host.value.parse());
    let host = host.context("--http-host must be an IP address")?;
    let port = port.map_or(Ok(DEFAULT_HTTP_PORT), |port| port.value.parse());
    let port = port.context("--http-port must be a port number")?;
    conversion.settings.push(("http", SocketAddr::new(host, port).to_string()));
    if !host.is_loopback() {
        conversion.note("Other hosts get metrics only with a token: see http_token_file.");
    }
    Ok(())
}
