# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; commands expand $MNT
# `crash` on real filesystems. tests/unprivileged/log.sh has what needs no kernel.

OLD='echo old >$MNT/file'
OLD_OR_NEW='read -r found <$MNT/file; echo "found: $found"; [ "$found" = new ] || { [ "$found" = old ] && [ ! -s $MARKS ]; }'

replace() { echo "cd \$MNT && echo new >draft && $1 && mv draft file && $2 && tcmu-mem mark saved"; } # SYNC-FILE SYNC-FOLDER

# Process numbers and counts differ from run to run.
lasting_lines() { grep -E '^  (cause|call|remedy|crash|calls|files):|^explored' | tr -d 0-9; }

# marks: one-cpu
test_the_manuals_first_report_is_real() {
  local shown
  capture sh -c "$(doc_block docs/crash-testing.md 'Crash testing')"
  echo "$output"
  assert_eq "$status" 1
  shown=$(doc_block docs/crash-testing.md 'Crash testing' 2)
  assert_eq "$(lasting_lines <<<"$output")" "$(lasting_lines <<<"$shown")"
  capture sh -c "$(sed -n 's/^  again: *//p' <<<"$output") --json"
  assert_eq "$status $(reported '[.states, .failures[0].run]')" '1 [1,"eager"]'
  mount "$(jq -r .kept.device <<<"$output")" /media
  assert_eq "$(wc -c </media/config)" 0
  umount /media
  tcmu-mem delete "$(jq -r .kept.name <<<"$output")"
  assert_crash_left_nothing
}

# marks: long one-cpu
test_a_missing_fsync_of_the_folder_is_found_and_kept() {
  crash_exits_with 1 --setup "$OLD" --run "$(replace 'sync draft' true)" --check "$OLD_OR_NEW" --states 30 --keep
  assert_eq "$(reported '.failures[0] | [.kind, .mark, .output, .shrunk]')" '["check-failed","saved","found: old",true]'
  mount "$(jq -r .kept.device <<<"$output")" /media
  assert_eq "$(</media/file)" old
}

# marks: long one-cpu
test_a_lost_write_is_named_by_its_file() {
  local fs
  for fs in ext4 xfs; do
    crash_exits_with 1 --fs "$fs" --states 20 --schedules lazy --setup 'head -c 8K /dev/zero | tee $MNT/data >$MNT/index' \
      --run 'for file in data index; do yes | dd of=$MNT/$file bs=4k count=1 iflag=fullblock oflag=direct conv=notrunc status=none; done' \
      --check '! grep -q y $MNT/index || grep -q y $MNT/data'
    assert_eq "$(reported '[.failures[].lost[].files[]] | unique')" '["/data"]'
  done
}

# marks: long one-cpu
test_a_program_that_cannot_be_stopped_is_still_tested() {
  start_daemon
  output=$(strace --follow-forks --seccomp-bpf --output=/dev/null --trace=none tcmu-mem crash --json --states 12 \
    --setup "$OLD" --run "$(replace 'sync draft' true)" --check "$OLD_OR_NEW") || true
  assert_eq "$(reported '[.runs[] | [.name, .calls]], .failures[0].output' | xargs)" '[[lazy,null]] found: old'
  assert_contains "$(reported .warnings)" 'were not tried: eager, mixed'
}

# marks: long one-cpu
test_a_program_that_traces_or_cannot_run_twice_is_judged_on_one_run() {
  crash_exits_with 0 --states 3 --run 'strace -o /dev/null touch $MNT/file' --check true
  assert_contains "$(reported .warnings)" 'it uses ptrace itself'
  crash_exits_with 0 --states 3 --run 'mkdir once && touch $MNT/file' --check '[ ! -s $MARKS ]'
  assert_eq "$(reported '[.runs[].name]')" '["lazy"]'
  assert_matches "$(reported .warnings)" 'eager was not tried: --run ended.*mixed was not tried.*made no mark'
  crash_exits_with 0 --states 3 --schedules lazy --check true \
    --run 'fio --name=file --directory=$MNT --ioengine=io_uring --rw=write --size=8k >/dev/null'
  assert_contains "$(reported .warnings)" io_uring
}

# marks: long one-cpu
test_commands_run_through_the_sh_in_path() {
  mkdir bin && ln -s /bin/bash bin/sh
  PATH=$PWD/bin:$PATH crash_exits_with 0 --schedules lazy --states 2 --run 'touch $MNT/file' --check '[[ -d $MNT ]]'
}

# marks: long one-cpu
test_the_check_is_checked_first() {
  capture tcmu-mem crash --schedules lazy --run 'touch $MNT/file' --check 'no-such-checker $MNT'
  assert_matches "$status $output" '^3 .*the check cannot run.*no-such-checker'
  crash_exits_with 1 --schedules lazy --states 4 --run 'touch $MNT/file' --check '[ -e $MNT/typo ]'
  assert_eq "$(reported '.causes | map([.class, .states])')" '[["no-crash",4]]'
}

# marks: long one-cpu
test_a_check_may_leave_other_mounts_of_its_folder() {
  mkdir other
  crash_exits_with 0 --states 4 --schedules lazy --run 'echo new >$MNT/file' --check '! mountpoint -q other && mount --bind $MNT other'
  crash_exits_with 0 --states 4 --schedules lazy --run 'echo new >$MNT/file' --check '[ -d $MNT/lost+found ] && mount -t tmpfs none $MNT'
}

# marks: long
test_checks_that_disturb_each_other_raise_no_alarm() {
  local listens='socat TCP-LISTEN:7777,bind=127.0.0.1,reuseaddr,fork EXEC:true & sleep 2; kill -0 $!'
  crash_exits_with 0 --states 4 --jobs 2 --schedules lazy --run 'echo new >$MNT/file' --check "$listens"
  assert_contains "$(reported .warnings)" 'passed alone'
  crash_exits_with 0 --states 4 --jobs 2 --schedules lazy --run 'echo new >$MNT/file' --isolate \
    --check "mkdir /tmp/lock /run/lock/own && ipcmk -Q && [ \$(ipcs -q | grep -c ^0x) = 1 ] && { $listens; }"
  assert_eq "$(reported .warnings)" '[]'
  [[ ! -e /tmp/lock && ! -e /run/lock/own ]]
}

# marks: long one-cpu
test_our_own_lack_of_memory_is_not_the_programs_failure() {
  capture tcmu-mem crash --size 64M --limit 12M --schedules lazy --run 'touch $MNT/file' \
    --check 'dd if=/dev/urandom of=$MNT/big bs=1M count=20 conv=fsync'
  assert_matches "$status $output" '^3 .*memory was short'
}

# marks: long one-cpu
test_any_user_can_mark_and_needs_no_check() {
  crash_exits_with 1 --user nobody --states 20 --schedules lazy --marks stdout \
    --run '[ $(id -un) = nobody ] && echo 1 >$MNT/one && sync $MNT/one $MNT && tcmu-mem mark one && echo 2 >$MNT/two && echo two >/dev/stdout'
  assert_eq "$(reported '[.failures[].mark] | unique')" '["two"]'
  assert_cause data-durability 'write(two, 2 bytes at 0)'
}

# Only the first state of each kind has new files.
# marks: long one-cpu
test_states_with_new_files_come_first() {
  crash_exits_with 0 --states 40 --check 'ls -s $MNT | cksum >>seen' \
    --run 'cd $MNT; for name in a b c d e f g h i j k l; do echo $name >$name && sync $name; done'
  # Putting a state off costs a mount, so after 20 of those they are taken as they come.
  assert_eq "$(head -n 10 seen | sort -u | wc -l)" 10 'different folders at first'
  assert_ge "$(sort -u seen | wc -l)" 13 'different folders'
  assert_eq "$(reported .distinct)" "$(sort -u seen | wc -l)"
}

# Each round's files must be whole, and at least as new as the marks say.
no_false_alarm() { # FILESYSTEM
  local states=300
  crash_exits_with 0 --fs "$1" --jobs 2 --states "$states" --setup 'seq 0 0 >$MNT/file' \
    --run 'cd $MNT; for round in $(seq '$((states / 5))'); do
      { echo $round; seq 3000; echo end; } >draft && sync draft && mv draft file && sync . && tcmu-mem mark $round || exit; done' \
    --check 'promised=0; while read -r mark; do promised=$mark; done <$MARKS; read -r found <$MNT/file
      [ "$found" -ge "$promised" ] && { [ "$found" = 0 ] || { echo $found; seq 3000; echo end; } | cmp -s - $MNT/file; }'
  assert_eq "$(reported .states)" "$states"
  assert_crash_left_nothing
}

# marks: long timeout=240
test_a_correct_replace_passes_on_ext4() { no_false_alarm ext4; }
# marks: long timeout=240
test_a_correct_replace_passes_on_xfs() { no_false_alarm xfs; }
# marks: long timeout=240
test_a_correct_replace_passes_on_btrfs() { no_false_alarm btrfs; }

# marks: long one-cpu
test_a_state_that_does_not_mount_and_a_stray_server_are_told_apart() {
  crash_exits_with 1 --states 8 --jobs 1 --mount-options noatime \
    --run 'touch $MNT/file; sync -f $MNT; dd if=/dev/zero of=$DISK bs=4k count=1 oflag=direct,dsync; tcmu-mem mark gone' \
    --check '! pgrep -x sleep && setsid --fork sleep 1000 && grep -q noatime /proc/self/mounts'
  assert_eq "$(reported '[.failures[].kind] | unique')" '["mount-failed"]'
  assert_fails pgrep -x sleep
  crash_exits_with 3 --run 'ls $MNT' --check true
  assert_crash_left_nothing
}

# marks: long one-cpu
test_a_check_may_mount_the_raw_disk_and_leave_it_mounted() {
  crash_exits_with 1 --fs none --size 16M --states 10 --setup 'mkfs.ext4 -q $DISK' \
    --run 'mount $DISK /media && touch /media/file && sync /media' \
    --check '! mountpoint -q /media && mount $DISK /media || exit 9; [ ! -e /media/file ]'
  assert_eq "$(reported '[([.failures[].status] | unique), (.failures | length) < .states]')" '[[1],true]'
}

# marks: long
test_a_killed_crash_test_leaves_nothing() {
  local signal
  for signal in TERM KILL; do
    tcmu-mem crash --setup "$OLD" --run 'echo new >$MNT/file' --check ': >started; cd $MNT; exec sleep 1000' &
    wait_until 100 test -e started
    rm started
    kill "-$signal" $!
    wait_until 60 nothing_is_left
    assert_fails pgrep -f '^sleep 1000'
    wait_until 10 eval '! compgen -G "/tmp/tcmu-mem-crash-*"'
  done
}

# marks: one-cpu new
test_every_transport_logs_its_writes_flushes_and_fua() {
  local via disk
  make_blocks one two
  for via in loop ublk nbd; do
    disk=$(unwatched "$(tcmu-mem create d --size 8M --record --via "$via")")
    block_write "$disk" 0 one conv=fsync
    block_write "$disk" 8 two oflag=dsync
    blkdiscard --force --length 4k "$disk" 2>/dev/null
    assert_matches "$(tcmu-mem log d | xargs)" '1 write 0 512 2 flush - - 3 write 4096 512 (FUA )?.*discard 0 4096$'
    disk=$(tcmu-mem clone d e --at 3 --drop 1 --via "$via")
    assert_block "$disk" 0 zeros
    assert_block "$disk" 8 two
    tcmu-mem delete d
    tcmu-mem delete e
  done
}
