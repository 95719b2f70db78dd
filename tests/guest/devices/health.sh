# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# SMART, as smartctl and smartd see it.

# marks: one-cpu
test_smartctl_and_smartd_report_what_health_sets() {
  local disk
  start_daemon
  disk=$(tcmu-mem create d --size 1M)
  smartctl -s off "$disk"
  assert_matches "$(smartctl -i "$disk")" 'SMART support is: +Disabled'
  smartctl -s on "$disk"
  smartctl -t short "$disk"
  output=$(smartctl -a "$disk")
  assert_contains "$output" 'SMART Health Status: OK'
  assert_matches "$output" '# 1 +Background short +Completed'

  tcmu-mem health d --temperature 51 --fail-self-test
  tcmu-mem health d --predict-failure
  smartctl -t long "$disk"
  kill_daemon
  start_daemon
  assert_eq "$(tcmu-mem health d --json | jq -c .)" '{"temperature":51,"predict_failure":true,"fail_self_test":true}'
  capture smartctl -a "$disk"
  assert_eq "$status" $((8 + 128)) 'failing, and with errors in its self-test log'
  assert_matches "$output" 'Current Drive Temperature: +51 C'
  assert_matches "$output" '# 1 +Background long +Failed in first segment.*# 2 +Background short +Completed'

  echo "$disk -d scsi -H -l selftest -W 0,0,50" >smartd.conf
  output=$(smartd --quit onecheck --configfile "$PWD/smartd.conf" --savestates - --attributelog -)
  assert_contains "$output" 'FAILURE PREDICTION THRESHOLD EXCEEDED'
  assert_contains "$output" 'reached critical limit'

  tcmu-mem health d --reset
  assert_contains "$(smartctl -a "$disk")" 'No Self-tests have been logged'
  tcmu-mem health d --temperature 70
  assert_sense 'TEMPERATURE EXCEEDED' smartctl -H "$disk"
}

# marks: one-cpu
test_smart_shows_what_the_faults_have_done() {
  local disk
  # It tells a device's type by its name.
  smartctl() { command smartctl --device scsi "$@"; }
  smart() { { smartctl --xall --json "$disk" || true; } | jq -c "$1"; } # FILTER
  start_daemon
  disk=$(unwatched "$(tcmu-mem create d --size 1M)")
  make_blocks data
  smartctl --xall "$disk" >/dev/null
  smartctl -S on "$disk"
  assert_lacks "$(smartctl -l error "$disk")" GLTSD
  tcmu-mem health d --power-on-hours 40000 --wear 93%

  tcmu-mem fault add d bad-sector --lba 100-102
  tcmu-mem fault add d error --on write --lba 7 --sense 01/18/00 --count 1
  assert_sense 'Medium Error' raw_read "$disk" 101
  assert_sense 'out of range' raw_read "$disk" 9999
  capture raw_write "$disk" 7 data
  raw_write "$disk" 100 data
  smartctl -t long "$disk"
  kill_daemon
  start_daemon
  capture smartctl --xall "$disk"
  assert_eq "$status" 128 'errors in its self-test log'
  assert_matches "$output" 'endurance indicator: 93%.*grown defect list: 1.*2 Pending Defects.* 0x65 .*Failed in second segment +- +40000 +101 '
  tcmu-mem fault add d error --on read --lba 50 --sense 03/11/00
  smartctl -t long "$disk"
  assert_matches "$(smartctl -l selftest "$disk" || true)" 'Failed in second segment +- +40000 +50 '
  # smartctl 7.3 cannot print a pending defect as JSON.
  tcmu-mem fault clear d
  assert_eq "$(smart '[.power_on_time.hours,
    (.scsi_error_counter_log | .read.total_uncorrected_errors, .write.total_uncorrected_errors, .write.total_errors_corrected)]')" \
    '[40000,1,0,1]'

  tcmu-mem fault clear d
  tcmu-mem health d --reset
  smartctl --xall "$disk" >/dev/null
  assert_eq "$(smart '[.power_on_time.hours, .scsi_grown_defect_list, .scsi_error_counter_log.read.total_uncorrected_errors]')" '[0,0,0]'
}

# marks: one-cpu
test_a_stopped_disk_is_not_ready_until_it_is_started() {
  local disk
  start_daemon
  disk=$(unwatched "$(tcmu-mem create d --size 1M --cache volatile)")
  make_blocks data
  raw_write "$disk" 1 data
  sg_start --readonly --stop "$disk"
  kill_daemon
  start_daemon
  assert_sense 'initializing command required' raw_read "$disk" 1
  assert_fails block_read "$disk" 1
  sg_start --readonly --start "$disk"
  sg_start --readonly --stop "$disk"
  tcmu-mem power-cut d
  tcmu-mem power-on d
  assert_block "$disk" 1 data
}
