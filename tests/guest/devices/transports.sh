# shellcheck shell=bash disable=SC2154 # `capture` sets $output
# One disk through TCMU, ublk and NBD.

read_block() { dd if="$1" bs=4k skip="$2" count=1 iflag=direct status=none; }                # DEVICE INDEX
write_block() { dd of="$1" bs=4k seek="$2" count=1 oflag="direct${3:+,$3}" status=none; } # DEVICE INDEX [FLAG]

# Verifying fio, mkfs and a discard through one device, with the others as witnesses.
exercise_path() { # NAME DEVICE OTHER...
  local other sum
  fio_verify "$2" 4M --bsrange=4k-1m >/dev/null
  sum=$(disk_sum "$2" 4)
  assert_ne "$sum" "$(zeros_sum 4)"
  for other in "${@:3}"; do assert_eq "$(disk_sum "$other" 4)" "$sum" "$other after $2"; done
  mkfs.ext4 -qF "$2"
  e2fsck -fn "$2" >/dev/null
  blkdiscard -f "$2" 2>/dev/null
  assert_eq "$(disk_field "$1" used)" 0 "memory after a discard through $2"
  tr '\0' x </dev/zero | write_block "$2" 1 || true
  assert_eq "$(disk_field "$1" used)" 20480
  blkdiscard -f --zeroout --length 1M "$2" 2>/dev/null
  for other in "${@:2}"; do assert_eq "$(disk_sum "$other" 4)" "$(zeros_sum 4)" "$other after zeroing $2"; done
}

# marks: new
test_three_transports_show_the_same_bytes() {
  local scsi ublk nbd
  scsi=$(tcmu-mem create d --size 16M)
  ublk=$(tcmu-mem attach d --via ublk)
  nbd=$(tcmu-mem attach d --via nbd --sockets 4)
  assert_matches "$scsi $ublk $nbd" '^/dev/sd[a-z]+ /dev/ublkb[0-9]+ /dev/nbd[0-9]+$'
  assert_eq "$(find "/sys/block/${ublk#/dev/}/mq" "/sys/block/${nbd#/dev/}/mq" -mindepth 1 -maxdepth 1 | wc -l)" $((2 * $(nproc))) queues
  exercise_path d "$scsi" "$ublk" "$nbd"
  exercise_path d "$ublk" "$scsi" "$nbd"
  exercise_path d "$nbd" "$scsi" "$ublk"

  [[ $KERNEL == backports ]] || assert_refused 'detach it' tcmu-mem resize d 32M
  tcmu-mem detach d "$ublk"
  [[ ! -e $ublk ]] || fail "$ublk is still there"
  tcmu-mem resize d 32M
  assert_eq "$(blockdev --getsize64 "$nbd")" $((32 << 20))
  ublk=$(tcmu-mem attach d --via ublk)
  mkfs.ext4 -q "$ublk"
  mount "$ublk" /media
  assert_refused mounted tcmu-mem delete d
  tcmu-mem delete d --force
  [[ ! -e $ublk ]] || fail "$ublk is still there"
  assert_eq "$(blockdev --getsize64 "$nbd")" 0
}

# marks: backports
test_a_mounted_ublk_device_grows_and_keeps_its_size_across_a_kill() {
  local ublk scsi sum
  start_daemon
  ublk=$(tcmu-mem create d --size 16M --via ublk)
  scsi=$(tcmu-mem attach d)
  mkfs.ext4 -q "$ublk"
  mount "$ublk" /media
  tcmu-mem resize d 32M
  kill_daemon
  start_daemon
  assert_eq "$(blockdev --getsize64 "$ublk")" $((32 << 20))
  tcmu-mem resize d 64M
  resize2fs "$ublk"
  sum=$(scribble /media/file 40)
  umount /media
  mount "$scsi" /media
  assert_eq "$(cksum </media/file)" "$sum"
}

# marks: new
test_a_ublk_device_comes_with_its_partitions() {
  local round
  truncate -s 8M image
  printf ',1M\n,\n' | sfdisk --quiet image
  for ((round = 0; round < $(rounds 1 5); round++)); do
    # shellcheck disable=SC2016 # the command expands it
    tcmu-mem run --from image --via ublk -- sh -c 'test -b "$DISK"p1 && test -b "$DISK"p2'
  done
}

# marks: 6.1
test_a_kernel_without_ublk_says_so_and_has_nbd() {
  assert_refused 'this kernel has no ublk' tcmu-mem create d --size 16M --via ublk
  exercise_path d "$(tcmu-mem create d --size 16M --via nbd)"
}

# marks: new timeout=200
test_kills_under_load_are_only_a_pause() {
  local ublk nbd round jobs=() device
  start_daemon
  ublk=$(tcmu-mem create u --size 16M --via ublk)
  nbd=$(tcmu-mem create n --size 16M --via nbd)
  for device in "$ublk" "$nbd"; do
    (until [[ -e stop ]]; do fio_verify "$device" 8M --loops=3 --iodepth=64 >/dev/null; done) &
    jobs+=($!)
  done
  for ((round = 0; round < $(rounds 3 10); round++)); do
    wait_until 60 every_disk_is_busy
    sleep "0.$((RANDOM % 10))"
    kill_daemon
    start_daemon
  done
  : >stop
  wait "${jobs[0]}"
  wait "${jobs[1]}"
  assert_lacks "$(dmesg)" 'I/O error'

  kill_daemon
  read_block "$ublk" 0 &>/dev/null &
  tcmu-mem delete u --force
  tcmu-mem delete n --force
  [[ ! -e $ublk ]] || fail "$ublk is still there"
}

every_disk_is_busy() { tcmu-mem stats --json | jq -e 'all(.commands > 100)' >/dev/null; }

# marks: one-cpu new
test_faults_and_power_cuts_reach_every_transport() {
  local ublk nbd device held
  head -c 4096 /dev/urandom >block
  ublk=$(tcmu-mem create d --size 16M --via ublk --cache volatile --limit 1M)
  nbd=$(tcmu-mem attach d --via nbd)
  [[ ! -e $LIO/core/user_4096/d ]] || fail 'a disk without a SCSI path has a backstore'
  for device in "$ublk" "$nbd"; do
    tcmu-mem fault add d bad-sector --lba 8
    assert_fails read_block "$device" 1
    write_block "$device" 1 <block
    read_block "$device" 1 | cmp - block
    tcmu-mem fault add d busy --count 3
    read_block "$device" 1 | cmp - block
    tcmu-mem fault add d corrupt --count 1
    assert_eq "$(read_block "$device" 1 | cmp -l - block | wc -l)" 1 'corrupt bytes'
    tcmu-mem fault add d hang --on write
    write_block "$device" 2 <block &
    held=$!
    wait_until 20 last_rule_has_hit
    read_block "$device" 2 | cmp -n 4096 - /dev/zero
    tcmu-mem fault clear d
    wait "$held"
    read_block "$device" 2 | cmp - block

    blockdev --flushbufs "$device"
    dd if=block of="$device" bs=4k seek=3 oflag=direct conv=fsync status=none
    write_block "$device" 4 dsync <block
    write_block "$device" 5 <block
    tcmu-mem power-cut d
    assert_fails read_block "$device" 3
    tcmu-mem power-on d
    read_block "$device" 3 | cmp - block
    read_block "$device" 4 | cmp - block
    read_block "$device" 5 | cmp -n 4096 - /dev/zero
    assert_fails dd if=/dev/urandom of="$device" bs=1M count=2 oflag=direct
    blkdiscard -f "$device" 2>/dev/null
  done
  assert_fails dd if=/dev/urandom of="$ublk" bs=1M count=2 oflag=direct
  assert_contains "$output" 'No space left'
}

# marks: main spoils
test_each_nbd_socket_works_when_the_kernel_is_slow_to_make_workers() {
  local name creates=() create cpu loop
  start_daemon
  modprobe nbd
  # Another mask gives a new pool, whose few workers are not enough for two devices.
  echo 1 >/sys/devices/virtual/workqueue/cpumask
  # kthreadd makes more, and now has to give way to a loop.
  chrt --idle --pid 0 "$(pgrep -x kthreadd)"
  taskset -p 2 "$(pgrep -x kthreadd)" >/dev/null
  taskset 2 sh -c 'while :; do :; done' &
  loop=$!
  for name in d e; do
    tcmu-mem create "$name" --size 8M --via nbd >"$name.path" &
    creates+=($!)
  done
  wait_until 30 sh -c 'dmesg | grep -q "nbd1: detected capacity change"'
  sleep 0.2
  kill "$loop"
  for create in "${creates[@]}"; do wait "$create"; done
  for name in d e; do
    for cpu in 0 1; do
      head -c 4096 /dev/urandom >block
      taskset -c "$cpu" dd if=block of="$(<"$name.path")" bs=4k oflag=direct status=none
      taskset -c "$cpu" dd if="$(<"$name.path")" bs=4k count=1 iflag=direct status=none | cmp - block
    done
  done
  assert_lacks "$(dmesg)" 'timed out'
  udevadm settle
  assert_eq "$(grep -lv '^0$' /sys/block/nbd*/size | wc -l)" 2 'connected devices'
}

# marks: long
test_a_hang_can_be_added_to_a_busy_nbd_device_and_cleared() {
  local nbd load
  nbd=$(tcmu-mem create d --size 16M --via nbd)
  fio_verify "$nbd" 8M --time_based --runtime=6 --verify_backlog=64 >/dev/null &
  load=$!
  wait_until 60 every_disk_is_busy
  tcmu-mem fault add d hang
  wait_until 20 last_rule_has_hit
  tcmu-mem fault add d hang --on flush
  tcmu-mem fault clear d
  wait "$load"
}

last_rule_has_hit() { tcmu-mem fault list d --json | jq -e '.[-1].hits > 0' >/dev/null; }

# marks: long one-cpu new
test_a_disk_outlives_its_backstore_while_another_path_holds_it() {
  local ublk
  head -c 4096 /dev/urandom >block
  start_daemon
  write_block "$(tcmu-mem create d --size 16M)" 0 <block
  ublk=$(tcmu-mem attach d --via ublk)
  tcmu-mem detach d "$(loop_devices d)"
  rmdir "$(backstore_path d)"
  assert_eq "$(disk_field d device)" "$ublk"
  kill_daemon
  start_daemon
  read_block "$ublk" 0 | cmp - block
  read_block "$(tcmu-mem clone d e --via nbd)" 0 | cmp - block
  # shellcheck disable=SC2016 # the inner shell expands it
  tcmu-mem run --clone d --via ublk -- sh -c 'cmp -n 4096 "$DISK" block'

  # A device whose store is gone fails its I/O. It neither hangs nor reads as zeros.
  kill_daemon
  rm -r /run/tcmu-mem/store/*
  start_daemon
  assert_fails read_block "$ublk" 0
}
