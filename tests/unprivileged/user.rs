//! A plain user with an instance of its own. Root plays the part as nobody.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;

use nix::unistd::geteuid;

const NOBODY: u32 = 65534;
const PRELUDE: &str = r#"
io() { local url=$1 command arguments=(); shift; for command; do arguments+=(-c "$command"); done; qemu-io -f raw "${arguments[@]}" "$url"; }
refused() { local said; said=$("${@:2}" 2>&1) && { echo "succeeded: $*"; exit 1; }; grep -F -- "$1" <<<"$said" || { echo "said: $said"; exit 1; }; }
soon() { local end=$((SECONDS + 30)); until "$@"; do ((SECONDS < end)); sleep 0.05; done; }
"#;
/// A program cannot start while a process that was forked during its copy still has it open for writing.
static FORKING: Mutex<()> = Mutex::new(());

pub struct User {
    home: tempfile::TempDir,
}

impl User {
    pub fn new() -> User {
        let home = tempfile::tempdir_in("/tmp").unwrap();
        let _forking = FORKING.lock().unwrap();
        fs::create_dir(home.path().join("bin")).unwrap();
        // The build folder may be closed to the user.
        fs::copy(
            env!("CARGO_BIN_EXE_tcmu-mem"),
            home.path().join("bin/tcmu-mem"),
        )
        .unwrap();
        if geteuid().is_root() {
            chown(home.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        User { home }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn try_script(&self, script: &str) -> Result<String, String> {
        let (home, log): (&Path, _) = (self.home.path(), tempfile::NamedTempFile::new().unwrap());
        let append = || fs::File::options().append(true).open(log.path()).unwrap();
        let mut bash = Command::new("timeout");
        bash.args([
            "120",
            "bash",
            "-euxo",
            "pipefail",
            "-c",
            &format!("{PRELUDE}{script}"),
        ])
        .current_dir(home)
        .env_clear()
        .env(
            "PATH",
            format!("{}/bin:/usr/local/bin:/usr/bin:/bin", home.display()),
        )
        .env("XDG_RUNTIME_DIR", home)
        .stdin(Stdio::null())
        .stdout(append())
        .stderr(append());
        if geteuid().is_root() {
            bash.uid(NOBODY).gid(NOBODY);
        }
        let forking = FORKING.lock().unwrap();
        let mut shell = bash.spawn().unwrap();
        drop(forking);
        let succeeded = shell.wait().unwrap().success();
        let said = String::from_utf8_lossy(&fs::read(log.path()).unwrap()).into_owned();
        if succeeded { Ok(said) } else { Err(said) }
    }

    /// Runs a bash script that stops at the first failure, and returns all that it has printed.
    pub fn run(&self, script: &str) -> String {
        self.try_script(script)
            .unwrap_or_else(|said| panic!("the script failed:\n{said}"))
    }
}

impl Drop for User {
    /// With their disks gone, the daemons leave.
    fn drop(&mut self) {
        let _ = self.try_script(
            r#"for socket in */control.sock; do
                 export TCMU_MEM_DIR=$PWD/${socket%/*}
                 for name in $(tcmu-mem list | awk 'NR > 1 && !/@/ { print $1 }'); do tcmu-mem delete --force "$name"; done
               done"#,
        );
    }
}
