# shellcheck shell=bash
# libiscsi's tests. Each pass has a list of the tests that may be other than clean, with the reasons.

CONFORMANCE=$PROJECT/tests/conformance

run_pass() { # EXCEPTIONS RUN-SUITES-ARGUMENT...
  "$CONFORMANCE/run-suites" "${@:2}" >"$1.log"
  "$CONFORMANCE/score" --exceptions "$CONFORMANCE/$1.exceptions" <"$1.log"
}

# marks: one-cpu timeout=300
test_the_common_commands() {
  local url suites='SCSI.(Inquiry|ModeSense6|ReadCapacity1[06]|ReportSupportedOpcodes|Unmap|Read10|Write16)'
  url=$(tcmu-mem create d --size 16M --physical 4096 --via iscsi)
  "$CONFORMANCE/run-suites" "$suites" "$url" | "$CONFORMANCE/score" --exceptions /dev/null
}

# marks: long one-cpu timeout=900
test_every_suite() {
  local url
  url=$(tcmu-mem create d --size 256M --physical 4096 --via iscsi)
  run_pass default all "$url"
}

# marks: long one-cpu timeout=300
test_allow_erase() {
  local url
  url=$(tcmu-mem create d --size 64M --physical 4096 --allow-erase --via iscsi)
  run_pass allow-erase 'SCSI.(Sanitize|WriteSame16)' --allow-sanitize "$url"
}

# marks: long timeout=300
test_two_paths() {
  local first second
  first=$(tcmu-mem create d --size 16M --via iscsi)
  second=$(tcmu-mem attach d --via iscsi)
  run_pass two-paths SCSI.MultipathIO "$first" "$second"
}

# marks: one-cpu
test_read_only() {
  local url
  url=$(tcmu-mem create d --size 16M --read-only --via iscsi)
  run_pass read-only SCSI.ReadOnly "$url"
}

# marks: one-cpu timeout=300
test_removable() {
  local url
  url=$(tcmu-mem create d --size 16M --removable --via iscsi)
  run_pass removable 'SCSI.(NoMedia|PreventAllow|StartStopUnit)' "$url"
}

# marks: ci one-cpu timeout=300
test_at_least_200_tests_are_clean_on_some_disk() {
  local pass summary
  for pass in every_suite allow_erase two_paths read_only removable; do
    "test_$pass"
    tcmu-mem delete --force d
  done
  summary=$("$CONFORMANCE/score" --list ./*.log)
  echo "$summary"
  assert_matches "$summary" '([0-9]+) clean, [0-9]+ failed, [0-9]+ skipped of 225$'
  assert_ge "${BASH_REMATCH[1]}" 200
}

# marks: one-cpu
test_the_scorer_sees_skips_failures_and_missing_tests() {
  cat >log <<'LOG'
Planned: S.Crashed
Suite: S
  Test: Clean ...passed    [SKIPPED] said by the clean-up, after the verdict
  Test: Skipped ...    [SKIPPED] not implemented
passed
  Test: Failed ...    [FAILED] wrong sense
FAILED
LOG
  assert_eq "$("$CONFORMANCE/score" <log)" '1 clean, 2 failed, 1 skipped of 4'
  printf 'Suite: S\n  Test: Failed ...passed\n  Test: Clean ...FAILED\n' >other
  assert_eq "$("$CONFORMANCE/score" log other)" '2 clean, 1 failed, 1 skipped of 4'
  printf '%s\n' 'S.Skipped skipped why' 'S.*ed failed why' >right
  "$CONFORMANCE/score" --exceptions right <log
  for change in 1d 2d '1s/ skipped/ failed/' '1i S.Clean skipped why' '1i S.Gone failed why'; do
    sed "$change" right >wrong
    assert_fails "$CONFORMANCE/score" --exceptions wrong <log
  done
}
