# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; commands expand $MNT
# `crash` on real filesystems. tests/unprivileged/log.sh has what needs no kernel.

OLD='echo old >$MNT/file'
OLD_OR_NEW='read -r found <$MNT/file; echo "found: $found"; [ "$found" = new ] || { [ "$found" = old ] && [ ! -s $MARKS ]; }'

replace() { echo "cd \$MNT && echo new >draft && $1 && mv draft file && $2 && tcmu-mem mark saved"; } # SYNC-FILE SYNC-FOLDER

# Leaves the report in $output.
crash_exits_with() { # STATUS OPTION...
  status=0
  output=$(tcmu-mem crash --json "${@:2}") || status=$?
  echo "$output" | jq -c '.failures |= [length, .[0]]'
  assert_eq "$status" "$1"
}

reported() { jq -c "$1" <<<"$output"; } # FILTER

assert_clean() {
  assert_nothing_left
  assert_eq "$(compgen -G '/tmp/tcmu-mem-crash-*' || true)" ''
}

# marks: one-cpu
test_the_manuals_example_finds_a_missing_fsync_of_the_file() {
  local page=$PROJECT/docs/crash-testing.md
  capture sh -c "$(awk '/^```/ { block++; next } block == 1' "$page")"
  echo "$output"
  assert_eq "$status" 1
  assert_matches "$output" 'exited with 1.*before any mark.*the data had not reached the disk.*again: +tcmu-mem crash'
  assert_le "$(sed -En 's/.* of ([0-9]+) states failed.*/\1/p' <<<"$output")" 30 states
  assert_clean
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
    crash_exits_with 1 --fs "$fs" --states 20 --setup 'head -c 8K /dev/zero | tee $MNT/data >$MNT/index' \
      --run 'for file in data index; do yes | dd of=$MNT/$file bs=4k count=1 iflag=fullblock oflag=direct conv=notrunc status=none; done' \
      --check '! grep -q y $MNT/index || grep -q y $MNT/data'
    assert_eq "$(reported '.failures[0].lost | map(.files)')" '[["/data"]]'
  done
}

# Until its exec, a child has all of its parent's open files. strace makes one job fork while the other loads a
# state, and writes of the same bytes make duplicates, after which a job opens its disk again at once.
# shellcheck disable=SC2120 # capture passes the option
crash_with_slow_children() { # [STRACE-OPTION]
  strace --follow-forks --seccomp-bpf --output=/dev/null --trace=execve,flock,clone,clone3,unshare "$@" \
    --inject=clone,clone3:delay_enter=100ms --inject=flock:delay_exit=200ms --inject=execve:delay_enter=500ms \
    tcmu-mem crash --json --fs none --jobs 3 --check true \
    --run 'exec perl -MFcntl -e "sysopen D, q($DISK), O_WRONLY | O_DSYNC; sysseek(D, 0, 0), syswrite D, 1 x 4096 for 1 .. 4"'
}

# marks: long one-cpu
test_a_child_of_one_job_does_not_hold_the_disk_of_another() {
  start_daemon
  output=$(crash_with_slow_children)
  assert_eq "$(reported '[.duplicates > 0, .failures]')" '[true,[]]'
  # Jobs that share their descriptors do meet the race.
  capture crash_with_slow_children --inject=unshare:error=EPERM
  assert_contains "$output" 'something still uses it'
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
  assert_clean
}

# marks: long timeout=240
test_a_correct_replace_passes_on_ext4() { no_false_alarm ext4; }
# marks: long timeout=240
test_a_correct_replace_passes_on_xfs() { no_false_alarm xfs; }
# marks: long timeout=240
test_a_correct_replace_passes_on_btrfs() { no_false_alarm btrfs; }

# Without the commit before the unmount, these would write the data first.
# marks: long one-cpu
test_xfs_and_btrfs_show_a_missing_fsync_too() {
  local fs
  for fs in xfs btrfs; do
    crash_exits_with 1 --fs "$fs" --states 10 --run 'echo new >$MNT/file' --check '[ ! -e $MNT/file ] || [ -s $MNT/file ]'
  done
}

sqlite_exits_with() { # STATUS SYNCHRONOUS
  crash_exits_with "$1" --states 60 \
    --setup 'sqlite3 $MNT/db "create table t(k primary key, v); insert into t select value, randomblob(99) from generate_series(1, 200)"' \
    --run 'for round in 1 2; do sqlite3 $MNT/db "pragma synchronous='"$2"';
      insert into t select value + 200 * $round, randomblob(99) from generate_series(1, 200)" || exit; done' \
    --check 'said=$(sqlite3 $MNT/db "pragma integrity_check; select count(*) % 200 from t" 2>&1); echo "$said"; [ "$(echo $said)" = "ok 0" ]'
}

# marks: long 6.12 one-cpu timeout=240
test_sqlite_is_corrupted_only_without_its_syncs() {
  sqlite_exits_with 1 OFF
  assert_matches "$(reported '.failures[0].output')" 'malformed|in database main'
  sqlite_exits_with 0 EXTRA
}

# marks: long one-cpu
test_a_state_that_does_not_mount_and_a_stray_server_are_told_apart() {
  crash_exits_with 1 --states 8 --jobs 1 --mount-options noatime \
    --run 'touch $MNT/file; sync -f $MNT; dd if=/dev/zero of=$DISK bs=4k count=1 oflag=direct,dsync; tcmu-mem mark gone' \
    --check '! pgrep -x sleep && setsid --fork sleep 1000 && grep -q noatime /proc/self/mounts'
  assert_eq "$(reported '[.failures[].kind] | unique')" '["mount-failed"]'
  assert_fails pgrep -x sleep
  crash_exits_with 3 --run 'ls $MNT' --check true
  assert_clean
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
