# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Memory stays bounded, and comes back.

fill_until_full() { # DEVICE FIRST-MEBIBYTE
  assert_fails dd if=data of="$1" bs=1M seek="$2" oflag=direct conv=notrunc status=none
  assert_contains "$output" 'No space left on device'
}

# marks: one-cpu
test_a_thin_disk_stops_at_its_limit() {
  local disk before sum
  head -c 1M /dev/urandom >piece
  for _ in {1..68}; do echo piece; done | xargs cat >data
  start_daemon
  disk=$(tcmu-mem create d --size 1T --limit 64M)
  before=$(shmem_kib)
  assert_contains "$(</tmp/daemon.log)" 'a limit of 1.5G' # half of the guest's memory
  assert_matches "$(sg_vpd --page=lbpv "$disk")" 'LBPU\): 1.*LBPWS\): 1.*LBPWS10\): 1'
  assert_eq "$(disk_sum "$disk" 16)" "$(zeros_sum 16)"
  dd if="$disk" of=/dev/null bs=1M skip=1000000 count=16 iflag=direct status=none
  assert_le "$(shmem_kib)" $((before + 256)) 'KiB after reading holes'

  sum=$(scribble "$disk" 2)
  fill_until_full "$disk" 500000
  assert_le "$(disk_field d used)" $((64 << 20))
  assert_ge "$(shmem_kib)" $((before + 60 * 1024)) 'KiB when full'
  assert_le "$(shmem_kib)" $((before + 67 * 1024)) 'KiB when full'
  assert_sense 'Space allocation failed write protect' raw_send "$disk" '2a 00 10000000 00 0800 00' piece
  assert_eq "$(disk_sum "$disk" 2)" "$sum"
  sum=$(scribble "$disk" 2)
  assert_eq "$(disk_sum "$disk" 2)" "$sum" 'an overwrite at the limit'

  sg_write_same --10 --unmap --lba 0 --num 2048 "$disk"
  sg_write_same --16 --unmap --lba 2048 --num 2048 "$disk"
  assert_le "$(disk_field d used)" $((62 << 20)) 'bytes after WRITE SAME'
  blkdiscard --force "$disk"
  wait_until 10 shmem_is_under $((before + 512))
  assert_eq "$(disk_sum "$disk" 2)" "$(zeros_sum 2)"
  dd if=data of="$disk" bs=1M seek=9 count=8 oflag=direct status=none
}

# marks: ci one-cpu
test_disks_share_the_daemons_limit() {
  local one two sum
  head -c 12M /dev/urandom >data
  start_daemon --limit 16M
  one=$(tcmu-mem create one --size 1G) two=$(tcmu-mem create two --size 1G)
  sum=$(scribble "$one" 10)
  fill_until_full "$two" 0
  # What the disks hold counts after a restart too, even past a lower limit.
  kill_daemon
  start_daemon --limit 8M
  fill_until_full "$two" 100
  assert_eq "$(disk_sum "$one" 10)" "$sum"
  tcmu-mem delete one
  blkdiscard --force "$two"
  scribble "$two" 6
}

# marks: one-cpu
test_a_full_tmpfs_is_enospc_and_no_sigbus() {
  local disk sum pid
  head -c 12M /dev/urandom >data
  disk=$(tcmu-mem create d --size 1G) pid=$(daemon_pid)
  sum=$(scribble "$disk" 2)
  mount -o remount,size=8M /run/tcmu-mem/store
  fill_until_full "$disk" 100
  assert_eq "$(disk_sum "$disk" 2)" "$sum"
  assert_eq "$(daemon_pid)" "$pid"
}

# marks: long one-cpu
test_mkfs_and_fstrim_give_memory_back() {
  local disk formatted
  disk=$(tcmu-mem create d --size 64M)
  scribble "$disk" 16
  mkfs.ext4 -qF "$disk"
  formatted=$(disk_field d used)
  assert_le "$formatted" $((6 << 20)) 'bytes after mkfs'
  mkdir mnt
  mount "$disk" mnt
  scribble mnt/file 16
  assert_ge "$(disk_field d used)" $((16 << 20))
  rm mnt/file
  sync --file-system mnt
  fstrim mnt
  assert_le "$(disk_field d used)" $((formatted + (2 << 20))) 'bytes after fstrim'
}

# marks: long timeout=300
test_writeback_to_our_disk_frees_a_short_machine() {
  local disk pid helping available
  disk=$(tcmu-mem create d --size 128M) pid=$(daemon_pid)
  dd if=/dev/zero bs=1M count=1 status=none | tr '\0' x >piece
  for _ in {1..96}; do echo piece; done | xargs cat >data
  dd if=data of="$disk" bs=1M oflag=direct status=none
  udevadm settle
  echo 3 >/proc/sys/vm/drop_caches
  mkdir hog
  mount -t tmpfs -o size=100% hog hog
  # MemAvailable leaves out the free pages that each CPU keeps, so one helping may not do.
  for helping in 1 2 3 4; do
    available=$(meminfo_kib MemAvailable)
    ((available <= 56 * 1024)) || fallocate --length "$((available - 40 * 1024))KiB" "hog/$helping"
  done
  assert_le "$(meminfo_kib MemAvailable)" $((64 * 1024))
  # More dirty pages than there is memory for, so reclaim has to write them to the disk.
  tr x y <data | dd of="$disk" bs=1M iflag=fullblock conv=fsync status=none
  umount hog
  assert_eq "$(disk_sum "$disk" 96)" "$(tr x y <data | cksum)"
  assert_eq "$(daemon_pid)" "$pid"
  assert_lacks "$(dmesg)" 'Out of memory'
}

# Every twentieth disk, unless the run is long: each takes a login.
on_every_disk() { # IQN QEMU-IO-COMMAND...
  local number step command commands=()
  step=$(rounds 20 1)
  for ((number = 199; number >= 0; number -= step)); do
    commands+=(-c "open -o driver=raw iscsi://127.0.0.1/$1/$number")
    for command in "${@:2}"; do commands+=(-c "${command/NUMBER/$((number + 1))}"); done
    commands+=(-c close)
  done
  qemu-io "${commands[@]}" >qemu.log || fail "$(grep -v ops qemu.log | tail)"
  assert_eq "$(grep -c ' 4096/4096 bytes' qemu.log)" $((200 * ($# - 1) / step)) 'commands done'
}

# marks: long timeout=400
test_two_hundred_huge_disks_serve_at_once() {
  local number iqn=iqn.2000-01.org.example:many group
  ulimit -Sn 1024
  start_daemon
  modprobe iscsi_target_mod
  group=$LIO/iscsi/$iqn/tpgt_1
  mkdir -p "$LIO"/core/user_0/d{0..199} "$group"/{lun/lun_{0..199},np/127.0.0.1:3260}
  for number in {0..199}; do
    echo "dev_config=mem/default,dev_size=$((1 << 40)),cmd_ring_size_mb=1" >"$LIO/core/user_0/d$number/control"
    echo 1 >"$LIO/core/user_0/d$number/enable"
  done
  python3 -Sc 'import os, sys
for n in range(200): os.symlink(f"{sys.argv[1]}/core/user_0/d{n}", f"{sys.argv[2]}/lun/lun_{n}/disk")' "$LIO" "$group"
  echo 0 | tee "$group"/attrib/{authentication,demo_mode_write_protect} >/dev/null
  echo 1 | tee "$group"/{attrib/generate_node_acls,enable} >/dev/null
  assert_eq "$(tcmu-mem list --json | jq '[.[] | select(.state == "ready")] | length')" 200

  on_every_disk "$iqn" 'read -P 0 1023G 4k' 'write -P NUMBER 1023G 4k'
  kill_daemon
  start_daemon
  on_every_disk "$iqn" 'read -P NUMBER 1023G 4k'

  python3 -Sc 'import glob, os, sys; [os.unlink(link) for link in glob.glob(sys.argv[1])]' "$group/lun/*/disk"
  rmdir "$LIO"/core/user_0/d*
  wait_until 60 has_disks ''
}

holdings() {
  local pid descriptors threads
  pid=$(daemon_pid)
  descriptors=("/proc/$pid/fd"/*) threads=("/proc/$pid/task"/*)
  echo "${#descriptors[@]} descriptors, ${#threads[@]} threads, $(grep -cE 'tcmu-mem/store|uio' "/proc/$pid/maps") mappings"
}

holdings_are() { [[ $(holdings) == "$1" ]]; }
heap_kib() { awk '/^RssAnon/ { print $2 }' "/proc/$(daemon_pid)/status"; }

cycle() { # PATHS
  local disk
  disk=$(tcmu-mem create d --size 1T --paths "$1")
  [[ -z $disk ]] || scribble "$disk" 1 >/dev/null
  tcmu-mem delete d
}

# marks: long timeout=240
test_create_and_delete_cycles_leave_nothing() {
  local round held heap shared
  start_daemon
  cycle 1
  cycle 0
  sleep 1
  held=$(holdings) heap=$(heap_kib) shared=$(shmem_kib)
  for ((round = 0; round < $(rounds 10 200); round++)); do cycle $((round % 10 == 0)); done
  (wait_until 10 holdings_are "$held") || fail "the daemon had $held, and has $(holdings)"
  assert_le "$(heap_kib)" $((heap + 1024)) "KiB of the daemon's heap"
  assert_le "$(shmem_kib)" $((shared + 512)) 'KiB of shared memory'
  assert_eq "$(leftovers)" ''
}

# marks: one-cpu
test_the_kernel_takes_the_largest_disk() {
  assert_eq "$(blockdev --getsize64 "$(tcmu-mem create d --size 1P)")" $((1 << 50))
}

wake_ups() { awk '/ctxt_switches/ { sum += $2 } END { print sum }' "/proc/$(daemon_pid)/task"/*/status; }

sleeps_through() { # SECONDS
  local before
  before=$(wake_ups)
  sleep "$1"
  [[ $(wake_ups) == "$before" ]]
}

# marks: long
test_an_idle_daemon_never_wakes() {
  local number
  start_daemon
  bus_name_is_owned
  for number in {1..20}; do make_backstore "d$number" $((8 << 20)); done
  scribble "$(tcmu-mem create d --size 8M)" 1
  udevadm settle
  # udev's last look at the disk may spoil the first try. A timer spoils them all.
  wait_until 15 sleeps_through "$(rounds 5 12)"
  rmdir "$LIO"/core/user_0/d*
}
