//! `kvcache doctor`: will kvcache work on this host, and at full speed?

mod gpu;
mod host;
mod layouts;
mod model;
mod python;
mod sglang;
mod vllm;

use std::ffi::OsString;
use std::fmt::Display;

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use kvcache_core::ByteSize;
use kvcache_transfer::gpu::{Driver, Vendor};
use serde::{Deserialize, Serialize};

use crate::engine_command::EngineArgs;
use crate::flags::Socket;
use crate::{Launcher, output};

#[derive(Debug, Args)]
pub struct Options {
    #[command(flatten)]
    socket: Socket,
    /// The DRAM pool size to check the host's limits against [default: as for `kvcache serve`]
    #[arg(long, value_name = "SIZE", allow_negative_numbers = true)]
    dram: Option<ByteSize>,
    /// Also test real copies on every GPU, or only on the one named. Needs about 1 GiB on each GPU
    #[arg(long, value_name = "UUID", num_args = 0..=1)]
    gpu: Option<Option<String>>,
    /// Also tell whether this model, as named to `vllm serve`, will be cached. Reads no weights
    /// and uses no GPU
    #[arg(long, value_name = "MODEL", value_parser = NonEmptyStringValueParser::new())]
    model: Option<String>,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
    /// The flags that `vllm serve` will get
    #[arg(last = true, value_name = "VLLM_FLAGS")]
    vllm_flags: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    Warning,
    Failure,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    detail: String,
    remedy: Option<String>,
}

impl Finding {
    fn ok(check: &'static str, detail: impl Display) -> Self {
        Self { check, level: Level::Ok, detail: detail.to_string(), remedy: None }
    }

    fn warning(check: &'static str, detail: impl Display, remedy: impl Display) -> Self {
        Self { level: Level::Warning, remedy: Some(remedy.to_string()), ..Self::ok(check, detail) }
    }

    fn failure(check: &'static str, detail: impl Display, remedy: impl Display) -> Self {
        Self { level: Level::Failure, ..Self::warning(check, detail, remedy) }
    }
}

#[derive(Serialize)]
struct Report {
    findings: Vec<Finding>,
}

/// Returns 1 if any check failed.
pub fn run(launcher: &Launcher, options: &Options) -> anyhow::Result<u8> {
    let flags = EngineArgs::parse(&options.vllm_flags)?;
    let dram = options.dram.unwrap_or_else(kvcache_daemon::default_pool_size);
    let driver = Driver::find();
    let mut findings = vec![
        host::versions(),
        host::memlock(dram, driver.as_deref().ok()),
        host::huge_pages(),
        host::memory_limit(dram),
        host::numa(),
        host::socket(&options.socket.path()),
        host::drivers(&driver, options.gpu.is_some()),
    ];
    let on_amd = driver.as_ref().is_ok_and(|driver| driver.vendor() == Vendor::Hip);
    let sglang = sglang::finding(launcher);
    findings.extend(vllm::findings(launcher, &flags, on_amd, sglang.is_some()));
    findings.extend(sglang);
    if let Some(name) = &options.model {
        findings.push(model::finding(launcher, name, flags, &options.socket.path()));
    }
    if let (Some(wanted), Ok(driver)) = (&options.gpu, &driver) {
        let gpus = match wanted {
            Some(uuid) => vec![driver.gpu_named(uuid)?],
            None => driver.gpus()?,
        };
        findings.extend(gpu::test_all(launcher, driver, &gpus));
    }
    let failed = findings.iter().any(|finding| finding.level == Level::Failure);
    output::print(&Report { findings }, options.json, describe)?;
    Ok(failed.into())
}

fn describe(report: &Report) -> String {
    let rows = report.findings.iter().map(|Finding { check, level, detail, remedy }| {
        let remedy = remedy.as_ref().map(|remedy| format!("\nRemedy: {remedy}"));
        let level = format!("{level:?}").to_lowercase();
        vec![(*check).into(), level, format!("{detail}{}", remedy.unwrap_or_default())]
    });
    output::table(&["CHECK", "RESULT", "DETAIL"], rows)
}
