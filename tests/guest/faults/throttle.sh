# shellcheck shell=bash disable=SC2016,SC2015 # eval expands it; either job may have ended
# Slow disks. How exact they are is for perf/ to show, so these tests only need a request to wait or not.

is_running() { kill -0 "$1" 2>/dev/null; } # PID

# marks: main one-cpu
test_a_throttle_holds_every_path_through_a_restart_until_it_is_off() {
  local paths path jobs=() job
  paths=("$(tcmu-mem create d --size 8M --timeout 10m)" "$(tcmu-mem attach d --via nbd)")
  tcmu-mem throttle d --latency 5m --on write
  tcmu-mem throttle d --iops 1000
  assert_eq "$(<"/sys/block/${paths[0]#/dev/}/device/timeout")" 600
  head -c 4096 /dev/urandom >data
  # NBD's write comes after the restart, since Linux would send it again only at its timeout.
  for path in "${paths[@]}"; do
    dd if=data of="$path" bs=4k seek=${#jobs[@]} oflag=direct status=none &
    jobs+=($!)
    sleep 1
    ((${#jobs[@]} > 1)) || { kill_daemon && wait_until 30 daemon_is_ready; }
  done
  assert_eq "$(tcmu-mem throttle d)" '--iops 1000 --latency 5m@write'
  assert_contains "$(tcmu-mem list)" throttled
  assert_contains "$(tcmu-mem trace d --seconds 0.1 --json)" 5m@write
  dd if="${paths[0]}" bs=4k count=2 iflag=direct status=none | cmp - <(head -c 8k /dev/zero)
  is_running "${jobs[0]}" && is_running "${jobs[1]}" || fail 'a write has not waited'
  assert_contains "$(tcmu-mem stats d)" 'd is throttled: --iops 1000'
  tcmu-mem throttle d --off
  for job in "${jobs[@]}"; do wait "$job"; done
  dd if="${paths[0]}" bs=4k count=2 iflag=direct status=none | cmp - <(cat data data)
  assert_refused 'longer --timeout' tcmu-mem throttle d --latency 10m
}

# marks: new one-cpu
test_a_filesystem_is_whole_on_an_overloaded_disk() {
  local via folder
  head -c 1M /dev/urandom >data
  for via in loop ublk; do
    folder=$(tcmu-mem create d --size 64M --fs ext4 --like ssd --via $via --timeout 10s)
    tcmu-mem throttle d --bandwidth 50K
    cp data "$folder/" && sync "$folder/data" &
    wait_until 30 eval '(($(tcmu-mem stats d --json | jq ".[0].over_limit") > 0))'
    sleep 10
    tcmu-mem throttle d --bandwidth none
    wait $!
    assert_eq "$(tcmu-mem stats d --json | jq '.[0] | .errors == 0 and .latency_us.max > 5e6')" true
    tcmu-mem power-cycle d
    cmp data "$folder/data"
    tcmu-mem delete d
  done
}

stall() { # DURATION
  local via jobs=() job
  head -c 4096 /dev/urandom >data
  assert_refused 'longer --timeout' tcmu-mem create d --size 8M --fault 'hang --for 10m'
  tcmu-mem create d --size 8M --timeout 15m
  for via in ublk nbd; do tcmu-mem attach d --via $via; done
  tcmu-mem fault add d hang --for "$1"
  for job in $(listed d '.paths[].device'); do
    dd if=data of="$job" bs=4k seek=${#jobs[@]} oflag=direct status=none &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job"; done
  assert_eq "$(tcmu-mem fault list d --json | jq length) $(tcmu-mem stats d --json | jq '.[0].errors')" '0 0'
  dd if="$(listed d .device)" bs=4k count=3 iflag=direct status=none | cmp - <(cat data data data)
}

# marks: new one-cpu
test_a_hang_clears_itself() { stall 5s; }

# marks: long 6.12 one-cpu timeout=200
test_a_stall_of_ten_minutes_fails_nothing() { stall 10m; }

# marks: one-cpu
test_the_manuals_slow_disk() {
  assert_contains "$(run_doc_block docs/speed.md 'A slow disk')" '--like hdd --iops 100 --bandwidth 10M --latency 5ms:200ms@flush'
  run_doc_block docs/speed.md 'A stall'
  assert_contains "$(tcmu-mem fault list stalls)" 'hang --on any --for 10m'
}
