# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# A disk's life through targetcli and configfs, and the daemon's own.

takes() { echo "$2" >"$1"; } # ATTRIBUTE VALUE

# marks: long one-cpu
test_dev_size_grows_a_disk_and_never_shrinks_it() {
  local disk sum size
  start_daemon
  disk=$(tcmu-mem create d --size 8M)
  sum=$(scribble "$disk" 8) size=$(backstore_path d)/attrib/dev_size
  udevadm settle
  echo $((16 << 20)) >"$size"
  assert_eq "$(disk_field d size)" $((16 << 20))
  assert_sense 'Capacity data has changed' raw "$disk" '00 00 00 00 00 00'
  sg_turs "$disk"
  assert_contains "$(sg_readcap --brief "$disk")" '0x8000 0x200'

  echo $((4 << 20)) >"$size"
  wait_until 10 grep -qx $((16 << 20)) "$size"
  assert_eq "$(disk_sum "$disk" 8)" "$sum"

  # The kernel takes a new size only while some handler listens, and that need not be ours.
  kill_daemon
  truncate -s 1M image
  file-backstore image &
  wait_until 10 takes "$size" $((32 << 20))
  start_daemon
  assert_eq "$(disk_field d size)" $((32 << 20)) 'grown while the daemon was down'
}

looks() { # NAME
  local disk
  wait_until 30 has_loop_device "$1"
  disk=$(loop_devices "$1")
  blockdev --getsize64 --getss --getpbsz "$disk"
  cksum "/sys/block/${disk#/dev/}"/device/{vpd_pg80,vpd_pg83,vendor,model} | cut -d' ' -f1
  disk_field "$1" limit
}

# marks: long one-cpu timeout=240
test_a_saved_configuration_brings_disks_back_empty() {
  local before name
  start_daemon
  tcmu-mem create own --size 8M --physical 4096 --product 'My Disk' --limit 4M
  targetcli_do '/backstores/user:mem create name=big size=16M cfgstring=limit=8M;physical=16384 control=hw_block_size=4096' \
    '/loopback create naa.5001405000000001' '/loopback/naa.5001405000000001/luns/ create /backstores/user:mem/big' \
    "saveconfig $PWD/saved.json" '/backstores/user:mem ls' >listing
  assert_matches "$(<listing)" 'o- own '
  before=$(looks own && looks big)
  assert_contains "$before" $'16777216\n4096\n16384'
  for name in own big; do scribble "$(loop_devices "$name")" 1; done

  targetcli_do 'clearconfig confirm=true' "restoreconfig $PWD/saved.json"
  assert_eq "$(looks own && looks big)" "$before"
  for name in own big; do assert_eq "$(disk_sum "$(loop_devices "$name")" 1)" "$(zeros_sum 1)"; done
  assert_contains "$(</tmp/daemon.log)" 'restored brings no data'
}

# marks: long one-cpu
test_targetcli_refuses_a_bad_cfgstring_by_key() {
  start_daemon
  assert_fails targetcli_do '/backstores/user:mem create name=a size=8M cfgstring=colour=red' \
    '/backstores/user:mem create name=b size=8M cfgstring=limit=lots'
  assert_matches "$output" 'cfgstring invalid: [^>]*colour[^>]*physical'
  assert_matches "$output" 'cfgstring invalid: bad value for .limit'
  assert_eq "$(leftovers)" ''
  # configfs itself asks nobody, so such a disk can only say what is wrong.
  make_backstore c $((8 << 20)) dev_config=mem/colour=red
  assert_contains "$(disk_field c problem)" colour
  make_backstore "$(printf 'n%.0s' {1..65})" $((8 << 20))
  make_backstore vast $((2 << 50))
  assert_matches "$(tcmu-mem list --json | jq -r '.[].problem')" 'at most 64 characters.*the most is'
}

# marks: timeout=240
test_deleting_never_hangs_and_frees_memory() {
  local before name
  start_daemon
  before=$(shmem_kib)
  for name in alive dead; do scribble "$(tcmu-mem create "$name" --size 8M)" 4; done
  mkfs.ext4 -q "$(tcmu-mem create forced --size 32M)"
  mkdir mnt
  mount /dev/disk/by-id/tcmu-mem-forced mnt
  targetcli /backstores/user:mem delete alive
  wait_until 10 has_disks 'dead forced'

  echo unwritten >mnt/file
  kill_daemon
  assert_refused 'no daemon' tcmu-mem delete forced
  timeout 25 tcmu-mem delete --force forced
  assert_lacks "$(</proc/mounts)" "$PWD/mnt"
  # With no daemon targetcli has no user:mem, but it can still clear everything.
  timeout 60 targetcli clearconfig confirm=true
  start_daemon
  assert_eq "$(leftovers)" ''
  assert_le "$(shmem_kib)" $((before + 1024)) 'KiB of shared memory'
}

# marks: long
test_resets_and_aborts_lose_nothing() {
  local disk
  start_daemon
  disk=$(tcmu-mem create d --size 16M)
  start_load "$disk" "$disk"
  for _ in 1 2 3; do
    sg_reset --device --no-escalate "$disk"
    await_load
  done
  finish_load

  head -c 512 /dev/urandom >block
  tcmu-mem fault add d hang --on write --lba 30000 --count 1
  assert_fails raw "$disk" '2a 00 00007530 00 0001 00' -s 512 -i block --timeout=2
  tcmu-mem fault clear d
  cmp -n 512 /dev/zero <(dd if="$disk" skip=30000 count=1 iflag=direct status=none)
}

as_nobody() { setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; }

# marks: long one-cpu
test_the_daemon_is_one_and_for_root_alone() {
  local disk sum pid
  assert_refused 'no daemon' tcmu-mem list
  assert_refused root as_nobody tcmu-mem serve
  start_daemon
  disk=$(tcmu-mem create d --size 8M) pid=$(daemon_pid)
  sum=$(scribble "$disk" 1)
  assert_refused "already running (pid $pid)" tcmu-mem serve
  assert_eq "$(daemon_pid)" "$pid"
  assert_eq "$(disk_sum "$disk" 1)" "$sum"
  assert_refused root as_nobody tcmu-mem list
  assert_refused 'Permission denied' as_nobody ls /run/tcmu-mem/store
  assert_refused 'Permission denied' as_nobody socat -u /dev/null UNIX-CONNECT:/run/tcmu-mem/control.sock
}

# marks: one-cpu
test_a_kernel_without_tcmu_gets_one_line() {
  modprobe -r target_core_user
  mkdir -p /run/modprobe.d
  trap 'rm -r /run/modprobe.d' EXIT
  echo 'install target_core_user /bin/false' >/run/modprobe.d/absent.conf
  assert_refused 'no TCMU' tcmu-mem serve
  assert_refused 'no TCMU' tcmu-mem create d --size 8M
  assert_fails tcmu-mem doctor
  assert_contains "$output" 'extra modules'
  assert_nothing_left
}

# The kernel wakes the ring before it takes the backstore out of sysfs. A real-time daemon looks in between.
test_a_disk_goes_with_its_backstore_however_soon_the_daemon_looks() {
  local round
  start_daemon
  taskset --all-tasks --pid 1 "$(daemon_pid)" >/dev/null
  for round in 1 2 3; do
    make_backstore "d$round" 1048576
    wait_until 30 has_disks "d$round"
    chrt --all-tasks --fifo --pid 10 "$(daemon_pid)"
    taskset 1 rmdir "$LIO/core/user_0/d$round"
    # Not by `list`, which looks for itself.
    wait_until 10 grep -q "d$round: removed" /tmp/daemon.log
  done
}
