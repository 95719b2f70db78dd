# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; commands expand $DISK
# `tcmu-mem run`: whatever happens to the command, its disks go and nobody else's do.

# marks: main
test_run_passes_the_status_on_and_leaves_nothing() {
  local before
  before=$(shmem_kib)
  capture tcmu-mem run --size 4T -- sh -ec 'blockdev --getsize64 "$DISK"; head -c 4M /dev/urandom >"$DISK"'
  assert_eq "$status $output" "0 $((4 << 40))"
  assert_nothing_left
  assert_le "$(shmem_kib)" $((before + 1024)) 'KiB of shared memory'
  capture tcmu-mem run --size 8M --count 2 -- sh -c 'echo $DISKS; test -b /dev/disk/by-id/tcmu-mem-$DISK_NAME && exit 7'
  assert_matches "$status $output" '^7 /dev/sd[a-z]+ /dev/sd[a-z]+$'
  capture tcmu-mem run --size 8M --paths 0 -- no-such-command
  assert_eq "$status" 127
  assert_nothing_left
}

# Sets job to a run that holds its disk mounted.
start_job() {
  mkdir -p mnt
  rm -f mounted
  tcmu-mem run --size 16M -- sh -ec 'mkfs.ext4 -q "$DISK"; mount "$DISK" mnt; touch mnt/file mounted; exec sleep 1000' &
  job=$!
  wait_until 60 test -e mounted
}

test_run_cleans_up_after_signals() {
  local signal
  for signal in TERM KILL; do
    start_job
    kill "-$signal" "$job"
    status=0
    wait "$job" || status=$?
    assert_eq "$status" $((128 + $(kill -l "$signal")))
    [[ $signal == TERM ]] || wait_until 30 nothing_is_left
    assert_nothing_left
    assert_lacks "$(</proc/mounts)" "$PWD/mnt"
  done
}

# marks: one-cpu
test_run_dismantles_only_its_own() {
  local other sum
  other=$(tcmu-mem create other --size 16M)
  sum=$(scribble "$other" 1)
  dmsetup create kept --table "0 2048 linear $other 0"
  mkdir mnt
  capture tcmu-mem run --size 16M -- sh -ec 'dmsetup create left --table "0 32768 linear $DISK 0"
    mkfs.ext4 -q /dev/mapper/left; mount /dev/mapper/left mnt; exit 5'
  assert_eq "$status" 5 "$output"
  assert_eq "$(dmsetup ls | cut -f1)" kept
  assert_eq "$(disk_names)" other
  assert_eq "$(disk_sum /dev/mapper/kept)" "$sum"
}

# marks: long timeout=240
test_ten_runs_at_once() {
  local number jobs=()
  for number in {1..10}; do
    tcmu-mem run --size "${number}M" -- sh -ec 'echo $0 >"$DISK"; touch "started-$0"
      until test -e go; do sleep 1; done
      test "$(dd if="$DISK" count=1 iflag=direct status=none | head -n 1)" = $0' "$number" &
    jobs+=($!)
  done
  for number in {1..10}; do wait_until 120 test -e "started-$number"; done
  touch go
  for number in "${jobs[@]}"; do wait "$number"; done
  assert_nothing_left
}

# marks: long
test_a_saved_configuration_does_not_keep_a_runs_disk() {
  start_daemon
  tcmu-mem run --size 8M -- targetcli saveconfig "$PWD/saved.json"
  assert_contains "$(<saved.json)" '"run-'
  targetcli restoreconfig "$PWD/saved.json"
  wait_until 40 has_disks ''
  assert_eq "$(leftovers)" ''
}

# marks: one-cpu
test_create_needs_no_bus_and_its_daemon_leaves() {
  local disk
  export DBUS_SYSTEM_BUS_ADDRESS=unix:path=$PWD/no-bus
  disk=$(tcmu-mem create d --size 8M)
  assert_contains "$(</run/tcmu-mem/log)" 'no system bus'
  assert_eq "$(realpath /dev/disk/by-id/tcmu-mem-d)" "$disk"
  assert_contains "$(udevadm info --query=property "$disk")" ID_SERIAL=
  assert_contains "$(<"/sys/block/${disk#/dev/}/queue/scheduler")" '[none]'
  assert_eq "$(<"/sys/block/${disk#/dev/}/queue/optimal_io_size") $(<"$(backstore_path d)/attrib/cmd_ring_size_mb")" '1048576 1'
  assert_refused 'already exists' tcmu-mem create d --size 8M
  tcmu-mem delete d
  assert_nothing_left
}
