# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# stats, trace and doctor, and what bad input gets.

stat_of() { tcmu-mem stats d --json | jq -r ".[0] | $1"; } # FILTER

test_stats_count_what_was_done() {
  local disk metrics
  disk=$(tcmu-mem create d --size 16M)
  dd if=/dev/urandom of="$disk" bs=64k count=20 oflag=direct status=none
  blkdiscard --force --offset 8M --length 1M "$disk"
  assert_fails raw "$disk" '28 00 7fffffff 00 0001 00' -r 512
  assert_eq "$(stat_of '"\(.writes) \(.bytes_written) \(.bytes_discarded) \(.errors)"')" "20 $((20 << 16)) $((1 << 20)) 1"
  assert_ge "$(stat_of .used)" $((20 << 16))
  assert_matches "$(tcmu-mem stats)" $'WRITES.*\nd .* 20 +1\\.[23]M '
  metrics=$(tcmu-mem stats --prometheus)
  assert_matches "$metrics" 'commands_total\{[a-z]+="d",kind="write"\} 20'
  assert_eq "$(grep -Ev '^(# (HELP|TYPE) .*|[a-z_]+\{[^}]*\} [0-9.e+-]+)$' <<<"$metrics")" ''
  assert_contains "$(timeout 4 tcmu-mem stats --watch || true)" WRITES/s

  fio --name=deep --filename="$disk" --rw=randread --direct=1 --ioengine=libaio --iodepth=64 --io_size=8M \
    --iodepth_batch_submit=64 --iodepth_batch_complete_min=32 >/dev/null
  assert_eq "$(stat_of '.doorbells > 0 and .doorbells < .commands')" true
}

test_trace_records_commands_and_text_stays_text() {
  local disk tracer serial='a<b>&"c'
  disk=$(tcmu-mem create d --size 16M --serial "$serial")
  assert_eq "$(disk_field d serial)" "$serial"
  assert_contains "$(sg_vpd --page=sn "$disk")" "$serial"
  head -c 4096 /dev/urandom >block
  tcmu-mem trace d --seconds 4 --json --svg trace.svg >trace.json &
  tracer=$!
  while ! process_is_gone "$tracer"; do raw_send "$disk" '2a 00 00001000 00 0008 00' block 2>/dev/null; done
  wait "$tracer"
  assert_eq "$(jq -c '[.commands[] | select(.kind == "write") | [.lba, .bytes, .ok]] | unique' trace.json)" '[[4096,4096,true]]'
  assert_eq "$(jq -r '"\(.serial) \(.dropped)"' trace.json)" "$serial 0"
  assert_contains "$(xmllint --xpath 'string(/)' trace.svg)" "$serial"
  assert_refused '--svg' tcmu-mem trace d --seconds 100 --svg no/such/folder.svg
}

misused() { # PART ARGUMENT...
  assert_refused "$1" tcmu-mem "${@:2}"
  assert_eq "$status" 2 "the status of '${*:2}'"
}

# marks: one-cpu
test_bad_input_gets_one_line() {
  local name
  for name in '' .. a/b 'a b' $'a\nb' a@b é; do misused 'a name' create "$name" --size 1M; done
  misused 'at most' create "$(printf 'n%.0s' {1..300})" --size 1M
  misused ambiguous create d --size 1,5G
  misused 'not a size' create d --size big
  misused 'one block' create d --size 100
  misused 'the most is' create d --size 2P
  misused '512, 1024' create d --size 1M --block-size 520
  misused physical create d --size 1M --block-size 4096 --physical 512
  misused serial create d --size 1M --serial $'a\nb'
  misused duration create d --size 1M --timeout soon
  misused --size create d --sise 1M
  misused --size create d
  assert_nothing_left
  start_daemon
  assert_refused 'no disk named' tcmu-mem delete d
  assert_refused 'no disk named' tcmu-mem stats $'d\ne'
  assert_eq "$(blockdev --getsize64 "$(tcmu-mem create d --size 1P)")" $((1 << 50)) 'the largest disk'
}

# marks: one-cpu
test_doctor_says_how_to_add_the_bus_policy() {
  remove_runner_policy
  assert_contains "$(tcmu-mem doctor)" "tcmu-mem doctor --bus-policy | sudo tee /etc/dbus-1/system.d/$BUS_POLICY"
  tcmu-mem doctor --bus-policy >"/etc/dbus-1/system.d/$BUS_POLICY"
  start_daemon
  assert_eq "$(tcmu-mem doctor --json | jq -r '.[] | select(.check == "bus").status')" ok
  bus_name_is_owned
}

# marks: new
test_stats_count_each_request_of_every_ublk_queue() {
  local disk cpu before counts='[.reads, .bytes_read, .writes, .bytes_written, .errors] | join(" ")'
  disk=$(unwatched "$(tcmu-mem create d --size 4M --via ublk)")
  read -ra before <<<"$(stat_of "$counts")"
  # The first pass takes pages, and the second overwrites them on the fast path.
  for cpu in 0 1; do
    taskset --cpu-list "$cpu" dd if=/dev/urandom of="$disk" bs=8k count=50 oflag=direct status=none
    taskset --cpu-list "$cpu" dd if="$disk" of=/dev/null bs=4k count=130 iflag=direct status=none
  done
  assert_eq "$(stat_of "$counts")" "$((before[0] + 260)) $((before[1] + 260 * 4096)) 100 $((100 * 8192)) 0"
}
