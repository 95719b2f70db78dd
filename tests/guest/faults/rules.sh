# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# A rule strikes the commands that it names, as often as it says, and alike on every transport.

# Makes the disk `d` from the file `old`, and sets $devices to its SCSI, ublk and NBD paths.
create_on_every_transport() {
  head -c 1M /dev/urandom >old
  devices=("$(unwatched "$(tcmu-mem create d --from old)")" "$(unwatched "$(tcmu-mem attach d --via ublk)")"
    "$(unwatched "$(tcmu-mem attach d --via nbd)")")
}

# marks: one-cpu new
test_a_sense_that_is_no_failure_completes_the_command() {
  local index
  create_on_every_transport
  make_blocks new
  tcmu-mem fault add d error --sense 01/18/00
  for index in 0 1 2; do
    block_write "${devices[index]}" "$index" new
    assert_block "${devices[index]}" "$index" new
  done
  assert_eq "$(hits_of d 1)" 6
  capture raw_read "${devices[0]}" 0
  assert_contains "$output" 'Recovered Error'

  tcmu-mem fault clear d
  tcmu-mem fault add d error --on write --sense 00/00/00
  capture raw_write "${devices[0]}" 10 new
  assert_contains "$output" 'Check Condition'
  block_write "${devices[1]}" 11 new
  block_read "${devices[0]}" 10 2
  cmp reply <(cat new new)

  # Linux fails a request that ends COMPLETED, so it must not land.
  tcmu-mem fault clear d
  block_write "${devices[0]}" 12 zeros
  tcmu-mem fault add d error --on write --sense 0f/00/00
  for index in 0 1 2; do assert_fails block_write "${devices[index]}" 12 new; done
  assert_block "${devices[0]}" 12 zeros
}

# Runs the command on the next 16 KiB of each path, and prints what came of it.
outcomes() { # COMMAND...
  local device results=() result
  for device in "${devices[@]}"; do
    offset=$((offset + 16384)) result=succeeds
    "$@" --offset "$offset" --length 16K "$device" 2>/dev/null || result=fails
    block_read "${devices[0]}" $((offset / 512)) 32
    if cmp -s -n 16K -i "0:$offset" reply old; then result+=,kept; else result+=,zeroed && cmp -n 16K reply /dev/zero; fi
    results+=("$result")
  done
  echo "${results[*]}"
}

assert_outcome() { # OUTCOME COMMAND...
  outcomes "${@:2}" >seen
  assert_eq "$(<seen)" "$1 $1 $1" "'${*:2}' on loop, ublk and nbd"
}

# marks: long one-cpu new
test_zeroing_and_discards_meet_rules_alike_on_every_transport() {
  local offset=0 first
  create_on_every_transport
  tcmu-mem fault add d lost-write
  assert_outcome succeeds,kept blkdiscard --force --zeroout
  assert_outcome succeeds,zeroed blkdiscard --force
  outcomes fallocate --punch-hole >seen
  read -r first _ <seen
  assert_eq "$(<seen)" "$first $first $first" 'punching a hole on loop, ublk and nbd'

  tcmu-mem fault clear d
  tcmu-mem fault add d error --on write --lba 1024-2047
  assert_outcome succeeds,zeroed blkdiscard --force
  offset=$((1024 * 512))
  assert_outcome fails,kept blkdiscard --force
  assert_outcome fails,kept blkdiscard --force --zeroout
}

# marks: one-cpu
test_lba_matches_the_blocks_of_a_parameter_list() {
  local disk
  head -c 1M /dev/urandom >old
  disk=$(unwatched "$(tcmu-mem create d --from old)")
  copy_list "$disk" 96 496 8 >from-100
  copy_list "$disk" 496 96 8 >to-100

  tcmu-mem fault add d error --on write --lba 100
  assert_sense 'Internal target failure' raw_copy "$disk" to-100
  unhex 0026 0020 00000000 0000000000000008 00000008 00000000 0000000000000060 00000008 00000000 >list
  assert_sense 'Internal target failure' raw_send "$disk" '42 00 00000000 00 0028 00' list
  block_read "$disk" 96 8
  cmp -n 4K -i 0:48K reply old
  # These ranges lie on both sides of the block.
  unhex 0026 0020 00000000 0000000000000008 00000008 00000000 00000000000000c8 00000008 00000000 >list
  raw_send "$disk" '42 00 00000000 00 0028 00' list
  raw_copy "$disk" from-100

  tcmu-mem fault clear d
  tcmu-mem fault add d error --on read --lba 100
  assert_sense 'Internal target failure' raw_copy "$disk" from-100
  raw_copy "$disk" to-100
}

# marks: one-cpu
test_an_invalid_command_is_refused_before_a_rule_sees_it() {
  local disk
  disk=$(unwatched "$(tcmu-mem create d --size 1M --read-only)")
  make_blocks new
  tcmu-mem fault add d error --count 1
  assert_sense 'out of range' raw_read "$disk" 2047 2
  assert_sense 'Invalid field in cdb' raw_ask "$disk" '28 e0 00000000 00 0001 00' 512
  assert_sense 'Write protected' raw_write "$disk" 0 new
  assert_eq "$(tcmu-mem fault list d --json | jq -c '.[] | [.seen, .hits]')" '[0,0]'
  assert_sense 'Internal target failure' raw_read "$disk" 0
}

# Each rule's last hit is a chance for two queues to take it both.
# marks: new
test_a_count_is_exact_across_ublk_queues() {
  local disk rules=() round
  for ((round = 0; round < 100; round++)); do rules+=(--fault "error --after $((2000 + round * 40)) --count 3"); done
  disk=$(unwatched "$(tcmu-mem create d --size 4M --via ublk "${rules[@]}")")
  fio --name=race --filename="$disk" --thread --numjobs=2 --cpus_allowed=0,1 --cpus_allowed_policy=split --rw=randread \
    --direct=1 --ioengine=libaio --iodepth=32 --loops=4 --continue_on_error=all --error_dump=0 --group_reporting \
    --output-format=json --output=race.json
  assert_eq "$(tcmu-mem fault list d --json | jq -c 'map(.hits) | unique')" '[3]'
  assert_eq "$(sed -n '/^{/,$p' race.json | jq '.jobs[0].total_err')" 300 'failed reads'
}
