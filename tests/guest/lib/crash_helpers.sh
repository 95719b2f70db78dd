# shellcheck shell=bash
# Crash tests and their reports.

# Leaves the JSON report in $output.
crash_exits_with() { # STATUS OPTION...
  status=0
  output=$(tcmu-mem crash --json "${@:2}") || status=$?
  jq -c '{states, distinct, failed: (.failures | length), causes: (.causes | map([.class, .summary, .states]))}' <<<"$output"
  assert_eq "$status" "$1" 'the status'
}

# Stacks must be read right wherever a program is loaded, which in this guest is otherwise always the same place.
randomize_addresses() { echo "${1:-2}" >/proc/sys/kernel/randomize_va_space; } # [0]

reported() { jq -c "$1" <<<"$output"; } # FILTER

# One of the report's causes has this class and names this call.
assert_cause() { # CLASS CALL [FUNCTION]
  jq -e --arg class "$1" --arg call "$2" --arg function "${3:-}" 'any(.causes[]; (.class // "") == $class
    and (.culprit.call // "" | contains($call))
    and ($function == "" or (.culprit.stack[0] | .function == $function and .line > 0)))' <<<"$output" >/dev/null ||
    fail "no cause '$*' in: $(reported '.causes | map([.class, .culprit])')"
}

assert_crash_left_nothing() {
  assert_nothing_left
  assert_eq "$(compgen -G '/tmp/tcmu-mem-crash-*' || true)" ''
}
