//! The manual pages, made from the help.

use std::io;
use std::path::Path;

use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

/// Each paragraph that ends a command's help starts with its heading.
fn sections(help: &str) -> Roff {
    let mut page = Roff::new();
    for (heading, text) in help.split("\n\n").filter_map(|part| part.split_once(":\n")) {
        page.control("SH", [heading.to_uppercase().as_str()]);
        for line in text.lines() {
            page.control("PP", []).text([roman(line.trim())]);
        }
    }
    page
}

fn reference(text: &str) -> Roff {
    let mut page = Roff::new();
    for block in text.split("\n\n") {
        let mut lines = block.lines().peekable();
        if let Some(heading) = lines.next_if(|line| !line.starts_with(' ')) {
            page.control(
                "SH",
                [heading.trim_end_matches(':').to_uppercase().as_str()],
            );
        }
        let (definition, term): (Vec<_>, Vec<_>) =
            lines.partition(|line| line.starts_with("      "));
        page.control(if definition.is_empty() { "PP" } else { "TP" }, []);
        page.text([roman(
            Vec::from_iter(term.iter().map(|line| line.trim())).join(" "),
        )]);
        for line in definition {
            page.text([roman(line.trim())]).control("br", []);
        }
    }
    page
}

fn write_pages(command: &Command, folder: &Path) -> io::Result<()> {
    let mut shown = command
        .get_subcommands()
        .filter(|inner| !inner.is_hide_set());
    shown.try_for_each(|inner| write_pages(inner, folder))?;
    // The library would put all of it under the heading EXTRA.
    let ending = command.get_after_help().map(ToString::to_string);
    let (man, mut page) = (
        Man::new(command.clone().after_help(None).after_long_help(None)),
        Vec::new(),
    );
    man.render(&mut page)?;
    sections(&ending.unwrap_or_default()).to_writer(&mut page)?;
    super::reference::of(command).map_or(Ok(()), |text| reference(text).to_writer(&mut page))?;
    std::fs::write(folder.join(man.get_filename()), page)
}

pub fn write(command: Command, folder: &Path) -> io::Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    write_pages(&command, folder)
}
