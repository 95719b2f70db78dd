//! Printing results, errors and progress.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::api::{ERROR_PREFIX, one_line};

/// A hostile name must not fill the screen.
const MAX_MESSAGE_LEN: usize = 1000;

#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct ReaderGone;

pub fn output_error(error: io::Error) -> anyhow::Error {
    if error.kind() == io::ErrorKind::BrokenPipe {
        ReaderGone.into()
    } else {
        anyhow::Error::new(error).context("cannot write to standard output")
    }
}

/// The layers below write an option as `name` or `name=value` in backticks, and users' text in double quotes.
pub fn with_flags(message: &str) -> String {
    let (mut spelled, mut rest, mut is_quoted) = (String::new(), message, false);
    while let Some(at) = rest.find(['`', '"', '\\']) {
        spelled += &rest[..at];
        rest = &rest[at..];
        let option = rest
            .strip_prefix('`')
            .and_then(|rest| rest.split_once('`'))
            .filter(|(option, _)| {
                !is_quoted
                    && option.starts_with(|first: char| first.is_ascii_lowercase())
                    && option
                        .chars()
                        .all(|letter| letter.is_ascii_alphanumeric() || "-=".contains(letter))
            });
        if let Some((option, after)) = option {
            spelled += &format!("--{}", option.replacen('=', " ", 1));
            rest = after;
        } else {
            let len = if rest.starts_with("\\\"") || rest.starts_with("\\\\") {
                2
            } else {
                1
            };
            is_quoted ^= rest.starts_with('"');
            spelled += &rest[..len];
            rest = &rest[len..];
        }
    }
    spelled + rest
}

/// To one line that fits a screen.
pub fn shorten(message: &str) -> String {
    let letters: Vec<char> = one_line(&with_flags(message)).chars().collect();
    // The cause is at the start, and the remedy at the end.
    match letters.len().checked_sub(MAX_MESSAGE_LEN) {
        Some(excess @ 1..) => [
            &letters[..MAX_MESSAGE_LEN / 4],
            &['…'],
            &letters[MAX_MESSAGE_LEN / 4 + excess..],
        ]
        .concat()
        .iter()
        .collect(),
        _ => letters.iter().collect(),
    }
}

pub fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "{ERROR_PREFIX}{}", shorten(message));
}

pub fn print_lines(lines: impl IntoIterator<Item = impl Display>) -> Result<()> {
    let text: String = lines.into_iter().map(|line| format!("{line}\n")).collect();
    io::stdout()
        .write_all(text.as_bytes())
        .map_err(output_error)
}

pub fn print_json(report: &impl Serialize) -> Result<()> {
    print_lines([serde_json::to_string_pretty(report)?])
}

/// A heading that starts with `>` is of a column that is aligned to the right.
pub fn print_table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    let top = headings
        .iter()
        .map(|heading| heading.trim_start_matches('>').to_owned())
        .collect();
    let rows: Vec<Vec<String>> = [top]
        .into_iter()
        .chain(rows)
        .map(|row: Vec<String>| row.iter().map(|cell| one_line(cell)).collect())
        .collect();
    let widths: Vec<_> = (0..headings.len())
        .map(|column| {
            rows.iter()
                .map(|row| row[column].chars().count())
                .max()
                .unwrap_or(0)
        })
        .collect();
    print_lines(rows.iter().map(|row| {
        let cell = |((text, width), heading): ((&String, &usize), &&str)| {
            if heading.starts_with('>') {
                format!("{text:>width$}")
            } else {
                format!("{text:<width$}")
            }
        };
        row.iter()
            .zip(&widths)
            .zip(headings)
            .map(cell)
            .collect::<Vec<_>>()
            .join("  ")
            .trim_end()
            .to_owned()
    }))
}

/// It shows only on a terminal.
fn bar(doing: &'static str, template: &str) -> ProgressBar {
    ProgressBar::no_length()
        .with_style(ProgressStyle::with_template(template).expect("a valid template"))
        .with_message(doing)
        .with_finish(ProgressFinish::AndClear)
}

/// Of bytes.
pub fn progress_bar(doing: &'static str) -> ProgressBar {
    bar(
        doing,
        "{msg} {wide_bar} {binary_bytes} {binary_bytes_per_sec}",
    )
}

pub fn counter_bar(doing: &'static str, total: u64) -> ProgressBar {
    let bar = bar(doing, "{msg} {wide_bar} {pos}/{len}");
    bar.set_length(total);
    bar
}

#[cfg(test)]
mod tests {
    #[test]
    fn options_become_flags_and_users_text_stays() {
        let name = "a \" `force` \\";
        assert_eq!(
            super::with_flags(&format!(
                "{name:?} needs `cache=volatile` or `force`, not `a b`"
            )),
            format!("{name:?} needs --cache volatile or --force, not `a b`")
        );
    }
}
