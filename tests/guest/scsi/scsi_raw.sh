# shellcheck shell=bash disable=SC2154 # the assertions set $output
# Single commands at the edges, through sg_raw.

# marks: main
test_no_reply_holds_bytes_of_earlier_writes() {
  local disk allocation
  disk=$(tcmu-mem create d --size 16M)
  repeat_byte a5 4M >secret
  for allocation in 1000 0024 0000; do
    dd if=secret of="$disk" bs=1M oflag=direct status=none
    raw_ask "$disk" "12 00 00 $allocation 00" 4096
    assert_eq "$(tr -cd '\245' <reply | wc -c)" 0 "written bytes in the reply, at allocation length $allocation"
    [[ $allocation == 0000 ]] || assert_eq "$(stat -c %s reply)" $((0x$allocation < 96 ? 0x$allocation : 96))
  done
  # A READ that is shorter than its buffer, of a hole.
  dd if=secret of="$disk" bs=1M oflag=direct status=none
  raw_ask "$disk" '28 00 00004000 00 0001 00' 65536
  cmp reply <(head -c 512 /dev/zero)
}

# marks: one-cpu
test_mode_sense_may_ask_for_the_header_alone() {
  local disk
  disk=$(tcmu-mem create d --size 16M)
  raw_ask "$disk" '1a 00 3f 00 04 00' 4
  assert_eq "$(hex_of reply)" 43001008
}

# marks: one-cpu
test_a_read_that_wraps_is_out_of_range() {
  local disk
  disk=$(tcmu-mem create d --size 16M)
  assert_sense 'Logical block address out of range' raw_ask "$disk" '88 00 ffffffffffffffff 00000002 00 00' 1024
}

# marks: one-cpu
test_buffers_of_the_wrong_size_harm_nothing() {
  local disk before
  disk=$(tcmu-mem create d --size 1M)
  head -c 1M /dev/urandom >data
  dd if=data of="$disk" bs=1M oflag=direct status=none
  before=$(disk_sum "$disk")

  raw_ask "$disk" '28 00 00000000 00 0080 00' 512
  cmp reply <(head -c 512 data)
  repeat_byte 11 1000 >short
  assert_sense 'Invalid field in cdb' raw_send "$disk" '2a 00 00000000 00 0080 00' short
  assert_sense 'Invalid field in cdb' raw "$disk" '2a 00 00000000 00 0001 00'
  assert_eq "$(disk_sum "$disk")" "$before"
}

# marks: one-cpu
test_a_vendor_opcode_is_refused_at_once_and_quietly() {
  local disk cdb lines
  start_daemon
  disk=$(tcmu-mem create d --size 16M)
  lines=$(wc -l </tmp/daemon.log)
  for cdb in 'c0 00 00000000 00 0000 00' 'ff 00 00000000 00 0000 00' '02 00000000 00'; do
    assert_sense 'Invalid command operation code' raw "$disk" "$cdb" --timeout=5
  done
  assert_eq "$(wc -l </tmp/daemon.log)" "$lines" "lines in the daemon's log"
}

# marks: one-cpu
test_a_3_tib_disk_knows_its_size_and_keeps_its_far_end() {
  local disk
  disk=$(tcmu-mem create d --size 3T)
  raw_ask "$disk" '25 00 00000000 0000 00 00' 8
  assert_eq "$(hex_of reply)" ffffffff00000200
  raw_ask "$disk" '9e 10 0000000000000000 0000000c 00 00' 12
  assert_eq "$(hex_of reply)" 000000017fffffff00000200

  head -c 512 /dev/urandom >block
  raw_send "$disk" '8a 00 000000017fffffff 00000001 00 00' block
  raw_ask "$disk" '88 00 000000017fffffff 00000001 00 00' 512
  cmp reply block
  raw_ask "$disk" '88 00 000000007fffffff 00000001 00 00' 512
  cmp reply <(head -c 512 /dev/zero)

  # No command may run for long: this one asks for terabytes of a pattern.
  assert_sense 'Invalid field in cdb' raw_send "$disk" '93 00 0000000000000000 00000000 00 00' block
  unhex 0016 0010 00000000 0000000080000001 ffffffff 00000000 >list
  raw_send "$disk" '42 00 00000000 00 0018 00' list
  raw_ask "$disk" '88 00 000000017fffffff 00000001 00 00' 512
  cmp reply <(head -c 512 /dev/zero)
}

# marks: one-cpu
test_a_disk_of_4096_byte_blocks_works() {
  local disk
  disk=$(tcmu-mem create d --size 16M --block-size 4096)
  raw_ask "$disk" '25 00 00000000 0000 00 00' 8
  assert_eq "$(hex_of reply)" 00000fff00001000
  head -c 8192 /dev/urandom >blocks
  raw_send "$disk" '2a 00 00000ffe 00 0002 00' blocks
  cmp blocks <(dd if="$disk" bs=4096 skip=4094 iflag=direct status=none)
  fio_verify "$disk" 2M
}

# The copy moves 4 MiB down by a page. A copy cut in half and then sent again would move one part twice.
# marks: long
test_a_kill_never_tears_an_overlapping_copy() {
  local disk copier round
  start_daemon
  disk=$(tcmu-mem create d --size 8M)
  seq -f '%4095g' 0 1024 | dd of="$disk" bs=1M iflag=fullblock oflag=direct status=none
  copy_list "$disk" 8 0 8192 >list
  while [[ ! -e stop ]]; do raw_copy "$disk" list &>/dev/null || true; done &
  copier=$!
  for ((round = 0; round < $(rounds 5 25); round++)); do
    sleep "0.$((RANDOM % 3 + 1))$((RANDOM % 10))"
    kill_daemon
    start_daemon
  done
  touch stop
  wait "$copier"
  dd if="$disk" bs=4096 count=1025 iflag=direct status=none | awk '
    NR == 1 { moved = $1 }
    $1 != (moved + NR - 1 < 1024 ? moved + NR - 1 : 1024) { print "page", NR - 1, "holds", $1; torn = 1 }
    END { print moved, "copies"; exit torn || moved == 0 || NR != 1025 }'
}
