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
