//! Byte counts as people write and read them.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ByteSize(pub u64);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizeError {
    #[error("size {0:?} has no unit: write, for example, {0}GiB or {0}MiB")]
    NoUnit(String),
    #[error(
        "unknown unit {0:?}: use B, KiB, MiB, GiB or TiB (or kB, MB, GB, TB for powers of ten)"
    )]
    UnknownUnit(String),
    #[error("{0:?} is not a size: write a number and a unit, such as 64GiB or 1.5TiB")]
    NotANumber(String),
    #[error("size {0:?} is too large")]
    TooLarge(String),
}

/// `G`, `Gi` and `GiB` are powers of two, and `GB` is a power of ten, as in coreutils.
fn unit_bytes(unit: &str) -> Option<u64> {
    let unit = unit.to_ascii_lowercase();
    if unit == "b" {
        return Some(1);
    }
    let (prefix, suffix) = unit.split_at_checked(1)?;
    let power = "kmgtp".find(prefix)? as u32 + 1;
    match suffix {
        "" | "i" | "ib" => Some(1024u64.pow(power)),
        "b" => Some(1000u64.pow(power)),
        _ => None,
    }
}

impl FromStr for ByteSize {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let text = text.trim();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let number = (number.trim_end().parse::<f64>().ok())
            .filter(|number| number.is_sign_positive())
            .ok_or_else(|| SizeError::NotANumber(text.into()))?;
        if unit.is_empty() {
            return Err(SizeError::NoUnit(text.into()));
        }
        let unit = unit_bytes(unit).ok_or_else(|| SizeError::UnknownUnit(unit.into()))?;
        let bytes = number * unit as f64;
        // Past 2^53 a float no longer counts single bytes.
        if bytes > (1u64 << f64::MANTISSA_DIGITS) as f64 {
            return Err(SizeError::TooLarge(text.into()));
        }
        Ok(Self(bytes as u64))
    }
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let number = format!("{:.2}", self.0 as f64 / (1u64 << (10 * power)) as f64);
        write!(f, "{} {}", number.trim_end_matches('0').trim_end_matches('.'), UNITS[power])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_agree() {
        for text in ["64GiB", "64G", "64g", "64 GiB", " 64gib\r\n", "64Gi", "65536M", "0.0625T"] {
            assert_eq!(text.parse(), Ok(ByteSize(64 << 30)), "{text:?}");
        }
        assert_eq!("64GB".parse(), Ok(ByteSize(64_000_000_000)));
        assert_eq!("512 B".parse(), Ok(ByteSize(512)));
    }

    #[test]
    fn bad_sizes_name_their_fault() {
        let fault = |text: &str| text.parse::<ByteSize>().unwrap_err();
        assert_eq!(fault("64"), SizeError::NoUnit("64".into()));
        assert_eq!(fault("64 gigs"), SizeError::UnknownUnit("gigs".into()));
        assert_eq!(fault("64é"), SizeError::UnknownUnit("é".into()));
        assert_eq!(fault("99999PiB"), SizeError::TooLarge("99999PiB".into()));
        for text in ["", "GiB", "-1GiB", "1,5GiB", "nan", "inf"] {
            assert_eq!(fault(text), SizeError::NotANumber(text.into()));
        }
    }

    #[test]
    fn display_picks_the_unit() {
        let shown = [0, 100, 1536, 10 << 20, 1 << 40].map(|bytes| ByteSize(bytes).to_string());
        assert_eq!(shown, ["0 B", "100 B", "1.5 KiB", "10 MiB", "1 TiB"]);
    }
}
