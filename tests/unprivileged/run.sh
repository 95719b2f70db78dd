# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# `run`, when its daemon dies under it.

test_run_makes_its_disks_again_with_the_next_daemon() {
  local job
  tcmu-mem create other --size 1M --paths 0
  tcmu-mem run --size 1M --count 200 --paths 0 -- tcmu-mem list --json >disks.json &
  job=$!
  until (($(tcmu-mem list | wc -l) > 3)); do :; done
  kill -STOP "$(<tcmu-mem/lock)"
  [[ ! -s disks.json ]] || fail 'the disks were made too soon'
  crash_daemon
  wait "$job"
  assert_eq "$(jq 'map(select(.state == "ready")) | length' disks.json)" 201
  assert_eq "$(tcmu-mem list --json | jq -r '.[].name')" other
}
