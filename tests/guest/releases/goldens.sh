# shellcheck shell=bash
# What a release printed, today's program prints too. It may print more.

# shellcheck source=tests/released/describe-disks.sh
source "$PROJECT/tests/released/describe-disks.sh"

assert_as_released() { # TOPIC
  local commit golden
  start_daemon
  "describe_$1" | LC_ALL=C sort -u >today
  while read -r commit; do
    golden=$PROJECT/tests/released/${commit:0:7}/$1
    [[ -s $golden ]] || fail "no $golden; run tests/released/record"
    LC_ALL=C comm -23 "$golden" today >lost
    [[ ! -s lost ]] || fail "since $commit: $(diff "$golden" today)"
  done <"$PROJECT/tests/released/commits"
}

# marks: one-cpu 6.12
test_json_fields_are_only_added() { assert_as_released json; }

# marks: one-cpu 6.12
test_a_seed_gives_the_faults_that_it_gave() { assert_as_released seeds; }

# marks: one-cpu
test_cfgstrings_mean_what_they_meant() { assert_as_released cfgstrings; }

# marks: one-cpu
test_exit_statuses_stay() { assert_as_released statuses; }
