//! The setting that says when to compress.

use std::fmt;
use std::str::FromStr;

/// This governs writes. Compressed blocks are read in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Only where the disk or store is so slow that compressed blocks load no slower.
    #[default]
    Auto,
    /// Every block that shrinks.
    On,
    Off,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["auto", "on", "off"][*self as usize])
    }
}

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "on" | "true" => Ok(Self::On),
            "off" | "false" => Ok(Self::Off),
            _ => Err("use auto, on or off"),
        }
    }
}
