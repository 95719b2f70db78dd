# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# The daemon dies, and its disks do not.

kill_under_load() { # TIMES
  local round
  RANDOM=1
  for ((round = 1; round <= $1; round++)); do
    await_load
    sleep "0.$((RANDOM % 3))$((RANDOM % 10))"
    kill_daemon
    # Now and then the next daemon dies too, in the middle of its recovery.
    if ((round % 4 == 0)); then
      timeout --signal=KILL "0.$((RANDOM % 3))$((RANDOM % 9 + 1))" tcmu-mem serve 2>>/tmp/daemon.log || true
    fi
    start_daemon
  done
}

ext4_survives_kills() { # DEVICE TIMES
  local sum
  mkfs.ext4 -q "$1"
  mkdir mnt
  mount "$1" mnt
  sum=$(scribble mnt/still 2)
  start_load mnt/load "$1"
  kill_under_load "$2"
  finish_load
  assert_eq "$(disk_sum mnt/still)" "$sum"
  umount mnt
  e2fsck -fn "$1"
  assert_lacks "$(dmesg)" 'I/O error'
}

# marks: timeout=240
test_ext4_survives_sigkills() {
  start_daemon
  ext4_survives_kills "$(tcmu-mem create d --size 64M)" "$(rounds 5 30)"
}

# marks: long timeout=240
test_ext4_over_iscsi_survives_sigkills() {
  start_daemon
  ext4_survives_kills "$(iscsi_login "$(tcmu-mem create d --size 64M --via iscsi)")" "$(rounds 2 8)"
}

# marks: long
test_sigterm_and_a_new_binary_are_a_pause() {
  local disk
  start_daemon
  disk=$(tcmu-mem create d --size 16M)
  start_load "$disk" "$disk"
  stop_daemon
  cp "$(command -v tcmu-mem)" tcmu-mem
  sleep 2
  PATH=$PWD:$PATH start_daemon
  assert_eq "$(readlink "/proc/$(daemon_pid)/exe")" "$PWD/tcmu-mem"
  finish_load
  assert_quiet_kernel
}

# marks: long one-cpu
test_a_long_outage_gives_errors_and_no_late_write() {
  local disk sum
  start_daemon
  # If udev read the partition table during the outage, Linux would take the disk's size to be 0.
  disk=$(unwatched "$(tcmu-mem create d --size 8M --timeout 2s)")
  sum=$(scribble "$disk" 1)
  head -c 512 /dev/urandom >late

  kill -STOP "$(daemon_pid)"
  assert_fails raw_send "$disk" '2a 00 00000000 00 0001 00' late
  kill -CONT "$(daemon_pid)"
  assert_eq "$(disk_sum "$disk" 1)" "$sum" 'after SIGSTOP'

  kill_daemon
  assert_fails raw_send "$disk" '2a 00 00000000 00 0001 00' late
  if ((LONG)); then
    assert_fails dd if=late of="$disk" oflag=direct conv=notrunc
    assert_contains "$output" 'Input/output error'
  fi
  start_daemon
  assert_eq "$(disk_sum "$disk" 1)" "$sum" 'after SIGKILL'
}

manifest_of() { # NAME
  local mark
  mark=$(<"$(backstore_path "$1")/udev_path")
  find /run/tcmu-mem/store -name "${mark#*:}.json"
}

# marks: one-cpu
test_a_missing_or_newer_store_is_not_ready() {
  local lost newer whole sum newer_sum disk manifest
  start_daemon
  lost=$(tcmu-mem create lost --size 8M) newer=$(tcmu-mem create newer --size 8M)
  whole=$(tcmu-mem create whole --size 8M)
  sum=$(scribble "$whole" 1) newer_sum=$(scribble "$newer" 1)
  udevadm settle
  kill_daemon
  rm -r "$(dirname "$(manifest_of lost)")"
  manifest=$(manifest_of newer)
  cp "$manifest" original
  jq '.format = 999' original >"$manifest"
  start_daemon

  for disk in "$lost" "$newer"; do
    assert_sense 'Not Ready' raw "$disk" '28 00 00000000 00 0001 00' -r 512
    assert_fails disk_sum "$disk" 1
  done
  assert_contains "$(disk_field lost problem)" 'store is gone'
  assert_contains "$(disk_field newer problem)" 999
  assert_contains "$(tcmu-mem list 2>&1)" 'store is gone'
  assert_eq "$(disk_sum "$whole" 1)" "$sum"

  # The release that wrote a store can still have it back.
  kill_daemon
  cp original "$manifest"
  start_daemon
  assert_eq "$(disk_sum "$newer" 1)" "$newer_sum"
  assert_eq "$(disk_field lost state)" not-ready
  tcmu-mem delete lost
  assert_eq "$(disk_names)" 'newer whole'
}

# marks: long one-cpu
test_a_new_disk_of_an_old_name_starts_empty() {
  local before name
  start_daemon
  before=$(shmem_kib)
  for name in again orphan; do
    make_backstore "$name" $((16 << 20))
    scribble "$(plug_backstore "$name")" 8
    tcmu-mem detach "$name"
  done
  kill_daemon
  rmdir "$LIO"/core/user_0/{again,orphan}
  make_backstore again $((16 << 20))
  start_daemon
  assert_eq "$(disk_names)" again
  assert_eq "$(disk_sum "$(tcmu-mem attach again)" 8)" "$(zeros_sum 8)"
  assert_le "$(shmem_kib)" $((before + 1024)) 'KiB of shared memory'
}

# marks: long one-cpu
test_a_backstore_that_could_not_be_served_is_ready_after_a_restart() {
  local disk sum ring
  start_daemon
  disk=$(unwatched "$(tcmu-mem create d --size 1M --fault 'error --lba 2047 --on write --after 9')")
  sum=$(scribble "$disk" 1)
  kill_daemon
  # A ring has one opener at a time.
  exec {ring}<>/dev/uio0
  (exec {ring}>&- && start_daemon)
  is_in_state d not-ready
  tcmu-mem fault clear d
  kill_daemon
  exec {ring}>&-
  start_daemon
  assert_eq "$(disk_field d state)" ready
  assert_eq "$(disk_sum "$disk" 1)" "$sum"
}
