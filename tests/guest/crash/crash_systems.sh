# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; commands expand $MNT
# `crash` with servers, failed writes, several disks, stacks, a second crash, recordings and the page.

SAVED='[ ! -s $MARKS ] || grep -qx 1 $MNT/file'

after_a_fault() { # STATUS FAULTS PERL
  crash_exits_with "$1" --fail "$2" --marks stdout --setup 'echo 0 >$MNT/file' --check "$SAVED" \
    --run "perl -MIO::Handle -e 'open F, q(+<), qq(\$ENV{MNT}/file) or die; syswrite F, 1; $3 or exit 1; print qq(saved\\n)'"
}

# Linux reports a failed writeback once, so the second fsync succeeds with the data gone.
# marks: one-cpu timeout=240
test_a_retried_fsync_fails() {
  after_a_fault 1 write 'F->sync or F->sync'
  assert_cause ignored-error 'fsync(file) = E'
  assert_contains "$(reported '.failures[0].command')" '--fail write:1'
}

# marks: long one-cpu timeout=240
test_a_fatal_fsync_passes() {
  after_a_fault 0 write,flush 'F->sync'
  assert_contains "$(reported '[.runs[].name]')" flush:1
}

# marks: long one-cpu timeout=240
test_a_full_filesystem_shows_an_unchecked_write() {
  local fs
  for fs in ext4 xfs btrfs; do
    crash_exits_with 1 --fs $fs --fail space --setup 'seq 9000 >$MNT/file' \
      --run 'cd $MNT; seq 9999 >draft; sync draft; mv draft file'
    assert_cause ignored-error '= ENOSPC'
  done
  crash_exits_with 0 --fail space --setup 'seq 9000 >$MNT/file' \
    --run 'cd $MNT && seq 9999 >draft && sync draft && mv draft file'
}

two_disks() { # STATUS SYNC
  crash_exits_with "$1" --count 2 --size 32M --states 30 --setup 'for mnt in $MNTS; do echo 0 >$mnt/file; done' \
    --run 'set -- $MNTS; echo 1 1<>$1/file && '"$2"' && echo 1 1<>$2/file && sync $2/file' \
    --check 'set -- $MNTS; [ $(cat $1/file) -ge $(cat $2/file) ]' "${@:3}"
}

# marks: long one-cpu timeout=240
test_a_sync_of_one_disk_says_nothing_of_another() {
  two_disks 1 'sync -f $2' --save state.img
  assert_cause order 'write(1:file'
  assert_eq "$(debugfs -R 'cat file' state.img) $(debugfs -R 'cat file' 2-state.img)" '0 1'
  two_disks 0 'sync $1/file'
  assert_crash_left_nothing
}

on_a_stack() { # OPTION...
  local test=("$@" --size 64M --states 4 --schedules lazy --setup 'echo 0 >$MNT/file' --check "$SAVED")
  crash_exits_with 1 "${test[@]}" --run 'echo 1 1<>$MNT/file && tcmu-mem mark saved'
  assert_eq "$(reported '.causes | map(.class)')" '["data-durability"]'
  crash_exits_with 0 "${test[@]}" --run 'echo 1 1<>$MNT/file && sync $MNT/file && tcmu-mem mark saved'
  assert_crash_left_nothing
}

# marks: long one-cpu timeout=240
test_md_raid_over_two_disks() {
  on_a_stack --count 2 --mkfs "$(doc_block docs/crash-systems.md 'Your own stack' | sed -n "s/.*--mkfs '\(mdadm.*\)'.*/\1/p")" \
    --mount "$(doc_block docs/crash-systems.md 'Your own stack' | sed -n "s/.*--mount '\(mdadm.*\)'.*/\1/p")"
  assert_lacks "$(</proc/mdstat)" 'md'
}

# marks: long one-cpu timeout=240
test_lvm_over_two_disks() {
  on_a_stack --count 2 --mount 'vgchange -qay crash && mount /dev/crash/data $MNT' \
    --mkfs 'vgcreate -q crash $DISKS && lvcreate -qy -i 2 -l 100%FREE -n data crash && mkfs.ext4 -q /dev/crash/data'
  assert_eq "$(dmsetup ls)" 'No devices found'
}

# marks: long one-cpu
test_a_mount_that_mounts_nothing_tests_nothing() {
  capture tcmu-mem crash --mount true --run 'touch $MNT/file' --check true
  assert_matches "$status $output" '^3 .*--mount mounted nothing'
}

# The server's recovery applies a journal. The wrong one removes it before the data is safe.
journaled_server() { # STATUS RECOVERY OPTION...
  crash_exits_with "$1" --setup 'echo 0 >$MNT/file' --ready 'test -e /run/ready' --check "$SAVED" \
    --server "cd \$MNT && if [ -e journal ]; then $2; fi && touch /run/ready && exec sleep 1000" \
    --run 'cd $MNT && echo 1 >draft && sync draft && mv draft journal && sync . && tcmu-mem mark saved' "${@:3}"
}

# marks: long one-cpu timeout=240
test_a_second_crash_finds_a_wrong_recovery() {
  local wrong='read -r value <journal && rm journal && echo $value 1<>file && sync file'
  journaled_server 1 "$wrong" --depth 2 --states 40 --schedules lazy --save-recording r
  assert_eq "$(reported '[.failures[].run[:8]] | unique')" '["recovery"]'
  assert_cause atomicity 'unlinkat(journal)'
  capture sh -c "$(jq -r '.failures[0].command' <<<"$output" | sed 's/ --keep//')"
  assert_matches "$status $output" '^1 .*1 of 1 states failed'
  [[ ! -e /run/ready ]]
}

# marks: long one-cpu timeout=240
test_a_second_crash_that_is_in_no_file_is_found_again() {
  local recovers='[ ! -e $MNT/file ] || { : >$MNT/lock; [ ! -e $MNT/copy ] && : >$MNT/copy && rm $MNT/copy $MNT/lock; }'
  crash_exits_with 0 --states 1 --schedules lazy --run 'echo new >$MNT/file' --check true --save-recording r
  crash_exits_with 1 --recording r --schedules lazy --depth 2 --states 60 --check "$recovers"
  capture sh -c "$(jq -r '.failures[0].command' <<<"$output")"
  assert_eq "$status" 1
}

# marks: long one-cpu timeout=240
test_a_right_recovery_survives_a_second_crash() {
  journaled_server 0 'cat journal 1<>file && sync file && rm journal' --depth 2 --states 80
  assert_ge "$(reported '[.checked[] | select(.run | startswith("recovery"))] | length')" 20
}

# marks: long one-cpu
test_a_server_that_does_not_come_up_is_a_failure_with_its_log() {
  crash_exits_with 1 --states 10 --setup 'echo 0 >$MNT/file' --ready 'test -e /tmp/ready' --check true \
    --run 'echo 1 >$MNT/file' --server 'trap "touch $PWD/stopped" TERM; [ -s $MNT/file ] || { echo no data; exit 5; }
      touch /tmp/ready; sleep 1000 & wait'
  assert_eq "$(reported '.failures[0] | [.kind, .status, .server_log]')" '["server-failed",5,"no data"]'
  [[ ! -e stopped ]]
  capture tcmu-mem crash --server 'sleep 1000' --ready false --check-timeout 1s --run true
  assert_matches "$status $output" '^3 .*--ready still failed'
}

# The file is a release's promise: it was saved in another guest, and must give that failure for good.
# marks: one-cpu
test_a_recording_of_format_1_gives_its_failure() {
  crash_exits_with 1 --recording "$PROJECT/tests/corpus/overwrite.recording" --states 12
  assert_cause atomicity 'openat(config, O_TRUNC)'
  crash_exits_with 1 --recording "$PROJECT/tests/corpus/overwrite.recording" --schedules eager --at 6 --save state.img
  assert_eq "$(sha256sum <state.img)" "$(<"$PROJECT/tests/corpus/overwrite.sha256")"
}

# marks: long timeout=240
test_shards_of_a_filesystems_recording_give_the_whole() {
  local whole shard
  verdicts() { tcmu-mem crash --json --states 30 "$@" | jq -c '.checked[] | [.number, .run, .at, .lost, .failure != null]' || true; }
  whole=$(verdicts --jobs 2 --save-recording r --setup 'seq 9000 >$MNT/file' --run 'gzip $MNT/file' | sort)
  assert_matches "$whole" 'false.*true'
  assert_eq "$(for shard in 1 2 3; do verdicts --jobs $shard --recording r --shard $shard/3; done | sort)" "$whole"
}

# marks: long one-cpu timeout=240
test_a_mark_promises_what_it_does_without_the_fault() {
  crash_exits_with 1 --fail space --marks stdout --states 4 --setup 'echo old >$MNT/f' --run 'seq 9999 >$MNT/f; sync; echo saved'
}

# marks: long one-cpu
test_a_test_that_cannot_fail_is_no_pass() {
  crash_exits_with 3 --schedules lazy --run 'echo new >$MNT/f' --save-recording recording
  crash_exits_with 3 --recording recording --fail write --check true
  crash_exits_with 3 --recording recording --mount-options absent --check true
  crash_exits_with 3 --schedules lazy --setup 'echo old >$MNT/f' \
    --run 'echo new >$MNT/f; env -u TCMU_MEM_MARKS tcmu-mem mark saved'
  crash_exits_with 3 --schedules lazy --setup 'echo old >$MNT/f' --run 'cp $MNT/f $MNT/copy'
  crash_exits_with 3 --fs xfs --fail write --states 4 --setup 'echo old >$MNT/f' --run 'cp $MNT/f $MNT/copy && sync $MNT/copy'
  crash_exits_with 0 --fail space --states 2 --setup 'echo old >$MNT/f' --run 'seq 9999 >$MNT/f' --check true \
    --save-recording faults
  crash_exits_with 3 --recording faults
}

assert_warns() { # TEXT OPTION...
  crash_exits_with 0 --states 2 "${@:2}"
  assert_contains "$(reported .warnings)" "$1"
}

# marks: long one-cpu
test_a_pass_that_says_little_has_a_warning() {
  start_daemon
  echo '[ ! -s $MARKS ] || [ -s $MNT/f ]' >check
  assert_warns 'the check reads $MARKS' --schedules lazy --run 'echo new >$MNT/f' --check 'sh check'
  assert_warns 'any files pass' --schedules lazy --marks stdout --run 'echo starting; echo new >$MNT/f'
  assert_warns 'a mark that it does not make otherwise' --fail space --marks stdout --setup 'echo old >$MNT/f' \
    --run 'seq 9999 >$MNT/f; sync; echo saved $$'
  mkdir other
  assert_warns 'another mount' --schedules lazy --run 'mount --bind $MNT other && echo new >other/f' --check true
  assert_warns 'another mount' --schedules lazy --setup 'touch $MNT/f' --run 'mount --bind $MNT other && rm other/f' --check true
  assert_warns 'its own files are not checked' --schedules lazy --mkfs 'mkfs.ext4 -q $DISK' --mount 'mount $DISK $MNT' \
    --setup 'echo old >$MNT/f' --run 'cp $MNT/f $MNT/copy'
  assert_warns 'only its start is tested' --schedules lazy --server 'touch $MNT/up; sleep 1000' --ready 'test -e $MNT/up' \
    --run true --check true
}

# marks: long one-cpu timeout=240
test_a_late_udev_does_not_assemble_the_array_before_the_mount() {
  mkdir -p /run/udev/rules.d
  trap 'rm /run/udev/rules.d/10-late.rules; udevadm control --reload' EXIT
  echo "KERNEL==\"sd*\", TEST==\"$PWD/late\", PROGRAM=\"/bin/sleep 3\"" >/run/udev/rules.d/10-late.rules
  udevadm control --reload
  crash_exits_with 0 --count 2 --states 1 --schedules lazy --run 'echo new >$MNT/file' --check true \
    --mkfs 'touch late && mdadm --create /dev/md100 --run --level 1 --raid-devices 2 --assume-clean $DISKS && mkfs.ext4 /dev/md100' \
    --mount 'rm -f late; udevadm settle; mdadm --assemble /dev/md100 --run $DISKS && mount /dev/md100 $MNT'
  assert_crash_left_nothing
}
