# shellcheck shell=bash
# What the tests of a disk's life share: quick backstores, a load that checks itself, and looks at what is left.

disk_field() { tcmu-mem list --json | jq -r --arg name "$1" ".[] | select(.name == \$name) | .$2"; } # NAME FIELD
disk_names() { tcmu-mem list --json | jq -r '[.[].name] | join(" ")'; }
has_disks() { [[ $(disk_names) == "$1" ]]; } # NAMES

# Does what targetcli's create does, without the seconds that it takes to start.
make_backstore() { # NAME BYTES [CONTROL]
  local folder=$LIO/core/user_0/$1
  mkdir -p "$folder"
  echo "dev_config=mem/default,dev_size=$2,cmd_ring_size_mb=1${3:+,$3}" >"$folder/control"
  echo 1 >"$folder/enable"
}

# Plugs a backstore in through tcm_loop with no help from the daemon, and prints its device.
plug_backstore() { # NAME
  local group
  printf -v group '%s/loopback/naa.5001405000%06d/tpgt_1' "$LIO" "$RANDOM"
  modprobe tcm_loop
  mkdir -p "$group/lun/lun_0"
  echo naa.5001405000000000 >"$group/nexus"
  ln -s "$(backstore_path "$1")" "$group/lun/lun_0/disk"
  wait_until 30 has_loop_device "$1"
  udevadm settle
  loop_devices "$1"
}

has_loop_device() { [[ -b $(loop_devices "$1") ]]; } # NAME

# Writes random bytes at the start of the disk and prints their checksum.
scribble() { # DEVICE MEBIBYTES
  head -c "$2M" /dev/urandom >scribble
  dd if=scribble of="$1" bs=1M oflag=direct conv=notrunc status=none
  cksum <scribble
  rm scribble
}

zeros_sum() { head -c "$1M" /dev/zero | cksum; } # MEBIBYTES

# Verifying fio, pass after pass, until finish_load. With one block size and no time limit fio also checks
# that each block is of the latest pass.
start_load() { # FILE-OR-DEVICE DEVICE-BENEATH
  fio --name=load --filename="$1" --size=8M --loops=1000000 --rw=randwrite --bs=16k --direct=1 --ioengine=libaio \
    --iodepth=32 --verify=crc32c --verify_fatal=1 --verify_state_save=0 --trigger-file=load.stop --eta=never \
    --output=load.log &
  load=$!
  load_stat=/sys/class/block/$(basename "$(realpath "$2")")/stat
  wait_until 60 test -s "$1" -o -b "$1"
  await_load 200
}

load_count() {
  local fields
  read -ra fields <"$load_stat"
  load_done=$((fields[0] + fields[4]))
}

load_has_reached() { # COUNT
  ! process_is_gone "$load" || fail "fio ended: $(cat load.log)"
  load_count
  ((load_done >= $1))
}

# Returns when the load has finished that many more commands.
await_load() { # [COUNT]
  load_count
  wait_until 60 load_has_reached $((load_done + ${1:-40}))
}

# Lets the load check a whole pass more, and fails if it has met any error.
finish_load() {
  await_load 1100
  touch load.stop
  wait "$load" || fail "fio failed: $(cat load.log)"
  assert_contains "$(<load.log)" 'err= 0'
}

leftovers() {
  local path
  for path in "$LIO"/core/user_* "$LIO"/{loopback/naa,iscsi/iqn}.* /sys/block/{sd,dm-}* /dev/sd* /dev/uio* \
    /dev/disk/by-id/tcmu-mem-* "${TCMU_MEM_DIR:-/run/tcmu-mem}"/store/*; do
    [[ ! -e $path && ! -L $path ]] || echo "$path"
  done
}

nothing_is_left() { [[ -z $(leftovers) ]] && ! daemon_runs; }

assert_nothing_left() {
  assert_eq "$(leftovers)" '' 'left over'
  wait_until 10 nothing_is_left
}

# The kernel's counter lags by what each CPU has not reported yet.
shmem_kib() {
  echo 1 >/proc/sys/vm/stat_refresh
  meminfo_kib Shmem
}

shmem_is_under() { (($(shmem_kib) <= $1)); } # KIB

is_traced() { [[ $(<"/proc/$1/status") != *$'TracerPid:\t0'* ]] && grep -q attached strace.log; } # PID
is_blocked() { [[ $(<"/proc/$1/stat") == *') D '* ]]; } # PID
has_a_blocked_thread() { grep -qs ') D ' "/proc/$1/task"/*/stat; } # PID

# Kills the daemon while its next helper process waits in the kernel for an answer from a disk.
kill_daemon_under_its_helper() {
  local pid file helper='' deadline=$((SECONDS + 30))
  pid=$(daemon_pid)
  # No sleep, and no new process: the helper would be done by then.
  until [[ $helper ]]; do
    ((SECONDS < deadline)) || fail 'the daemon has started no helper'
    for file in "/proc/$pid/task"/*/children; do
      { read -r helper _ <"$file"; } 2>/dev/null || true
      [[ -z $helper ]] || break
    done
  done
  kill -STOP "$pid"
  wait_until 10 is_blocked "$helper"
  kill -KILL "$pid"
  wait_until 10 process_is_gone "$pid"
}
