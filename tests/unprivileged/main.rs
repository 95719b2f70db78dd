//! The daemon without root and without any driver, through its NBD server and qemu-io.

mod user;

use std::os::unix::fs::MetadataExt;

use user::User;

#[test]
fn the_readmes_example_meets_its_bad_sector() {
    let readme = include_str!("../../README.md");
    let example = readme
        .split("## Without root")
        .nth(1)
        .and_then(|text| text.split("```").nth(1))
        .unwrap();
    let said = User::new().run(&format!("set +e\n{}", example.trim_start_matches("sh")));
    assert!(
        said.contains("wrote 1048576/1048576") && said.contains("read failed: Input/output error"),
        "{said}"
    );
}

#[test]
fn snapshots_faults_and_power_cuts_work_and_outlive_a_kill() {
    User::new().run(
        r#"url=$(tcmu-mem create d --size 8M --cache volatile --via nbd --listen d.sock)
        io "$url" 'write -P 1 0 64k' flush
        tcmu-mem snapshot d one
        tcmu-mem fault add d bad-sector --on write --lba 16
        refused 'Input/output error' io "$url" 'write -P 2 0 64k'
        pid=$(<tcmu-mem/lock)
        kill -9 "$pid"
        soon sh -c "! grep -qx $pid tcmu-mem/lock && tcmu-mem list"
        io "$url" 'read -P 2 0 8k' 'read -P 1 8k 56k'
        tcmu-mem fault clear d
        tcmu-mem power-cut d
        refused 'Input/output error' io "$url" 'read 0 512'
        tcmu-mem power-on d
        tcmu-mem rollback d one
        io "$url" 'read -P 1 0 64k'
        tcmu-mem save d image
        io "$(tcmu-mem create e --from image --via nbd --listen 0)" 'read -P 1 0 64k' 'read -P 0 64k 64k'
        tcmu-mem run --clone d --via nbd --listen r.sock -- sh -c 'qemu-io -f raw -c "read -P 1 0 64k" "$DISK"'"#,
    );
}

#[test]
fn an_instance_is_its_users_alone_and_leaves_with_its_last_disk() {
    let user = User::new();
    user.run("tcmu-mem create d --size 1M --via nbd --listen d.sock");
    let mode = |name| std::fs::metadata(user.path(name)).unwrap().mode() & 0o777;
    assert_eq!(
        [
            "tcmu-mem",
            "tcmu-mem/store",
            "tcmu-mem/control.sock",
            "d.sock"
        ]
        .map(mode),
        [0o700, 0o700, 0o600, 0o600]
    );
    user.run(
        r#"[[ $(stat -f -c %T tcmu-mem/store/) == tmpfs ]]
        store=$(realpath tcmu-mem/store)
        TCMU_MEM_DIR=other tcmu-mem create d --size 2M --paths 0 --json | grep '"size": 2097152'
        tcmu-mem list --json | grep '"size": 1048576'
        tcmu-mem delete d
        refused 'no daemon' tcmu-mem list
        [[ -z $(ls -A "$store" 2>/dev/null) ]]"#,
    );
}

#[test]
fn what_needs_root_or_another_folder_is_refused_with_its_remedy() {
    User::new().run(
        r#"refused '--via nbd --listen' tcmu-mem create d --size 1M
        refused 'needs root' tcmu-mem prune
        XDG_RUNTIME_DIR= refused TCMU_MEM_DIR tcmu-mem list
        TCMU_MEM_DIR=/tmp refused "another user's" tcmu-mem create d --size 1M --paths 0
        TCMU_MEM_DIR=$(printf %0200d 0) refused 'too long' tcmu-mem list
        mkdir -p open private/store/precious && chmod 755 open && chmod 700 private && touch open/file
        TCMU_MEM_DIR=open refused 'other files' tcmu-mem create d --size 1M --paths 0
        TCMU_MEM_DIR=private refused 'other files' tcmu-mem create d --size 1M --paths 0
        [[ $(stat -c %a open) == 755 && -d private/store/precious ]]"#,
    );
}

#[test]
fn a_rule_that_cannot_strike_is_added_with_a_warning() {
    User::new().run(
        r#"tcmu-mem create d --size 1M --paths 0 --fault 'error --on flush' 2>said
        grep 'never sends a flush' said
        [[ $(tcmu-mem fault add d error --chance 0 2>said) == 2 ]]
        grep 'never strikes' said"#,
    );
}
