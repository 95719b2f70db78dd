//! Every subcommand, flag, value and default that a release's `--help` named is still there.

use std::fs::read_to_string;
use std::path::Path;
use std::process::Command;

#[test]
fn the_command_line_only_gains() {
    let released = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released");
    let today = Command::new(released.join("describe-help"))
        .arg(env!("CARGO_BIN_EXE_tcmu-mem"))
        .output()
        .unwrap();
    assert!(today.status.success(), "{today:?}");
    let today = String::from_utf8(today.stdout).unwrap();

    let commits = read_to_string(released.join("commits")).unwrap();
    assert!(!commits.is_empty());
    for commit in commits.lines() {
        let golden = read_to_string(released.join(&commit[..7]).join("help")).unwrap();
        assert!(!golden.is_empty());
        let lost: Vec<_> = golden
            .lines()
            .filter(|fact| !today.lines().any(|line| line == *fact))
            .collect();
        assert!(lost.is_empty(), "lost since {commit}: {lost:#?}");
    }
}

/// This fails once a release joins the list, until the version is raised.
#[test]
fn the_version_rises_with_each_release() {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let numbers =
        |version: &str| Vec::from_iter(version.split('.').map(|part| part.parse::<u32>().unwrap()));
    for commit in read_to_string(project.join("tests/released/commits"))
        .unwrap()
        .lines()
    {
        let released =
            read_to_string(project.join(format!("tests/released/{}/version", &commit[..7])))
                .unwrap();
        assert!(
            numbers(env!("CARGO_PKG_VERSION")) > numbers(released.trim()),
            "{commit}"
        );
    }
}
