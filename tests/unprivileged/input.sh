# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# What bad input gets.

misused() { # PART ARGUMENT...
  assert_refused "$1" tcmu-mem "${@:2}"
  assert_eq "$status" 2 "the status of '${*:2}'"
}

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
  assert_refused 'no daemon' tcmu-mem list
  start_daemon
  assert_refused 'no disk named' tcmu-mem delete d
  assert_refused 'no disk named' tcmu-mem stats $'d\ne'
}

# Leaves standard error in $output.
succeeds() { output=$(tcmu-mem "$@" 2>&1 >/dev/null) || fail "'$*' failed: $output"; } # ARGUMENT...

test_what_can_have_no_effect_says_so() {
  tcmu-mem create plain --size 1M --paths 0
  tcmu-mem create cached --size 1M --paths 0 --cache volatile
  succeeds fault add plain error --on flush
  assert_contains "$output" never
  succeeds fault add plain error --chance 0
  assert_contains "$output" 'never strikes'
  succeeds run --size 1M --paths 0 --fault 'error --on flush' -- true
  assert_contains "$output" never
  succeeds fault add cached error --on flush
  assert_eq "$output" ''

  succeeds power-cut cached --after 9 --seed 1
  assert_contains "$output" 'no effect'
  succeeds power-cut cached --seed 1 --keep random
  assert_eq "$output" ''
}
