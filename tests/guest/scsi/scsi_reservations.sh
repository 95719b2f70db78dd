# shellcheck shell=bash disable=SC2154 # the assertions set $output
# Two initiators on one disk.

WRITE_EXCLUSIVE_REGISTRANTS_ONLY=5

register() { sg_persist --no-inquiry --out --register --param-sark "$2" "$1"; } # DEVICE KEY

# Takes the reservation, and the registration, from the holder of VICTIM. Over tcm_loop this
# deadlocks the kernel.
preempt() { # DEVICE KEY VICTIM
  sg_persist --no-inquiry --out --preempt-abort --param-rk "$2" --param-sark "$3" \
    --prout-type "$WRITE_EXCLUSIVE_REGISTRANTS_ONLY" "$1"
}

write_first_block() { raw_send "$1" '2a 00 00000000 00 0001 00' block; } # DEVICE

reserve() { # DEVICE KEY
  register "$1" "$2"
  sg_persist --no-inquiry --out --reserve --param-rk "$2" --prout-type "$WRITE_EXCLUSIVE_REGISTRANTS_ONLY" "$1"
}

# marks: one-cpu
test_two_initiators_fence_each_other() {
  local first second
  start_daemon
  first=$(iscsi_login "$(tcmu-mem create d --size 1M --via iscsi)")
  second=$(iscsi_login "$(tcmu-mem attach d --via iscsi)")
  repeat_byte 11 512 >block
  reserve "$first" 0xa
  write_first_block "$first"
  assert_sense 'Reservation Conflict' write_first_block "$second"

  register "$second" 0xb
  preempt "$second" 0xb 0xa
  clear_attentions "$first"
  write_first_block "$second"
  assert_sense 'Reservation Conflict' write_first_block "$first"

  kill_daemon
  start_daemon
  assert_contains "$(sg_persist --in --read-reservation "$first")" 'Key=0xb'
  assert_sense 'Reservation Conflict' write_first_block "$first"
}

# marks: long one-cpu
test_no_command_from_a_fenced_initiator_changes_the_disk() {
  local first second before cdb
  first=$(tcmu-mem create d --size 1M)
  second=$(tcmu-mem attach d)
  dd if=/dev/urandom of="$first" bs=1M count=1 oflag=direct status=none
  repeat_byte 11 512 >block
  reserve "$first" 0xa
  before=$(disk_sum "$first" && sg_modes -a "$first")
  for cdb in '04 00 00 0000 00' '04 10 00 0000 00' '0a 000000 01 00' '15 10 0000 10 00' '1b 00 00 00 00 00' \
    '2a 00 00000000 00 0001 00' '2e 00 00000000 00 0001 00' '41 08 00000000 00 0008 00' '42 00 00000000 00 0018 00' \
    '48 01 0000000000 0008 00' '48 02 0000000000 0000 00' '55 10 0000000000 0014 00' \
    '83 00 0000000000000000 0000004c 00 00' {89,8a,8b,8e,93,9c}' 00 0000000000000000 00000001 00 00' \
    '93 09 0000000000000000 00000000 00 00' {aa,ae}' 00 00000000 00000001 00 00'; do
    # With data LIO refuses it. Without, it reaches the disk.
    assert_sense 'Reservation Conflict' raw_send "$second" "$cdb" block
    capture raw "$second" "$cdb"
    [[ $cdb == 1b* ]] || assert_contains "$output" 'Illegal Request'
  done
  sg_turs "$first"
  assert_eq "$(disk_sum "$first" && sg_modes -a "$first")" "$before"
}

# marks: long one-cpu
test_reservations_work_on_a_disk_made_with_targetcli() {
  local disk
  start_daemon
  "$PROJECT/targetcli-scripts/create-backstore" d 16M
  disk=$("$PROJECT/targetcli-scripts/attach-loop" d)
  sg_persist --no-inquiry --out --register --param-sark 0xa --param-aptpl "$disk"
  assert_contains "$(sg_persist --in --read-keys "$disk")" 0xa
}
