//! Checks that the linker supports the installed SGLang.

use super::{Finding, python};
use crate::Launcher;

const CHECK: &str = "SGLang";
/// The linker leaves any other release uncached.
const SUPPORTED: (u32, u32) = (1, 0);

/// Returns `None` if there is no SGLang.
pub fn finding(launcher: &Launcher) -> Option<Finding> {
    let program = python::find_program(launcher, "sglang")?;
    let version = python::installed_version(&program, &["sglang"]);
    let name = format!("{}, at {program:?}", version.as_deref().unwrap_or("an unknown version"));
    Some(if version.as_deref().and_then(python::release) == Some(SUPPORTED) {
        Finding::ok(CHECK, name)
    } else {
        Finding::warning(CHECK, format!("{name}, is not supported"), "install SGLang 1.0")
    })
}
