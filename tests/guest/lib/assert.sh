# shellcheck shell=bash disable=SC2015 # either condition failing is a failure
# Assertions. Each ends the test with what it saw and where.

print_callers() {
  local i
  for ((i = 1; i < ${#FUNCNAME[@]} - 1; i++)); do
    [[ ${BASH_SOURCE[i]} != "${BASH_SOURCE[0]}" && ${BASH_SOURCE[i]} != */guest-test ]] || continue
    echo "  at ${BASH_SOURCE[i]#"$PROJECT"/}:${BASH_LINENO[i - 1]} (${FUNCNAME[i]})" >&2
  done
}

fail() { # MESSAGE
  echo "FAILED: $*" >&2
  print_callers
  exit 1
}

assert_eq() { [[ $1 == "$2" ]] || fail "${3:+$3: }got '$1', expected '$2'"; }                # ACTUAL EXPECTED [WHAT]
assert_ne() { [[ $1 != "$2" ]] || fail "${3:+$3: }got '$1', expected anything else"; }       # ACTUAL OTHER [WHAT]
assert_le() { [[ $1 =~ ^-?[0-9]+$ ]] && (($1 <= $2)) || fail "${3:+$3: }'$1' is over $2"; }  # NUMBER MOST [WHAT]
assert_ge() { [[ $1 =~ ^-?[0-9]+$ ]] && (($1 >= $2)) || fail "${3:+$3: }'$1' is under $2"; } # NUMBER LEAST [WHAT]
assert_contains() { [[ $1 == *"$2"* ]] || fail "no '$2' in: $1"; }                           # TEXT PART
assert_lacks() { [[ $1 != *"$2"* ]] || fail "unexpected '$2' in: $1"; }                      # TEXT PART
assert_matches() { [[ $1 =~ $2 ]] || fail "no match for /$2/ in: $1"; }                      # TEXT REGEX

# Runs a command that may fail, and sets $status and $output (both streams).
capture() { # COMMAND...
  status=0
  output=$("$@" 2>&1) || status=$?
}

# Use this in place of `! COMMAND`, which `set -e` ignores. Sets $status and $output.
assert_fails() { # COMMAND...
  capture "$@"
  ((status != 0)) || fail "'$*' succeeded: $output"
  ((status != 127)) || fail "'$*' did not run: $output"
}

# The command fails with one line that holds PART.
assert_refused() { # PART COMMAND...
  assert_fails "${@:2}"
  assert_contains "$output" "$1"
  [[ $output != *$'\n'* ]] || fail "more than one line: $output"
}

wait_until() { # SECONDS COMMAND...
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS <= deadline)) || fail "'${*:2}' was still false after $1 s"
    sleep 0.1
  done
}

# Stricter than the check after every test: no line of level warning or worse, but for the patterns
# given and what LIO and the SCSI layer say of any new disk.
assert_quiet_kernel() { # [ALLOWED-REGEX...]
  local IFS='|' log allowed
  # A busy host makes a guest's timer late.
  allowed=('db_root: cannot open' 'Rounding down aligned max_sectors' 'Power-on or device reset occurred' 'hrtimer: interrupt took' "$@")
  log=$(dmesg --level=emerg,alert,crit,err,warn)
  log=$(grep -Ev "${allowed[*]}" <<<"$log" || true)
  [[ -z $log ]] || fail "the kernel logged: $log"
}

# Prints the first number, or the second under --long.
rounds() { # USUAL LONG
  if ((LONG)); then echo "$2"; else echo "$1"; fi
}
