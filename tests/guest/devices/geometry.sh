# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Geometry, provisioning and names, on each transport.

# Prints files of the device's folder in sysfs, on one line.
shown() { (cd "/sys/block/${1#/dev/}" && cat "${@:2}" | xargs); } # DEVICE FILE...

LIMITS=(--physical 4096 --io-min 16K --io-opt 64K --max-transfer 128K --discard-granularity 32K --discard-alignment 4K
  --discard-max 1M --write-same-max 2M)

assert_limits_hold() { # DEVICE
  assert_eq "$(shown "$1" queue/{physical_block_size,minimum_io_size,optimal_io_size,discard_granularity,discard_max_bytes,write_zeroes_max_bytes} discard_alignment)" \
    '4096 16384 65536 32768 1048576 2097152 4096'
  assert_le "$(shown "$1" queue/max_sectors_kb)" 128
  # Linux cuts each of these to the limits, and the disk would refuse a piece that it had not.
  head -c 8M /dev/urandom >data
  dd if=data of="$1" bs=4M oflag=direct status=none
  cmp -n 8M data "$1"
  blkdiscard --force --length 4M "$1"
  blkdiscard --force --zeroout --offset 4M --length 4M "$1"
  cmp -n 8M /dev/zero "$1"
}

# marks: one-cpu
test_scsi_states_and_enforces_its_limits() {
  local disk
  disk=$(tcmu-mem create d --size 16M "${LIMITS[@]}")
  assert_limits_hold "$disk"
  raw_read "$disk" 0 256
  assert_sense 'Invalid field in cdb' raw_read "$disk" 0 257
  sg_unmap --force --lba 0 --num 2048 "$disk"
  assert_sense 'Invalid field in parameter list' sg_unmap --verbose --force --lba 0,4096 --num 2048,1 "$disk"
  assert_sense 'Invalid field in cdb' sg_write_same --verbose --16 --lba 0 --num 4097 "$disk"

  kill_daemon
  wait_until 30 daemon_is_ready
  assert_sense 'Invalid field in cdb' raw_read "$disk" 0 257
  assert_eq "$(shown "$(tcmu-mem clone d e --io-opt 32K)" queue/{minimum_io_size,optimal_io_size})" '16384 32768'

  disk=$(tcmu-mem create f --size 16M --physical 4096 --lowest-aligned 7 --max-transfer none --io-opt none)
  assert_eq "$(shown "$disk" alignment_offset queue/optimal_io_size)" '3584 0'
  assert_contains "$(sg_vpd --page bl "$disk")" 'Maximum transfer length: 0 blocks'
  assert_matches "$(echo , | sfdisk --no-act "$disk")" "${disk}1 +7 "
}

# marks: long one-cpu
test_each_way_to_discard_frees_memory() {
  local disk way mode
  for way in unmap:unmap write-same-16,write-same-10:writesame_16 write-same-10:writesame_10 none:full; do
    disk=$(tcmu-mem create d --size 4M --discard "${way%:*}")
    mode=$(cat "/sys/block/${disk#/dev/}"/device/scsi_disk/*/provisioning_mode)
    assert_eq "$mode" "${way#*:}"
    dd if=/dev/urandom of="$disk" bs=1M count=4 oflag=direct status=none
    if [[ $mode == full ]]; then
      assert_sense 'not supported' blkdiscard --force "$disk"
      assert_sense 'UNMAP not supported' sg_unmap --force --lba 0 --num 8 "$disk"
    else
      blkdiscard --force "$disk"
      assert_eq "$(listed d .used)" 0
    fi
    tcmu-mem delete d
  done
}

# marks: new one-cpu
test_ublk_shows_the_same_or_refuses() {
  assert_limits_hold "$(tcmu-mem create d --size 16M "${LIMITS[@]}" --via ublk)"
  assert_eq "$(shown "$(tcmu-mem create e --size 1M --discard none --via ublk)" queue/discard_max_bytes)" 0
  tcmu-mem create f --size 1M --physical 4096 --lowest-aligned 1 --paths 0
  assert_refused 'ublk cannot show lowest-aligned' tcmu-mem attach f --via ublk
}

# marks: one-cpu
test_nbd_shows_the_same_or_refuses() {
  local disk url
  disk=$(tcmu-mem create d --size 16M --physical 8K --max-transfer 64K --discard none --via nbd 2>warning)
  assert_contains "$(<warning)" 'cannot show physical'
  assert_eq "$(shown "$disk" queue/{max_sectors_kb,discard_max_bytes})" '64 0'
  url=$(tcmu-mem attach d --via nbd --listen ./d.sock)
  assert_eq "$(nbdinfo --json "$url" | jq -c '.exports[0] | [.block_size_preferred, .block_size_maximum, .can_trim]')" '[8192,65536,false]'
  qemu-io -f raw -c 'write -P 7 0 1M' -c 'read -P 7 0 1M' "$url"
  cmp -n 1M "$disk" <(repeat_byte 07 1M)
  assert_refused 'cannot show io-opt' tcmu-mem create e --size 1M --io-opt 64K --via nbd
}

# marks: long one-cpu
test_names_may_be_blank_or_padded() {
  local disk
  disk=$(tcmu-mem create d --size 1M --vendor '' --product ' two  words ' --revision 0191 --serial '  ')
  raw_ask "$disk" '12 00 00 0024 00' 36
  assert_eq "$(tail -c 28 reply)" '         two  words     0191'
  raw_ask "$disk" '12 01 80 0024 00' 36
  assert_eq "$(hex_of reply)" 008000022020
  tcmu-mem create e --size 1M --serial '  ' --paths 0
  assert_ne "$(listed d .wwid)" "$(listed e .wwid)"
}

# marks: long one-cpu
test_targetcli_makes_every_kind() {
  start_daemon
  targetcli_do '/backstores/user:mem create name=z size=8M cfgstring=zoned=1M;zone-conventional=1' \
    '/backstores/user:mem create name=r size=8M cfgstring=removable;discard=unmap+write-same-10'
  assert_eq "$(shown "$(tcmu-mem attach z)" queue/{zoned,nr_zones})" 'host-managed 8'
  assert_eq "$(shown "$(tcmu-mem attach r)" removable)" 1
}
