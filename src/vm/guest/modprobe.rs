//! A small modprobe, for the kernel's own requests and for a host that has no kmod.

use std::ffi::{CString, OsString};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::kmod::init_module;

use crate::host::read_attribute;
use crate::vm::kernel::{Modules, read_module};

/// Where the kernel's modules are mounted.
pub const MODULES: &str = "/run/vm/modules";

pub fn insert(file: &Path, parameters: &str) -> Result<()> {
    match init_module(&read_module(file)?, &CString::new(parameters)?) {
        Err(Errno::EEXIST) => Ok(()),
        inserted => inserted.with_context(|| format!("cannot load {file:?}")),
    }
}

fn load(modules: &Modules, wanted: &str, parameters: &str) -> Result<()> {
    let mut order = Vec::new();
    modules.add_with_dependencies(wanted, &mut order);
    order.iter().try_for_each(|(name, file)| {
        match read_attribute(format!("/sys/module/{name}/initstate")).as_deref() {
            Some("live") => Ok(()),
            _ => insert(file, if name == wanted { parameters } else { "" }),
        }
    })
}

/// Whether this program has been started under that name.
pub fn is_modprobe() -> bool {
    (std::env::args_os().next()).is_some_and(|name| Path::new(&name).ends_with("modprobe"))
}

/// Takes `[-q] [-a] [-n] [--] NAME [PARAMETER...]`.
pub fn modprobe(arguments: &[OsString]) -> Result<()> {
    let (options, words): (Vec<&str>, Vec<&str>) =
        (arguments.iter().filter_map(|word| word.to_str())).partition(|word| word.starts_with('-'));
    let (mut names, mut dry_run) = (1, false);
    for option in options {
        match option {
            "--" | "-q" | "--quiet" => {}
            "-a" | "--all" => names = words.len(),
            "-n" | "--dry-run" | "--show-depends" => dry_run = true,
            _ => bail!("this modprobe has no {option}; install kmod on the host"),
        }
    }
    ensure!(!words.is_empty(), "modprobe needs a module's name");
    let (modules, parameters) = (Modules::open(MODULES.as_ref()), words[names..].join(" "));
    for name in &words[..names] {
        // Of the modules with one alias, some may be for other hardware.
        (modules.resolve(name).iter())
            .map(|module| match dry_run {
                true => Ok(()),
                false => load(&modules, module, &parameters),
            })
            .reduce(Result::or)
            .with_context(|| format!("this kernel has no module {name}"))??;
    }
    Ok(())
}
