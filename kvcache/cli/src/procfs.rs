//! Reads fields of files under /proc.

use std::fs;

/// The value of the first `name: value` line of a file under /proc.
pub fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    Some(fields.find(|field| field.0.trim() == name)?.1.trim().into())
}
