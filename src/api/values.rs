//! Parsing and printing single values. Each error names the cause and the remedy.

use std::time::Duration;

use clap::ValueEnum;

use super::error::{Result, error, refuse, require};
use super::limits::{MAX_DURATION, MAX_NAME_LEN, MAX_SIZE};

/// The first page written takes four more for the tree above it.
const LEAST_LIMIT: u64 = 64 << 10;
const MOST_PHYSICAL: u64 = 1 << 20;

pub fn parse_size(text: &str) -> Result<u64> {
    require!(
        !text.contains(','),
        Invalid,
        "a comma in a size is ambiguous; write 1.5G or 1536M"
    );
    parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim())
        .map_err(|error| match error {
            parse_size::Error::PosOverflow => error!(
                Invalid,
                "that size is too large; the most is {}",
                human_size(MAX_SIZE)
            ),
            _ => error!(
                Invalid,
                "not a size; write it as 512M, 1.5G or a number of bytes"
            ),
        })
}

pub fn human_size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10) as usize;
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!(
        "{}{}",
        number.trim_end_matches(".0"),
        ["B", "K", "M", "G", "T", "P", "E"][power]
    )
}

/// The shortest text that `parse_size` reads as exactly this.
pub fn exact_size(bytes: u64) -> String {
    let power = (bytes.trailing_zeros() / 10).min(5) as usize * usize::from(bytes > 0);
    let unit = ["", "K", "M", "G", "T", "P"][power];
    format!("{}{unit}", bytes >> (10 * power))
}

/// Two sizes for a message that compares them, exact where rounding would make them look alike.
pub fn human_sizes(one: u64, other: u64) -> (String, String) {
    let is_hidden = one != other && human_size(one) == human_size(other);
    let show = if is_hidden { exact_size } else { human_size };
    (show(one), show(other))
}

pub fn parse_switch(value: Option<&str>) -> Result<bool> {
    match value.map(str::to_ascii_lowercase).as_deref() {
        None | Some("1" | "yes" | "true" | "on") => Ok(true),
        Some("0" | "no" | "false" | "off") => Ok(false),
        Some(_) => refuse!(Invalid, "write yes or no"),
    }
}

pub fn parse_choice<T: ValueEnum>(text: &str) -> Result<T> {
    let choices = || {
        T::value_variants()
            .iter()
            .map(choice_name)
            .collect::<Vec<_>>()
            .join(" or ")
    };
    T::from_str(text, true).map_err(|_| error!(Invalid, "write {}", choices()))
}

pub fn choice_name(choice: &impl ValueEnum) -> String {
    choice
        .to_possible_value()
        .map(|value| value.get_name().to_owned())
        .unwrap_or_default()
}

pub fn parse_yes_or_no(text: &str) -> Result<bool> {
    parse_switch(Some(text))
}

pub fn parse_block_size(text: &str) -> Result<u32> {
    check_block_size(parse_size(text)?)
}

pub fn check_block_size(size: u64) -> Result<u32> {
    match size {
        512 | 1024 | 2048 | 4096 => Ok(size as u32),
        _ => refuse!(Invalid, "a block is 512, 1024, 2048 or 4096 bytes"),
    }
}

/// A disk's capacity, rounded down to whole blocks as targetcli's backstores are.
pub fn check_size(size: u64, block_size: u32) -> Result<u64> {
    require!(
        size >= block_size.into(),
        Invalid,
        "a size of {size} bytes is less than one block; give at least {block_size}, or a unit, as in 512M"
    );
    let (asked, most) = human_sizes(size, MAX_SIZE);
    require!(
        size <= MAX_SIZE,
        Invalid,
        "a size of {asked} is too large; the most is {most}"
    );
    Ok(size - size % u64::from(block_size))
}

pub fn parse_duration(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text.trim())
        .map_err(|_| error!(Invalid, "not a duration; write it as 50us, 10ms or 2s"))?;
    require!(
        duration <= MAX_DURATION,
        Invalid,
        "that is too long; the most is 24h"
    );
    Ok(duration)
}

/// One word that `parse_duration` reads as exactly this.
pub fn exact_duration(time: Duration) -> String {
    humantime::format_duration(time)
        .to_string()
        .replace(' ', "")
}

/// A duration whose unit may be left out.
pub fn parse_seconds(text: &str) -> Result<Duration> {
    let duration = parse_duration(&if text.parse::<f64>().is_ok() {
        format!("{text}s")
    } else {
        text.to_owned()
    })?;
    require!(!duration.is_zero(), Invalid, "give a time greater than 0");
    Ok(duration)
}

pub fn parse_timeout(text: &str) -> Result<u32> {
    check_timeout(parse_seconds(text)?)
}

/// The kernel counts `cmd_time_out` in seconds, and with 0 a dead daemon would hang everything.
pub fn check_timeout(timeout: Duration) -> Result<u32> {
    require!(
        timeout.as_secs() > 0 && timeout <= MAX_DURATION && timeout.subsec_nanos() == 0,
        Invalid,
        "a timeout is whole seconds, from 1s to 24h"
    );
    Ok(timeout.as_secs() as u32)
}

/// A disk's name or a snapshot's tag. It has to be at home in configfs, targetcli and `/dev`.
pub fn parse_name(text: &str) -> Result<String> {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "._-".contains(letter);
    require!(
        text.len() <= MAX_NAME_LEN,
        Invalid,
        "a name has at most {MAX_NAME_LEN} characters"
    );
    require!(
        text.starts_with(|first: char| first.is_ascii_alphanumeric()) && text.chars().all(allowed),
        Invalid,
        "a name starts with a letter or a digit, and goes on with those, '.', '_' or '-'"
    );
    Ok(text.to_owned())
}

/// INQUIRY's fields hold printable ASCII and are padded with spaces.
pub fn parse_identity(text: &str, most: usize) -> Result<String> {
    let printable = text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    require!(
        printable && text.len() <= most,
        Invalid,
        "give at most {most} printable ASCII characters"
    );
    Ok(text.to_owned())
}

pub fn parse_physical(text: &str) -> Result<u32> {
    check_physical(parse_size(text)?)
}

pub fn check_physical(size: u64) -> Result<u32> {
    require!(
        size.is_power_of_two() && (512..=MOST_PHYSICAL).contains(&size),
        Invalid,
        "a physical block is a power of two from 512 to 1M"
    );
    Ok(size as u32)
}

pub fn parse_limit(text: &str) -> Result<u64> {
    check_limit(parse_size(text)?)
}

pub fn check_limit(limit: u64) -> Result<u64> {
    require!(
        limit >= LEAST_LIMIT,
        Invalid,
        "a limit is at least {}",
        human_size(LEAST_LIMIT)
    );
    Ok(limit)
}

pub fn parse_serial(text: &str) -> Result<String> {
    parse_identity(text, 64)
}

pub fn parse_vendor(text: &str) -> Result<String> {
    parse_identity(text, 8)
}

pub fn parse_product(text: &str) -> Result<String> {
    parse_identity(text, 16)
}

pub fn parse_revision(text: &str) -> Result<String> {
    parse_identity(text, 4)
}

pub fn parse_count(text: &str) -> Result<u64> {
    let count = text.trim().parse::<u32>().map(u64::from);
    count.map_err(|_| error!(Invalid, "write a whole number below 2^32"))
}

/// `none` is 0, as in SCSI's own fields.
pub fn parse_size_or_none(text: &str) -> Result<u64> {
    if text.eq_ignore_ascii_case("none") {
        Ok(0)
    } else {
        parse_size(text)
    }
}

/// Users' text may hold line ends and a terminal's escapes.
pub fn one_line(text: &str) -> String {
    text.chars()
        .map(|letter| {
            if letter.is_control() {
                letter.escape_default().to_string()
            } else {
                letter.to_string()
            }
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_in_any_spelling() {
        for (text, size) in [
            ("512M", 512 << 20),
            ("1g", 1 << 30),
            ("1.5GiB", 3 << 29),
            ("2 TB", 2 << 40),
            ("1048576", 1 << 20),
        ] {
            assert_eq!(parse_size(text).unwrap(), size, "{text}");
        }
        for text in ["1,5G", "", "G", "-1G", "1X", "99999999P", "1G2", "１G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_short() {
        assert_eq!(
            [0, 1000, 1536, 1 << 30, u64::MAX].map(human_size),
            ["0B", "1000B", "1.5K", "1G", "16E"]
        );
    }

    #[test]
    fn a_size_just_past_the_most_is_named_as_it_was_typed() {
        let refusal = check_size(parse_size("1025T").unwrap(), 512).unwrap_err();
        assert_eq!(
            refusal.message,
            "a size of 1025T is too large; the most is 1P"
        );
    }

    #[test]
    fn durations_need_a_unit_unless_zero() {
        assert_eq!(parse_duration("50us").unwrap(), Duration::from_micros(50));
        assert_eq!(parse_duration("0").unwrap(), Duration::ZERO);
        assert!(parse_duration("5").is_err() && parse_duration("9999d").is_err());
        assert!(parse_timeout("0").is_err() && parse_timeout("1500ms").is_err());
    }

    #[test]
    fn names_stay_out_of_trouble() {
        assert!(parse_name("Db_1.a-b").is_ok());
        for name in [
            "",
            ".",
            "..",
            "-a",
            "a/b",
            "a b",
            "a@b",
            "é",
            &"n".repeat(65),
        ] {
            assert!(parse_name(name).is_err(), "{name}");
        }
    }
}
