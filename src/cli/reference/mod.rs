//! The reference that `--help` and the manual pages give after a command's flags.
//!
//! A file has headings that end in a colon, and blocks indented by two spaces. Lines indented by six define the line above them.

use clap::Command;

macro_rules! texts {
    ($($name:literal),+ $(,)?) => { [$(($name, include_str!(concat!($name, ".txt")))),+] };
}

/// By the command's name, with `fault-` before those of `fault`.
const TEXTS: [(&str, &str); 21] = texts![
    "attach",
    "crash",
    "create",
    "delete",
    "eject",
    "fault-add",
    "health",
    "insert",
    "list",
    "log",
    "path",
    "power-cut",
    "prune",
    "rollback",
    "run",
    "save",
    "serve",
    "stand-ins",
    "stats",
    "tcmu-mem",
    "vm"
];

pub fn of(command: &Command) -> Option<&'static str> {
    let name = match command.get_name() {
        "add" => "fault-add",
        "list" if command.get_positionals().next().is_some() => "fault-list",
        name => name,
    };
    TEXTS
        .iter()
        .find_map(|&(own, text)| (own == name).then_some(text))
}

/// `-h` stays short.
pub fn add_to_long_help(command: Command) -> Command {
    match (of(&command), command.get_after_help()) {
        (Some(text), Some(short)) => {
            let long = format!("{short}\n\n{text}");
            command.after_long_help(long)
        }
        (Some(text), None) => command.after_long_help(text),
        (None, _) => command,
    }
}
