//! The report of a crash test as one page, with no script and nothing to fetch.

use std::fmt::{self, Write};

use anyhow::Result;

use super::text;
use crate::api::one_line;
use crate::crash::{Cause, Event, EventKind, Failure, Fate, Report, count};

/// A state may lose any number of writes, and a mark may have any length.
const MOST_LETTERS: usize = 5000;

const HEAD: &str = r#"<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Crash test</title>
"#;

/// Text that stays text.
struct Text<'a>(&'a str);

impl fmt::Display for Text<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let cut = self.0.char_indices().nth(MOST_LETTERS);
        let shown = &self.0[..cut.map_or(self.0.len(), |(place, _)| place)];
        let lines: Vec<_> = shown
            .lines()
            .map(|line| one_line(&line.replace('\t', "    ")))
            .collect();
        out.write_str(&quick_xml::escape::escape(lines.join("\n")))?;
        out.write_str(if cut.is_some() {
            "… (the JSON report has the rest)"
        } else {
            ""
        })
    }
}

fn write_event(page: &mut String, event: &Event, is_after: bool) -> fmt::Result {
    let time = format!(
        "{}.{:03}",
        event.microseconds / 1000,
        event.microseconds % 1000
    );
    if event.kind == EventKind::Crash {
        return writeln!(
            page,
            r#"<tr class="crash"><td>{time}</td><td colspan="2">the crash</td></tr>"#
        );
    }
    let class = match event.fate {
        _ if is_after => "after",
        Some(Fate::Lost | Fate::Torn) => "lost",
        _ if event.kind == EventKind::Mark => "mark",
        _ => "kept",
    };
    let mut cell = Text(&text::event_text(event)).to_string();
    if event.fate.is_some() {
        write!(cell, " <small>{}</small>", text::fate_name(event.fate))?;
    }
    if event.is_culprit {
        cell += " <strong>the call to fix</strong>";
    }
    let (program, disk) = if event.kind == EventKind::Disk {
        ("", &*cell)
    } else {
        (&*cell, "")
    };
    writeln!(
        page,
        r#"<tr class="{class}"><td>{time}</td><td>{program}</td><td>{disk}</td></tr>"#
    )
}

fn write_cause(page: &mut String, cause: &Cause) -> fmt::Result {
    page.push_str("<h3>Time line</h3>\n<table class=\"timeline\"><tr><th>ms</th><th>The program</th><th>The disk</th></tr>\n");
    let mut is_after = false;
    for event in &cause.events {
        write_event(page, event, is_after)?;
        is_after |= event.kind == EventKind::Crash;
    }
    page.push_str("</table>\n");
    if !cause.differences.is_empty() {
        page.push_str("<h3>Files</h3>\n<table class=\"files\">\n");
        for difference in &cause.differences {
            writeln!(
                page,
                "<tr><td>{}</td><td>{}</td></tr>",
                Text(&difference.file),
                Text(&difference.how)
            )?;
        }
        page.push_str("</table>\n");
    }
    Ok(())
}

fn write_failure(page: &mut String, failure: &Failure, cause: Option<&Cause>) -> fmt::Result {
    let states = cause.map_or(String::new(), |cause| {
        format!(", in {}", count(cause.states, "state"))
    });
    writeln!(
        page,
        "<section>\n<h2>{}{states}</h2>\n<dl>",
        Text(&text::headline(failure))
    )?;
    for (label, row) in text::diagnosis(failure, cause) {
        writeln!(page, "<dt>{label}</dt><dd>{}</dd>", Text(&row))?;
    }
    page.push_str("</dl>\n");
    cause.map_or(Ok(()), |cause| write_cause(page, cause))?;
    let blocks = [
        ("Output", &*failure.output),
        (
            "The server's log",
            failure.server_log.as_deref().unwrap_or_default(),
        ),
        ("To check this state again", &failure.command),
    ];
    for (title, block) in blocks.into_iter().filter(|(_, block)| !block.is_empty()) {
        writeln!(page, "<h3>{title}</h3>\n<pre>{}</pre>", Text(block))?;
    }
    writeln!(page, "</section>")
}

pub fn render(report: &Report) -> Result<String> {
    let mut page = format!("{HEAD}<style>\n{}</style>\n", include_str!("page.css"));
    let ([explored, verdict], has_failed) = (text::summary(report), !report.failures.is_empty());
    let (verdict, rest) = verdict.split_once("; ").unwrap_or((&verdict, ""));
    writeln!(
        page,
        r#"<h1 class="{}">{}</h1>"#,
        if has_failed { "failed" } else { "passed" },
        Text(verdict)
    )?;
    writeln!(page, "<p>{}</p>\n<p>{}</p>", Text(&explored), Text(rest))?;
    for warning in &report.warnings {
        writeln!(page, r#"<p class="warning">{}</p>"#, Text(warning))?;
    }
    for (failure, cause) in text::examples(report) {
        write_failure(&mut page, failure, cause)?;
    }
    Ok(page + "</html>\n")
}
