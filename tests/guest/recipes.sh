# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Runs the blocks of docs/recipes.md as they are written.

recipe() { # HEADING [BLOCK-NUMBER]
  local block
  block=$(awk -v heading="## $1" -v wanted="${2:-1}" '
    /^## / { under = $0 == heading }
    under && /^```/ { inside = !inside; number += inside; next }
    under && inside && number == wanted' "$PROJECT/docs/recipes.md")
  assert_ne "$block" '' "the recipe '$1'"
  sh -ec "$block"
}

# marks: one-cpu
test_ci_job() {
  # shellcheck disable=SC2016 # the script expands it
  printf '#!/bin/sh\nfindmnt --noheadings --output FSTYPE,SIZE "$1"\nexit 3\n' >my-tests
  chmod +x my-tests
  capture recipe 'A CI job'
  assert_eq "$status" 3 "$output"
  assert_matches "$output" 'xfs +(99\.9|100)G'
  assert_nothing_left
}

# marks: long
test_multipath_failover() {
  modprobe -a dm-multipath dm-service-time
  assert_matches "$(recipe 'Multipath failover')" 'err= 0.*io=48.0MiB'
  assert_nothing_left
}

# marks: long timeout=240
test_qemu_guest() {
  # A boot sector that sends "~~" to the serial port and powers off.
  unhex baf803 b07e ee ee ba0406 b80020 ef f4 >guest.img
  truncate -s 510 guest.img
  unhex 55aa >>guest.img
  truncate -s 8M guest.img
  assert_contains "$(recipe 'A QEMU guest')" '~~'
  assert_nothing_left
}

# marks: long timeout=240
test_striping_over_iscsi() {
  local sum name heading='One volume from the memory of several machines'
  export client=iqn.2000-01.org.example:guest
  name=one address=127.0.0.2 recipe "$heading" 1
  name=two address=127.0.0.3 recipe "$heading" 1
  modprobe -a iscsi_tcp dm-mod
  iscsid
  servers='127.0.0.2 127.0.0.3' recipe "$heading" 2
  sum=$(scribble /dev/memory/striped 4)
  assert_eq "$(disk_sum /dev/memory/striped 4)" "$sum"
  for name in one two; do assert_ge "$(disk_field "$name" used)" $((2 << 20)) "bytes on $name"; done
}
