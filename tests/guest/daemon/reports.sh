# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# stats, trace and doctor.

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
