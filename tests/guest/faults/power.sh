# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# The volatile cache and power cuts.

# marks: one-cpu
test_a_cut_keeps_what_was_flushed_and_nothing_else() {
  local device disk
  start_daemon
  device=$(tcmu-mem create d --size 4M --cache volatile)
  disk=$(unwatched "$device")
  make_blocks flushed forced unflushed late
  assert_eq "$(cat "/sys/block/${device#/dev/}"/queue/{write_cache,fua})" $'write back\n1'

  raw_write "$disk" 0 flushed
  block_write "$disk" 1 flushed
  raw_flush "$disk"
  raw_write "$disk" 1 unflushed
  raw_write "$disk" 2 unflushed
  raw_send "$disk" '2a 08 00000003 00 0001 00' forced
  block_write "$disk" 100 unflushed
  kill_daemon
  start_daemon
  assert_block "$disk" 1 unflushed

  # An open device keeps its page cache, here with a clean page and a dirty one.
  exec 4<"$disk"
  cmp -n 512 -i 512:0 "$disk" unflushed
  dd if=late of="$disk" bs=4096 seek=50 conv=sync status=none
  tcmu-mem power-cut d
  kill_daemon
  start_daemon
  is_in_state d off
  assert_sense 'manual intervention required' raw_read "$disk" 0
  assert_sense 'Not Ready' raw_flush "$disk"
  assert_sense 'Input/output error' block_write "$disk" 4 late

  tcmu-mem power-on d
  assert_sense 'Power on occurred' raw "$disk" '00 00000000 00'
  cmp -n 2560 "$disk" <(cat flushed flushed zeros forced zeros)
  assert_block "$disk" 100 zeros
  assert_block "$disk" 400 zeros
}

# marks: long one-cpu
test_an_armed_cut_comes_at_its_command() {
  local disk
  start_daemon
  disk=$(unwatched "$(tcmu-mem create d --size 4M --cache volatile)")
  make_blocks data
  tcmu-mem power-cut d --after 1
  tcmu-mem power-on d
  raw_write "$disk" 0 data
  tcmu-mem power-cut d
  tcmu-mem power-on d

  # Neither reads nor the write that collects POWER ON OCCURRED count, and the count survives a kill.
  tcmu-mem power-cut d --after 4
  block_write "$disk" 1 data
  assert_block "$disk" 1 data
  raw_flush "$disk"
  kill_daemon
  start_daemon
  raw_write "$disk" 2 data
  assert_sense 'Not Ready' raw_flush "$disk"
  tcmu-mem power-on d
  block_read "$disk" 0 3
  cmp reply <(cat zeros data zeros)

  # A saved choice to write through outlasts the cut.
  unhex 00000000 0812 00 "$(printf %034d 0)" >page
  raw_ask "$disk" '1a 08 08 00 18 00' 24
  dd if=reply of=page bs=1 skip=7 seek=7 conv=notrunc status=none
  raw_send "$disk" '15 11 0000 18 00' page
  tcmu-mem power-cut d
  tcmu-mem power-on d
  block_write "$disk" 2 data
  tcmu-mem power-cut d
  tcmu-mem save d image
  cmp -n 1536 image <(cat zeros data data)
}

# marks: long one-cpu
test_a_seed_decides_which_blocks_a_cut_keeps() {
  local disk seed sums=()
  disk=$(unwatched "$(tcmu-mem create d --size 1M --cache volatile)")
  seq -f 'old %507g' 128 >old
  seq -f 'new %507g' 128 >new
  for seed in 1 2 1; do
    tcmu-mem power-on d
    block_write "$disk" 0 old bs=64K conv=fsync
    block_write "$disk" 0 new bs=64K
    tcmu-mem power-cut d --keep random --seed "$seed"
    tcmu-mem save d image
    sums+=("$(cksum <image)")
  done
  assert_eq "${sums[2]}" "${sums[0]}"
  assert_ne "${sums[1]}" "${sums[0]}"
  # The one write is torn, and each block is whole and in its place.
  head -c 64K image | awk '$2 != NR { exit 1 } { n[$1]++ } END { exit n["old"] < 32 || n["new"] < 32 || n["old"] + n["new"] != 128 }'
}

# Writes files until the disk fails, and prints those that were reported written. Each is followed by
# one that nobody syncs, so that the cut has blocks to choose from.
write_files() { # PREFIX MOST [DD-OPTION...]
  local number
  for ((number = 0; number < $2; number++)); do
    dd if=data of="mnt/$1-$number" bs=24K oflag=direct status=none "${@:3}" || return 0
    echo "$1-$number"
    dd if=data of="mnt/$1-$number.unsynced" bs=8K oflag=direct status=none || return 0
  done
}

restart_filesystem() { # DEVICE
  umount mnt
  tcmu-mem power-on d
  mount "$1" mnt
}

count_whole() { # LIST-FILE
  { env -C mnt xargs cksum 2>/dev/null || true; } <"$1" | awk -v sum="$(cksum <data)" '$1 " " $2 == sum { n++ } END { print n + 0 }'
}

survive_cuts() { # DEVICE
  local seed
  head -c 24K /dev/urandom >data
  mkdir mnt
  mount "$1" mnt
  for ((seed = 1; seed <= $(rounds 2 20); seed++)); do
    tcmu-mem power-cut d --keep random --seed "$seed" --after $((10 + seed * 5 % 13))
    write_files "$seed" 40 conv=fsync >>synced
    is_in_state d off
    assert_refused 'unmount it first' tcmu-mem power-on d
    restart_filesystem "$1"
    assert_eq "$(count_whole synced)" "$(wc -l <synced)" "whole files after cut $seed"
  done
  assert_ge "$(wc -l <synced)" "$(rounds 2 20)" 'synced files'

  write_files careless 4 >unsynced
  tcmu-mem power-cut d --keep random
  restart_filesystem "$1"
  assert_eq "$(wc -l <unsynced)" 4
  assert_le "$(count_whole unsynced)" 3 'whole files of a writer that skips fsync'
  umount mnt
}

# marks: one-cpu
test_ext4_keeps_every_synced_file() {
  local disk
  disk=$(tcmu-mem create d --size 32M --cache volatile)
  mkfs.ext4 -q "$disk"
  survive_cuts "$disk"
  e2fsck -fn "$disk"
}

# marks: long
test_xfs_keeps_every_synced_file() {
  local disk
  # xfs does not always recover a metadata block that is torn into sectors.
  disk=$(tcmu-mem create d --size 300M --block-size 4096 --cache volatile)
  mkfs.xfs -q "$disk"
  survive_cuts "$disk"
  xfs_repair -n -m 256 "$disk"
}
