//! A module's parameters, read as the kernel reads them.

use std::collections::BTreeMap;

use crate::api::{Result, error};

/// Each is taken out as it is read, so that what remains is unknown.
pub struct Parameters(BTreeMap<String, Option<String>>);

/// Decimal, or as C writes the other bases.
fn parse_number(text: &str) -> Option<i64> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
    let magnitude = match digits.strip_prefix("0x").or(digits.strip_prefix("0X")) {
        Some(hex) => u32::from_str_radix(hex, 16),
        None => u32::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }),
    };
    Some(sign * i64::from(magnitude.ok()?))
}

impl Parameters {
    /// Of two with one name, the later counts.
    pub fn parse(text: &str) -> Result<Parameters> {
        let words = shlex::split(text).ok_or_else(|| error!(Invalid, "a quote is not closed"))?;
        let pair = |word: &String| {
            let (name, value) = word
                .split_once('=')
                .map_or((&**word, None), |(name, value)| (name, Some(value)));
            (
                name.replace('-', "_"),
                value.map(|value| value.trim_matches('"').to_owned()),
            )
        };
        Ok(Parameters(words.iter().map(pair).collect()))
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>> {
        let given = self.0.remove(name);
        given
            .map(|value| value.ok_or_else(|| error!(Invalid, "write {name}=VALUE")))
            .transpose()
    }

    pub fn signed(&mut self, name: &str, default: i64) -> Result<i64> {
        self.text(name)?.map_or(Ok(default), |text| {
            parse_number(&text).ok_or_else(|| {
                error!(
                    Invalid,
                    "{name} takes a whole number below 2^32, not {text:?}"
                )
            })
        })
    }

    pub fn number(&mut self, name: &str, default: u64) -> Result<u64> {
        let number = self.signed(name, default as i64)?;
        u64::try_from(number).map_err(|_| error!(Invalid, "{name} cannot be negative"))
    }

    pub fn switch(&mut self, name: &str) -> Result<bool> {
        match self.0.remove(name) {
            None => Ok(false),
            Some(None) => Ok(true),
            Some(Some(text)) => match &*text.to_ascii_lowercase() {
                "1" | "y" | "yes" | "on" | "t" | "true" => Ok(true),
                "0" | "n" | "no" | "off" | "f" | "false" => Ok(false),
                _ => Err(error!(Invalid, "{name} takes 0 or 1, not {text:?}")),
            },
        }
    }

    pub fn ignore(&mut self, name: &str) {
        self.0.remove(name);
    }

    pub fn unread(&self) -> Option<&str> {
        self.0.keys().next().map(String::as_str)
    }
}
