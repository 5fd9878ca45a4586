//! Reads request traces in Mooncake's format: JSON Lines, with an id for each 512 tokens.

use std::io::{BufRead, Read};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::fields::Fields;
use crate::text;

pub const BLOCK_TOKENS: u64 = 512;
/// The most tokens that one prompt, or one answer, may have.
pub const TOKENS_MAX: u64 = 1 << 24;
const LINE_BYTES_MAX: u64 = 1 << 20;
const TIMESTAMP_MAX: f64 = 1e15;

#[derive(Deserialize)]
pub(crate) struct Line {
    /// In milliseconds.
    pub timestamp: f64,
    pub input_length: u64,
    pub output_length: u64,
    pub hash_ids: Vec<u64>,
}

pub(crate) fn read(
    path: &Path,
    mut on_line: impl FnMut(Line) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut file = text::open(path).with_context(|| format!("cannot read the trace {path:?}"))?;
    let (mut bytes, mut requests) = (Vec::new(), 0);
    for number in 1u64.. {
        let location = || format!("{path:?}, line {number}");
        bytes.clear();
        if (&mut file).take(LINE_BYTES_MAX).read_until(b'\n', &mut bytes).with_context(location)?
            == 0
        {
            break;
        }
        ensure!((bytes.len() as u64) < LINE_BYTES_MAX, "{}: it is over 1 MiB long", location());
        // A lone CR ends a line too.
        for line in bytes.split(|&byte| byte == b'\r').filter(|line| !line.trim_ascii().is_empty())
        {
            parse(line).and_then(&mut on_line).with_context(location)?;
            requests += 1;
        }
    }
    ensure!(requests > 0, "the trace {path:?} has no requests");
    Ok(())
}

fn parse(bytes: &[u8]) -> anyhow::Result<Line> {
    let plain = serde_json::from_slice(bytes).ok().filter(|_| bytes.starts_with(b"{"));
    let line: Line = plain.map_or_else(|| parse_loosely(bytes), Ok)?;
    let Line { timestamp, input_length: tokens, output_length, .. } = line;
    ensure!((0.0..TIMESTAMP_MAX).contains(&timestamp), "the timestamp {timestamp} is out of range");
    ensure!((1..=TOKENS_MAX).contains(&tokens), "input_length is {tokens}, not 1 to {TOKENS_MAX}");
    ensure!(output_length <= TOKENS_MAX, "output_length is {output_length}, over {TOKENS_MAX}");
    // The id of a last, partial block is never needed.
    let ids = line.hash_ids.len() as u64;
    if !(tokens / BLOCK_TOKENS..=tokens.div_ceil(BLOCK_TOKENS)).contains(&ids) {
        bail!("{ids} hash_ids do not describe {tokens} tokens in blocks of {BLOCK_TOKENS}");
    }
    Ok(line)
}

/// A slower parser that accepts any letter case and quoted numbers, and names a faulty field.
fn parse_loosely(bytes: &[u8]) -> anyhow::Result<Line> {
    let fields = Fields::parse(&String::from_utf8_lossy(bytes))?;
    let length = |name| fields.count(&[name])?.ok_or_else(|| fields.missing(name));
    let id = |id: &Value| {
        let id = id
            .as_u64()
            .or(id.as_i64().map(i64::cast_unsigned))
            .or_else(|| id.as_str()?.trim().parse().ok());
        id.ok_or_else(|| fields.invalid("hash_ids", "a list of whole numbers"))
    };
    let ids = fields.list("hash_ids")?.ok_or_else(|| fields.missing("hash_ids"))?;
    Ok(Line {
        timestamp: fields.number("timestamp")?.ok_or_else(|| fields.missing("timestamp"))?,
        input_length: length("input_length")? as u64,
        output_length: length("output_length")? as u64,
        hash_ids: ids.iter().map(id).collect::<Result<_, _>>()?,
    })
}
