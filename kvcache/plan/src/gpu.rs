//! A GPU's datasheet figures, built in or read from a file.

use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use kvcache_core::ByteSize;
use serde::Serialize;

use crate::fields::Fields;
use crate::text;

const FILE_MAX: ByteSize = ByteSize(1 << 20);
const FIELDS: [&str; 6] = ["name", "memory", "memory_gbps", "tflops", "fp8_tflops", "link_gbps"];

/// The columns are the name, GiB of memory, memory GB/s, dense 16-bit TFLOPS, dense 8-bit TFLOPS,
/// and the GB/s of the host link in each direction.
const DATASHEETS: [(&str, u64, f64, f64, f64, f64); 5] = [
    ("MI300X", 192, 5300.0, 1307.0, 2615.0, 64.0),
    ("H100", 80, 3350.0, 989.0, 1979.0, 64.0),
    ("H200", 141, 4800.0, 989.0, 1979.0, 64.0),
    ("B200", 180, 8000.0, 2250.0, 4500.0, 64.0),
    ("A100", 80, 2039.0, 312.0, 312.0, 32.0),
];

#[derive(Clone, Debug, Serialize)]
pub struct Gpu {
    pub name: String,
    pub memory_bytes: u64,
    pub memory_gbps: f64,
    pub tflops: f64,
    pub fp8_tflops: f64,
    pub link_gbps: f64,
}

impl Gpu {
    /// `name` is a known GPU or a JSON file. Returns `None` for vLLM's CPU backend, which has no
    /// datasheet.
    pub fn find(name: &str) -> anyhow::Result<Option<Self>> {
        let named = |known: &str| known.eq_ignore_ascii_case(name.trim());
        if let Some(sheet) = DATASHEETS.into_iter().find(|sheet| named(sheet.0)) {
            let (name, gib, memory_gbps, tflops, fp8_tflops, link_gbps) = sheet;
            let (name, memory_bytes) = (name.into(), gib << 30);
            let gpu = Self { name, memory_bytes, memory_gbps, tflops, fp8_tflops, link_gbps };
            return Ok(Some(gpu));
        }
        if named("cpu") {
            return Ok(None);
        }
        let known = DATASHEETS.map(|sheet| sheet.0).join(", ");
        ensure!(Path::new(name).exists(), "unknown GPU {name:?}: give {known}, CPU or a JSON file");
        let json = text::read(name.as_ref(), FILE_MAX)?;
        Self::parse(&json, name).map(Some).with_context(|| format!("the GPU file {name:?}"))
    }

    fn parse(json: &str, file: &str) -> anyhow::Result<Self> {
        let fields = Fields::parse(json)?;
        if let Some(unknown) = fields.names().find(|name| !FIELDS.contains(name)) {
            bail!("unknown field {unknown:?}: there are {}", FIELDS.join(", "));
        }
        let rate = |name| match fields.number(name)? {
            None => Err(fields.missing(name)),
            Some(rate) if (1e-3..1e9).contains(&rate) => Ok(rate),
            Some(_) => Err(fields.invalid(name, "from 0.001 to 1e9")),
        };
        let memory = fields.get("memory").ok_or_else(|| fields.missing("memory"))?;
        let memory = memory.as_str().map_or_else(|| memory.to_string(), String::from);
        let memory: ByteSize =
            memory.parse().map_err(|error| anyhow!("the field memory: {error}"))?;
        let name = fields.get("name").and_then(|name| name.as_str()).unwrap_or(file);
        let fp8_field = if fields.get("fp8_tflops").is_some() { "fp8_tflops" } else { "tflops" };
        Ok(Self {
            name: name.into(),
            memory_bytes: memory.0,
            memory_gbps: rate("memory_gbps")?,
            tflops: rate("tflops")?,
            fp8_tflops: rate(fp8_field)?,
            link_gbps: rate("link_gbps")?,
        })
    }
}
