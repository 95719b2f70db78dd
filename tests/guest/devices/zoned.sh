# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Host-managed zoned disks.

# Prints each zone's condition, with the sectors written in one that is neither conventional nor full.
zones_of() { # DEVICE
  local line condition written zones=()
  while read -r line; do
    [[ $line =~ wptr\ (0x[0-9a-f]+).*zcond:\ *[0-9]+\((..)\) ]] || fail "blkzone said: $line"
    written=$((BASH_REMATCH[1])) condition=${BASH_REMATCH[2]}
    [[ $condition =~ nw|fu|em ]] || condition+=:$written
    zones+=("$condition")
  done < <(blkzone report "$1")
  echo "${zones[*]}"
}

write_kib() { dd if=data of="$1" bs=4K seek=$(($2 / 4)) count=$(($3 / 4)) oflag=direct status=none "${@:4}"; } # DEVICE AT COUNT [OPTION...]

zone_fio() { # DEVICE [FIO-OPTION...]
  fio --name=zoned --filename="$1" --zonemode=zbd --rw=randwrite --bsrange=4k-64k --direct=1 --ioengine=libaio \
    --iodepth=8 --max_open_zones=3 --verify=crc32c --verify_fatal=1 --verify_state_save=0 --eta=never "${@:2}"
}

check_zones() { # TRANSPORT
  local disk
  start_daemon
  head -c 1M /dev/urandom >data
  disk=$(tcmu-mem create d --size 5M --zoned 1M --zone-conventional 1 --zone-max-open 2 --cache volatile --via "$1")
  assert_eq "$(cat "/sys/block/${disk#/dev/}"/queue/{zoned,chunk_sectors,nr_zones,max_open_zones} | xargs)" 'host-managed 2048 5 2'
  write_kib "$disk" 512 4
  write_kib "$disk" 1024 8
  write_kib "$disk" 2048 4
  write_kib "$disk" 3072 1024
  assert_eq "$(zones_of "$disk")" 'nw cl:16 oi:8 fu em'
  blkzone open --offset 2048 --count 2 "$disk"
  assert_sense 'Too many references' write_kib "$disk" 4096 4
  blkzone close --offset 2048 --count 1 "$disk"
  blkzone finish --offset 4096 --count 1 "$disk"
  assert_eq "$(zones_of "$disk")" 'nw cl:16 fu fu em'
  cmp -n 1M -i 2M:0 "$disk" <(head -c 4K data && cat /dev/zero)

  tcmu-mem snapshot d before
  kill_daemon
  start_daemon
  assert_eq "$(zones_of "$(tcmu-mem clone d e --via "$1")")" 'nw cl:16 fu fu em'
  tcmu-mem delete e
  blkzone reset "$disk"
  assert_eq "$(zones_of "$disk")" 'nw em em em em'
  assert_le "$(listed d .used)" 20480

  # Linux has its own idea of each pointer, and must lose it at a rollback and at a power cut.
  write_kib "$disk" 1024 64
  write_kib "$disk" 4096 64
  tcmu-mem rollback d before
  write_kib "$disk" 1032 4
  write_kib "$disk" 4096 4 conv=fsync
  write_kib "$disk" 4100 16
  tcmu-mem power-cut d
  tcmu-mem power-on d
  assert_eq "$(zones_of "$disk")" 'nw cl:24 fu fu cl:8'
  write_kib "$disk" 4100 4
  cmp -n 1M -i 4M:0 "$disk" <(head -c 4K data && head -c 4K data && cat /dev/zero)
  cmp -n 1M -i 3M:0 "$disk" data
}

# marks: one-cpu
test_zones_through_scsi() { check_zones loop; }

# marks: long new one-cpu
test_zones_through_ublk() { check_zones ublk; }

# marks: one-cpu
test_the_standards_senses_and_a_short_last_zone() {
  local disk
  disk=$(unwatched "$(tcmu-mem create d --size 2560K --zoned 1M --zone-conventional 1)")
  make_blocks data
  cat data data >two
  assert_sense 'Unaligned write command' raw_write "$disk" 2049 data
  assert_sense 'Write boundary violation' raw_send "$disk" '2a 00 000007ff 00 0002 00' two
  assert_sense 'Attempt to read invalid data' raw_read "$disk" 2047 2
  assert_sense 'Invalid field in cdb' raw "$disk" '94 04 0000000000000000 00000000 00 00'
  sg_write_same --16 --in data --lba 4096 --num 1024 "$disk"
  assert_sense 'Invalid field in cdb' raw_write "$disk" 4096 data
  assert_block "$disk" 5119 data
  assert_contains "$(sg_rep_zones --report 5 "$disk")" 'Zone Length: 0x400'
  assert_refused 'zones are fixed' tcmu-mem resize d 4M
  assert_refused 'cannot show zoned' tcmu-mem attach d --via nbd

  raw_write "$disk" 2048 data
  head -c 512 /dev/zero >zeros
  raw_write "$disk" 2049 zeros
  tcmu-mem save d image
  assert_eq "$(zones_of "$(tcmu-mem create e --from image --zoned 1M --zone-conventional 1)")" 'nw cl:2 fu'
}

# marks: new one-cpu
test_a_zone_takes_writes_up_to_its_capacity() {
  local via disk
  head -c 1M /dev/urandom >data
  for via in ublk loop; do
    disk=$(tcmu-mem create "$via" --size 4M --zoned 1M --zone-capacity 768K --zone-conventional 1 --via "$via")
    assert_eq "$(blkzone capacity "$disk")" "$(printf 0x%09x $((2048 + 3 * 1536)))"
    write_kib "$disk" 1024 768
    write_kib "$disk" 2048 764
    assert_fails dd if=data of="$disk" bs=8K seek=2812K count=1 oflag=direct,seek_bytes
    assert_eq "$(zones_of "$disk")" 'nw fu oi:1528 em'
    cmp -n 1M -i 1M:0 "$disk" <(head -c 768K data && cat /dev/zero)
  done
  make_blocks block
  assert_sense 'gap zone' raw_write "$disk" $((2048 + 1536)) block
}

# marks: new one-cpu
test_ublk_takes_the_writes_that_it_offers_and_reports_many_zones_at_once() {
  local disk
  disk=$(tcmu-mem create d --size $((16385 * 64))K --zoned 64K --physical 4096 --via ublk)
  make_blocks data
  assert_eq "$(<"/sys/block/${disk#/dev/}/queue/zone_write_granularity")" 512
  block_write "$disk" 0 data
  block_write "$disk" 1 data
  assert_block "$disk" 1 data
  assert_le "$(tcmu-mem stats d --json | jq '.[0].commands')" 1000 'commands to make it'
}

check_fio_across_kills() { # TRANSPORT
  local disk load
  start_daemon
  disk=$(tcmu-mem create d --size 16M --zoned 1M --zone-conventional 2 --zone-max-open 4 --via "$1")
  zone_fio "$disk" --loops "$(rounds 3 30)" &
  load=$!
  for _ in $(seq "$(rounds 2 15)"); do
    wait_until 30 has_written d
    kill_daemon
    start_daemon
    kill -0 "$load" 2>/dev/null || break
  done
  wait "$load"
}
has_written() { (($(tcmu-mem stats "$1" --json | jq '.[0].writes') > 0)) || ! kill -0 "$load" 2>/dev/null; } # NAME

# marks: long
test_fio_verifies_through_scsi_across_kills() { check_fio_across_kills loop; }

# marks: new long
test_fio_verifies_through_ublk_across_kills() { check_fio_across_kills ublk; }

check_btrfs() { # TRANSPORT [OPTION...]
  local disk round
  disk=$(tcmu-mem create d --size 256M --block-size 4096 --zoned 8M --cache volatile --via "$@")
  # A cut keeps whole physical blocks, and btrfs does not expect a write pointer within a tree node.
  mkfs.btrfs -q -m single -d single --nodesize 4096 "$disk"
  mkdir mnt
  head -c 1M /dev/urandom >data
  for round in $(seq "$(rounds 2 6)"); do
    mount "$disk" mnt
    cp data "mnt/kept$round"
    sync --file-system mnt
    tcmu-mem power-cut d --after $((3 * round)) --keep random --seed "$round"
    for _ in 1 2 3 4 5 6; do capture dd if=data of=mnt/doomed bs=128K oflag=direct,append conv=notrunc,fsync; done
    is_in_state d off
    umount mnt
    tcmu-mem power-on d
  done
  mount "$disk" mnt
  cp data mnt/after
  umount mnt
  btrfs check --check-data-csum "$disk"
  mount "$disk" mnt
  for round in after $(seq -f kept%g "$(rounds 2 6)"); do cmp data "mnt/$round"; done
}

# marks: long one-cpu timeout=300
test_btrfs_comes_through_power_cuts() { check_btrfs loop; }

# marks: new long one-cpu timeout=300
test_btrfs_comes_through_power_cuts_on_ublk() { check_btrfs ublk; }

# marks: long one-cpu timeout=300
test_btrfs_comes_through_power_cuts_with_a_short_capacity() { check_btrfs loop --zone-capacity 6M; }
