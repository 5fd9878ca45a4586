//! Reads a length of time, such as `10m` or `1h 30min`.

use std::time::Duration;

const CHARACTERS_MAX: usize = 64;
const DIGITS_MAX: usize = 9;

/// `humantime` panics on some sums near its limit, so longer numbers never reach it.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let numbers = text.split(char::is_alphabetic).flat_map(|part| part.split('.'));
    let is_long = |number: &str| number.matches(char::is_numeric).count() > DIGITS_MAX;
    if text.len() > CHARACTERS_MAX || numbers.into_iter().any(is_long) {
        return Err(format!(
            "a time has at most {CHARACTERS_MAX} characters, and {DIGITS_MAX} digits in a number"
        ));
    }
    humantime::parse_duration(&text).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_people_write_it_and_a_huge_one_is_refused() {
        let seconds = |text| parse_duration(text).ok().map(|time| time.as_secs());
        assert_eq!([" 10M ", "1h 30min", "0s"].map(seconds), [Some(600), Some(5400), Some(0)]);
        for text in ["18446744073709551615s 1000ms", "184467440 737095516 15s 1000ms", "-1s", ""] {
            assert_eq!(seconds(text), None, "{text}");
        }
    }
}
