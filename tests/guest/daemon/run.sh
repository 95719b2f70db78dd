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

# marks: long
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

# Sets job to a run in a session of its own, and pids to a child and a grandchild that has left that session.
start_tree() {
  rm -f pids
  setsid tcmu-mem run --size 8M --paths 0 -- sh -c '(setsid sleep 1000 & echo $! $$ $PPID >pids); exec sleep 1000' &
  job=$!
  wait_until 30 test -s pids
  read -r orphan child keeper <pids
}

test_run_ends_its_whole_tree_before_its_disks() {
  local victim bystander orphan child keeper
  sleep 1000 &
  bystander=$!
  start_daemon
  for victim in run group keeper; do
    start_tree
    case $victim in
      run) kill -KILL "$job" ;;
      group) kill -KILL -- "-$job" ;;
      keeper)
        # With nobody to end the tree, the disk has to stay.
        kill -STOP "$job"
        kill -KILL "$keeper"
        sleep 1
        assert_matches "$(disk_names)" '^run-'
        kill -CONT "$job"
        ;;
    esac
    wait_until 30 has_disks ''
    process_is_gone "$orphan" || fail "a grandchild has outlived the disk, after a kill of the $victim"
    process_is_gone "$child" || fail "the command has outlived the disk, after a kill of the $victim"
  done
  stop_daemon

  # A daemon that the command starts is not the command's alone.
  assert_eq "$(echo input | tcmu-mem run --size 8M --paths 0 -- sh -ec 'cat; setsid sleep 1000 & echo $! >pids
    old=$(cat /run/tcmu-mem/lock); kill $old; while test -e /proc/$old; do sleep 0.1; done
    tcmu-mem create inner --size 8M --paths 0')" input
  process_is_gone "$(<pids)" || fail 'a straggler has outlived its run'
  kill_daemon
  wait_until 10 daemon_is_ready
  assert_eq "$(disk_names)" inner
  assert_fails process_is_gone "$bystander"
}

# marks: long
test_run_leaves_the_terminal_to_its_command() {
  local script='trap "echo caught; exit 9" INT; read -r line; echo "got $line"; touch ready; while :; do sleep 0.1; done'
  echo "$script" >dialogue
  { echo typed && wait_until 60 test -e ready && printf '\003' && wait_until 30 nothing_is_left; } |
    script --quiet --return --command 'exec tcmu-mem run --size 8M --paths 0 -- sh dialogue' /dev/null >screen ||
    echo "status $?" >>screen
  assert_matches "$(<screen)" 'got typed.*caught.*status 9'
}

# marks: long
test_run_ends_a_straggler_that_a_fault_holds() {
  tcmu-mem run --size 8M --fault 'hang --on write' -- sh -c \
    'dd if=/dev/zero of="$DISK" count=1 oflag=direct & echo $! >pid; sleep 2'
  process_is_gone "$(<pid)" || fail 'the straggler is still there'
  assert_nothing_left
}

# marks: long timeout=240
test_run_takes_down_arrays_and_mounts_in_other_namespaces() {
  local other job
  mkdir mnt
  touch pinned
  mount --bind --make-private pinned pinned
  tcmu-mem run --size 32M --count 2 -- sh -ec 'mdadm --create /dev/md7 --run --level 1 --raid-devices 2 --assume-clean $DISKS
    mkfs.ext4 -q /dev/md7; mount /dev/md7 mnt; touch mounted; until test -e go; do sleep 0.2; done' &
  job=$!
  wait_until 90 test -e mounted
  # Each starts with a copy of the mount.
  unshare --mount sleep 1000 &
  other=$!
  unshare --mount="$PWD/pinned" true
  wait_until 10 grep -q sleep "/proc/$other/comm"
  assert_contains "$(<"/proc/$other/mounts")" /dev/md7
  touch go
  wait "$job"
  assert_lacks "$(<"/proc/$other/mounts") $(nsenter --mount=pinned cat /proc/mounts)" /dev/md7
  udevadm settle
  assert_lacks "$(</proc/mdstat)" md
  assert_nothing_left
}

# udev may assemble one at any time. Here a stand-in does, while the daemon detaches a loop device.
# marks: long one-cpu
test_an_array_that_is_assembled_during_a_delete_goes_too() {
  local one two
  mkdir bin
  PATH=$PWD/bin:$PATH start_daemon
  one=$(tcmu-mem create one --size 8M) two=$(tcmu-mem create two --size 8M)
  udevadm control --stop-exec-queue
  trap 'udevadm control --start-exec-queue' EXIT
  mdadm --create /dev/md7 --run --level 0 --raid-devices 2 "$one" "$two"
  mdadm --stop /dev/md7
  modprobe loop && losetup --find "$one"
  printf '#!/bin/sh\n/sbin/losetup "$@"; mdadm --incremental %s; cat /proc/mdstat >%s/during\n' "$one" "$PWD" >bin/losetup
  chmod +x bin/losetup
  tcmu-mem delete one --force
  assert_contains "$(<during)" inactive
  assert_lacks "$(</proc/mdstat)" md
}

# A container's /dev may lack it.
# marks: long one-cpu
test_an_array_with_no_node_is_stopped() {
  local disk
  start_daemon
  disk=$(tcmu-mem create d --size 8M)
  mdadm --create /dev/md7 --run --force --level 1 --raid-devices 1 "$disk"
  udevadm settle
  rm /dev/md7
  tcmu-mem delete d --force
  assert_lacks "$(</proc/mdstat)" md7
  wait_until 10 test ! -e /sys/block/md7
  tcmu-mem list
  assert_eq "$(find /dev -name md7)" '' 'nodes that are left'
}

# marks: long one-cpu
test_a_read_only_array_is_not_stopped_under_its_reader() {
  local disk reader
  disk=$(tcmu-mem create d --size 8M)
  mdadm --create /dev/md7 --run --force --level 1 --raid-devices 1 "$disk"
  udevadm settle
  mdadm --readonly /dev/md7
  exec {reader}</dev/md7
  tcmu-mem delete d --force {reader}<&-
  assert_contains "$(</proc/mdstat)" '(read-only) raid1'
  exec {reader}<&-
  wait_until 10 mdadm --stop /dev/md7
}

# marks: one-cpu
test_run_as_a_user_keeps_its_disk_on_failure() {
  local disk name
  assert_refused 'no user named' tcmu-mem run --size 8M --user no-such-user -- true
  capture tcmu-mem run --size 8M --via nbd --user nobody --keep-on-failure -- sh -c \
    'echo "$(id -u) $(id -G) $USER $LOGNAME $HOME"; echo data >"$DISK"; sleep 1; stat -c %U "$DISK"; exit 3'
  assert_matches "$status $output" $'^3 65534 65534 nobody nobody /nonexistent\nnobody\n.*kept (run-[0-9a-f]+);'
  name=${BASH_REMATCH[1]}
  kill_daemon
  wait_until 10 daemon_is_ready
  disk=$(disk_field "$name" device)
  assert_eq "$(stat -c %U "$disk") $(head -c 4 "$disk")" 'root data'
  tcmu-mem delete "$name"
  tcmu-mem run --size 8M --paths 0 --keep-on-failure -- true
  assert_nothing_left
}

# marks: long
test_a_user_owns_the_nodes_whatever_udev_does() {
  local via job disk
  mkdir -p /run/udev/rules.d
  trap 'rm /run/udev/rules.d/60-root.rules' EXIT
  echo 'SUBSYSTEM=="block", OWNER="root"' >/run/udev/rules.d/60-root.rules
  chmod 777 .
  for via in loop nbd; do
    tcmu-mem run --size 8M --via "$via" --user 4242 -- sh -c 'echo "$DISK" >"$0"; exec sleep 1000' "$via" &
    job=$!
    wait_until 30 test -s "$via"
    disk=$(<"$via")
    echo , | sfdisk --quiet "$disk"
    udevadm trigger --settle --action=change "$disk"
    udevadm settle
    assert_eq "$(stat -c %u "$disk" "${disk/%nbd0/nbd0p}1" | sort -u)" 4242
    kill -KILL "$job"
    wait_until 30 nothing_is_left
  done
  assert_eq "$(stat -c %u "$disk") $(ls /run/udev/rules.d)" '0 60-root.rules'
}
