//! `kvcache pins` and `kvcache unpin`.

use std::time::Duration;

use anyhow::{bail, ensure};
use kvcache_core::ByteSize;
use kvcache_proto::v1;
use serde_json::json;

use super::{call, print};
use crate::flags::ClientFlags;
use crate::output;

const ID_DIGITS: usize = 12;

/// Shortens a pin's key, which is in hexadecimal.
pub fn id(key: &str) -> String {
    key.chars().take(ID_DIGITS).collect()
}

pub fn list(flags: &ClientFlags) -> anyhow::Result<v1::ListPinsResponse> {
    call(flags, async |mut rpc| rpc.list_pins(v1::ListPinsRequest {}).await)
}

pub fn restart_note(not_saved: &str) -> String {
    match not_saved {
        "" => "Pins outlast a restart of the daemon".into(),
        cause => format!("Pins end if the daemon restarts: {cause}"),
    }
}

pub(super) fn show(flags: &ClientFlags) -> anyhow::Result<()> {
    let v1::ListPinsResponse { pins, not_saved } = list(flags)?;
    let header = ["ID", "MODEL", "TOKENS", "SIZE", "TIME LEFT", "STATE"];
    let text = match pins.is_empty() {
        true => "No prompt is pinned".into(),
        false => output::table(&header, pins.iter().map(row)) + "\n\n" + &restart_note(&not_saved),
    };
    let fields = |pin: &v1::PinnedPrompt| {
        json!({
            "id": id(&pin.key),
            "model": pin.model,
            "tokens": pin.tokens,
            "bytes": pin.bytes,
            "seconds_left": pin.seconds_left,
            "is_restoring": pin.is_restoring,
        })
    };
    let not_saved = Some(not_saved).filter(|cause| !cause.is_empty());
    let pins: Vec<_> = pins.iter().map(fields).collect();
    print(flags, json!({ "pins": pins, "not_saved": not_saved }), text)
}

fn row(pin: &v1::PinnedPrompt) -> Vec<String> {
    let left = Duration::from_secs(pin.seconds_left.ceil() as u64);
    vec![
        id(&pin.key),
        output::printable(&pin.model),
        pin.tokens.map_or("unknown".into(), |tokens| tokens.to_string()),
        ByteSize(pin.bytes).to_string(),
        humantime::format_duration(left).to_string(),
        if pin.is_restoring { "being read from disk" } else { "in DRAM" }.into(),
    ]
}

pub(super) fn end(wanted: &str, flags: &ClientFlags) -> anyhow::Result<()> {
    let wanted = wanted.trim().to_ascii_lowercase();
    ensure!(wanted.len() >= ID_DIGITS, "a pin's id has {ID_DIGITS} digits");
    let Some(pin) = list(flags)?.pins.into_iter().find(|pin| pin.key.starts_with(&wanted)) else {
        bail!("there is no pin {wanted:?}: `kvcache pins` lists them");
    };
    let (namespace, keys) = (hex::decode(&pin.namespace)?.into(), hex::decode(&pin.key)?.into());
    let request = v1::PinRequest { prefixes: vec![v1::Prefix { namespace, keys }], seconds: 0.0 };
    call(flags, async |mut rpc| rpc.pin(request).await)?;
    print(flags, json!({ "id": id(&pin.key) }), format!("The pin {} has ended", id(&pin.key)))
}
