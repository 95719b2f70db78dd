//! A plain user with an instance of its own. Root plays the part as nobody.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use nix::unistd::geteuid;

const NOBODY: u32 = 65534;
/// The checkout may be closed to the user.
const LIBRARIES: &str = concat!(
    include_str!("../guest/lib/assert.sh"),
    include_str!("../guest/lib/fault_helpers.sh"),
    include_str!("../guest/lib/image_helpers.sh"),
    include_str!("lib.sh"),
);
/// A program cannot start while a process that was forked during its copy still has it open for writing.
static FORKING: Mutex<()> = Mutex::new(());

/// Runs a bash script that stops at the first failure, in an empty folder, and returns all that it has printed.
pub fn run(script: &str) -> String {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    let (home, log) = (folder.path(), tempfile::NamedTempFile::new().unwrap());
    let append = || fs::File::options().append(true).open(log.path()).unwrap();
    let prelude = "trap 'echo \"status $? from: $BASH_COMMAND\" >&2' ERR\ntrap 'set +e; trap - ERR; clean_up' EXIT";
    fs::write(home.join("test"), [LIBRARIES, prelude, script].join("\n")).unwrap();
    let mut bash = Command::new("timeout");
    bash.args(["300", "bash", "-Eeuo", "pipefail", "test"])
        .current_dir(home)
        .env_clear()
        .env(
            "PATH",
            format!("{}/bin:/usr/local/bin:/usr/bin:/bin", home.display()),
        )
        .env("XDG_RUNTIME_DIR", home)
        .env("PROJECT", home)
        .stdin(Stdio::null())
        .stdout(append())
        .stderr(append());
    if geteuid().is_root() {
        chown(home, Some(NOBODY), Some(NOBODY)).unwrap();
        bash.uid(NOBODY).gid(NOBODY);
    }
    let forking = FORKING.lock().unwrap();
    fs::create_dir(home.join("bin")).unwrap();
    fs::copy(env!("CARGO_BIN_EXE_tcmu-mem"), home.join("bin/tcmu-mem")).unwrap();
    let mut shell = bash.spawn().unwrap();
    drop(forking);
    let succeeded = shell.wait().unwrap().success();
    let said = String::from_utf8_lossy(&fs::read(log.path()).unwrap()).into_owned();
    assert!(succeeded, "the script failed:\n{said}");
    said
}
