//! Asks a dry run of vLLM's engine whether kvcache would cache a model.

use std::path::Path;

use serde::Deserialize;

use super::{Finding, Level, python};
use crate::Launcher;
use crate::engine_command::EngineArgs;

const CHECK: &str = "model";

/// What `kvcache_connector.vllm.dry_run` prints.
#[derive(Deserialize)]
struct Verdict {
    level: Level,
    detail: String,
    remedy: Option<String>,
}

/// `flags` are those that `vllm serve` would get after the model's name.
pub fn finding(launcher: &Launcher, model: &str, flags: EngineArgs, socket: &Path) -> Finding {
    let unchecked = |reason: &str, remedy: &str| {
        Finding::warning(CHECK, format!("{model:?} was not checked: {reason}"), remedy)
    };
    let Some(program) = python::find_program(launcher, "vllm") else {
        return unchecked("there is no vllm on PATH", "activate vLLM's environment");
    };
    let mut dry_run = python::module(&program, "kvcache_connector.vllm.dry_run");
    dry_run.arg(model).args(flags.with_connector(socket));
    let remedy = "install this kvcache in vLLM's environment, and check that `vllm serve` starts";
    let output = match dry_run.output() {
        Ok(output) => output,
        Err(error) => return unchecked(&format!("{:?}: {error}", dry_run.get_program()), remedy),
    };
    let Ok(Verdict { level, detail, remedy }) = serde_json::from_slice(&output.stdout) else {
        let reason = python::last_line(&output.stderr);
        return unchecked(&format!("the dry run ended ({}): {reason}", output.status), remedy);
    };
    let printable = |text: String| text.replace(char::is_control, " ");
    let detail = format!("{model:?} {}", printable(detail));
    Finding { check: CHECK, level, detail, remedy: remedy.map(printable) }
}
