# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; scripts expand their own
# A disk with a filesystem of its own, and its power cycle.

# marks: main one-cpu
test_a_folder_loses_what_was_not_synced() {
  local folder user
  folder=$(tcmu-mem create d --size 64M --fs ext4 --mount-options noatime)
  assert_eq "$(listed d '"\(.mount) \(.cache) \(.block_size)"')" "$folder volatile 4096"
  head -c 100k /dev/urandom | tee data >"$folder/kept"
  sync
  tcmu-mem snapshot d s
  echo lost >"$folder/lost"

  sleep 600 3<"$folder/kept" &
  user=$!
  wait_until 10 grep -q sleep "/proc/$user/comm"
  assert_refused "\"sleep\" (pid $user); end that first, or add --kill" tcmu-mem power-cycle d
  assert_refused --force tcmu-mem delete d
  assert_refused 'is open in' tcmu-mem delete d 3<"$(listed d .device)"
  (cd "$folder" && assert_refused 'leave the folder' tcmu-mem power-cycle d --kill)
  is_in_state d ready
  [[ -s $folder/lost ]]
  crash_and_await_daemon
  tcmu-mem power-cycle d --kill
  assert_fails_in_background "$user"
  [[ -s $folder/kept && ! -s $folder/lost ]]
  assert_contains "$(findmnt --noheadings --output OPTIONS "$folder")" noatime

  rm "$folder/kept"
  tcmu-mem rollback d s
  cmp data "$folder/kept"
  tcmu-mem power-cut d
  assert_contains "$(tcmu-mem rollback d s 2>&1)" 'not mounted'
  touch "$folder/stray"
  assert_refused 'while nothing was mounted' tcmu-mem power-on d
  rm "$folder/stray"
  tcmu-mem power-cycle d
  cmp data "$folder/kept"
  cmp data "$(tcmu-mem clone d@s e --fs ext4 --mount-at 'a folder')/kept"
  assert_refused 'would hide' tcmu-mem create f --size 64M --fs ext4 --mount-at 'a folder'
  tcmu-mem delete e
  tcmu-mem delete d
  [[ ! -e $folder && ! -e 'a folder' ]]
  assert_nothing_left
}

crash_and_await_daemon() {
  kill_daemon
  wait_until 30 daemon_is_ready
}

# marks: one-cpu
test_a_filesystem_that_does_not_mount_keeps_its_disk() {
  local folder
  folder=$(tcmu-mem create d --size 64M --fs ext4)
  # A private copy of the mount would keep the old caches alive.
  unshare --mount --propagation private --wd "$folder" sleep 600 &
  wait_until 10 grep -q sleep "/proc/$!/comm"
  assert_refused "(pid $!)" tcmu-mem power-cycle d
  tcmu-mem power-cycle d --kill
  assert_fails_in_background $!
  unshare --mount --propagation private sleep 600 &
  wait_until 10 grep -q sleep "/proc/$!/comm"
  echo lost >"$folder/lost"
  tcmu-mem power-cycle d
  [[ ! -s $folder/lost ]]
  mkdir bound && mount --bind "$folder" bound
  assert_refused 'bound" too' tcmu-mem power-cycle d
  umount bound
  assert_refused 'another mount namespace' unshare --mount tcmu-mem power-cycle d

  tcmu-mem fault add d error --on read --lba 0
  assert_refused 'the kernel says: ' tcmu-mem power-cycle d
  assert_matches "$status $output" '^3 .*EXT4-fs'
  tcmu-mem snapshot d@cut
  capture tcmu-mem rollback d@cut --json
  assert_matches "$status $output" '^3 .*not-mounted.*is rolled back'
  tcmu-mem fault clear d
  tcmu-mem power-cycle d
  [[ -d $folder/lost+found ]]
}

# Each line goes to the first disk and then to the second, so after one cut the first has as many, or one more.
# marks: long timeout=240
test_several_disks_lose_power_at_one_instant() {
  local fs
  for fs in ext4 xfs btrfs; do
    tcmu-mem run --count 2 --size 300M --fs $fs -- sh -ec '
      set -- $MNTS
      touch "$1/f" "$2/f" && sync
      (cd "$1" && while echo >>"$1/f" && sync "$1/f" && echo >>"$2/f" && sync "$2/f"; do :; done) 2>/dev/null &
      until [ "$(wc -l <"$2/f")" -gt 3 ]; do sleep 1; done
      tcmu-mem power-cycle $DISK_NAMES --kill
      ahead=$(($(wc -l <"$1/f") - $(wc -l <"$2/f")))
      [ -s "$2/f" ] && [ $ahead -ge 0 ] && [ $ahead -le 1 ]'
  done
  assert_nothing_left
}

# marks: long
test_kill_is_not_refused_for_a_user_that_has_just_left() {
  local folder
  folder=$(tcmu-mem create d --size 32M --fs ext4)
  touch "$folder/file" && sync
  (while :; do sleep 0.02 3<"$folder/file" || true; done) 2>/dev/null &
  for _ in {1..15}; do tcmu-mem power-cycle d --kill; done
}

# marks: one-cpu
test_the_manuals_folder() {
  assert_eq "$(run_doc_block docs/folders.md 'A folder that can lose power' | xargs)" kept
  assert_nothing_left
}

# marks: one-cpu
test_kill_finds_the_users_of_an_xfs_that_has_shut_down() {
  local folder
  folder=$(tcmu-mem create d --size 300M --fs xfs)
  sleep 600 3>"$folder/open" &
  wait_until 10 grep -q sleep "/proc/$!/comm"
  tcmu-mem power-cut d
  assert_fails dd if=/dev/zero of="$folder/file" count=1 conv=fsync
  assert_fails sync --file-system "$folder"
  wait_until 30 eval '! stat "$folder"'
  assert_refused "(pid $!)" tcmu-mem power-cycle d
  tcmu-mem power-cycle d --kill
  assert_fails_in_background $!
  touch "$folder/file"
}

# marks: one-cpu
test_a_user_gets_the_folder_before_the_rules_begin() {
  assert_eq "$(tcmu-mem run --size 64M --fs ext4 --user nobody --fault 'error --on write' -- sh -c 'stat -c %U "$MNT"')" nobody
  assert_nothing_left
}
