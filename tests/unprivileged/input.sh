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

test_words_are_taken_as_people_type_them() {
  local url
  url=$(tcmu-mem create d --size 8M --via NBD --listen d.sock --cache Volatile --fault 'ERROR --on Flush')
  tcmu-mem fault add d Bad-Sector --on WRITE --lba 0x1000-0X100F
  assert_eq "$(tcmu-mem fault list d --json | jq -r '.[].rule')" $'error --on flush\nbad-sector --on write --lba 4096-4111'
  tcmu-mem fault clear d
  tcmu-mem snapshot d@tag
  io "$url" 'write 0 4K'
  tcmu-mem rollback d@tag
  io "$url" 'read -P 0 0 4K'
  assert_refused 'NAME@TAG or NAME TAG' tcmu-mem rollback d
}

assert_kind() { # STATUS KIND ARGUMENT...
  local code=0
  tcmu-mem "${@:3}" --json >out 2>error || code=$?
  assert_eq "$code $(jq -r '"\(.kind) \(.message | type)"' error)$(<out)" "$1 $2 string" "$(<error)"
}

test_with_json_an_error_has_a_kind() {
  assert_kind 1 no-daemon list
  tcmu-mem create d --size 1M --paths 0
  assert_kind 1 already-exists create d --size 1M --paths 0
  assert_kind 1 not-found delete absent
  assert_kind 1 not-found create e --from $'absent"\n'
  assert_kind 1 permission-denied attach d
  assert_kind 2 invalid create e --size lots
  assert_kind 2 invalid fault add d delay
  echo LZIP >image
  assert_kind 1 unsupported create e --from image
  assert_kind 3 permission-denied crash --run true --check true
  # That flag is the command's.
  assert_refused 'needs root' tcmu-mem run --size 1M true --json
  assert_matches "$output" '^tcmu-mem: '
}

test_the_manual_pages_have_the_usual_sections() {
  tcmu-mem manual .
  assert_eq "$(sed -n 's/^\.SH //p' tcmu-mem.1 | xargs)" \
    'NAME SYNOPSIS DESCRIPTION OPTIONS SUBCOMMANDS VERSION EXAMPLES VALUES ENVIRONMENT EXIT STATUS JSON ERRORS'
  assert_contains "$(sed -n 's/^\.SH //p' tcmu-mem-crash.1 | xargs)" 'OPTIONS DISK OPTIONS EXAMPLES ENVIRONMENT EXIT STATUS THE CHECK IS CHECKED'
  assert_eq "$(grep -l EXTRA ./*.1 || true)" ''
}
