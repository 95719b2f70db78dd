# shellcheck shell=bash
# perf/run as on a machine that has TCMU. Its figures are not judged here.

perf_run() { "$PROJECT/perf/run" --programs /usr/local/bin --out . --rounds 1 --seconds 0.1 "$@"; }

# marks: one-cpu long
test_benchmark_reports_and_leaves_nothing() {
  local tables
  tables=$(perf_run --subjects tcmu-mem,null --jobs qd1 --variant single 'serve=--batch 1')
  assert_matches "$tables" '\| qd1 +\| null +\| +[1-9][0-9,.]* \| +[0-9.]+x'
  assert_eq "$(jq '.series[] | select(.subject == "single").figures.commands_a_doorbell[0]' results.json)" 1
  assert_eq "$(xmllint --xpath 'count(//*[local-name() = "rect"])' chart.svg)" 4 'the background and three bars'
  assert_eq "$(perf_run --report results.json)" "$tables"
  assert_fails compgen -G "$LIO/core/user_*"
  assert_fails daemon_runs
  assert_lacks "$(</proc/mounts)" tcmu-mem-perf
}

# marks: one-cpu long timeout=400
test_the_native_benchmark_compares_with_its_peers_and_leaves_nothing() {
  local tables
  tables=$(perf_run server images --seconds 0.02)
  assert_matches "$tables" '4 KiB trims: nbdkit over tcmu-mem +\| +[0-9.]+x'
  assert_matches "$tables" 'zstd -d over tcmu-mem +\| +[0-9.]+x'
  assert_fails compgen -G '/dev/shm/tcmu-mem-perf-*'
  assert_fails pidof tcmu-mem nbdkit qemu-nbd
}

# marks: long one-cpu
test_benchmark_leaves_a_running_daemon_alone() {
  local disk
  disk=$(tcmu-mem create mine --size 8M)
  assert_fails perf_run --jobs qd1 --subjects tcmu-mem
  # shellcheck disable=SC2154 # assert_fails sets it
  assert_contains "$output" 'tcmu-mem is running'
  sg_turs "$disk"
}
