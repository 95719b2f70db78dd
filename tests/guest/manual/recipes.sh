# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; scripts expand their own
# Runs the blocks of docs/recipes.md as they are written.

recipe() { run_doc_block docs/recipes.md "$@"; } # HEADING [BLOCK-NUMBER]

# marks: long one-cpu
test_shell_fixture() {
  { doc_block docs/recipes.md 'A shell fixture' && echo 'with_clean_disk sh -c "ls mnt; exit 3"'; } >tests.sh
  capture sh -e tests.sh
  assert_eq "$status $output" '3 lost+found'
  assert_nothing_left
}

# marks: one-cpu
test_ci_job() {
  write_my_tests 'findmnt --noheadings --output FSTYPE,SIZE "$1"; exit 3'
  capture recipe 'A CI job'
  assert_eq "$status" 3 "$output"
  assert_matches "$output" 'xfs +(99\.9|100)G'
  assert_nothing_left
}

# Gives podman an image of the guest's own programs.
import_image() { # NAME PROGRAM...
  local programs
  mapfile -t programs < <(type -P "${@:2}")
  mkdir -p root/{mnt,tmp,usr/{bin,sbin,lib,lib64}}
  cp -a /{bin,sbin,lib,lib64} root/
  { printf '%s\n' "${programs[@]}" && { ldd "${programs[@]}" || true; } | grep -o '/lib[^ ]* '; } |
    sed 's|^/lib|/usr/lib|' | sort -u | xargs cp --parents -t root
  tar -cC root . | podman import --quiet - "$1"
}

# marks: long spoils timeout=240
test_ci_job_in_a_container() {
  local disk sum job ending
  export image=localhost/ci
  import_image "$image" tcmu-mem sh modprobe mkfs.xfs mount findmnt head cmp sleep sync
  disk=$(tcmu-mem create host --size 8M)
  sum=$(scribble "$disk" 1)

  write_my_tests 'findmnt --noheadings --output FSTYPE,SIZE "$1"
    head -c 1M /dev/urandom >data; head -c 1M data >"$1/file"; sync
    echo 1 >/proc/sys/vm/drop_caches; cmp data "$1/file"; exit 3'
  capture recipe 'A CI job in a container'
  assert_eq "$status" 3 "$output"
  assert_matches "$output" 'xfs +(99\.9|100)G'
  assert_eq "$(tcmu-mem prune --dry-run)" ''

  write_my_tests 'sync; : >started; exec sleep 1000'
  for ending in stop kill; do
    recipe 'A CI job in a container' &
    job=$!
    wait_until 200 test -e started
    rm started
    assert_eq "$(disk_names) $(tcmu-mem prune)" 'host '
    if [[ $ending == stop ]]; then
      podman stop --time 120 --latest
      assert_eq "$(tcmu-mem prune --dry-run)" ''
    else
      # It gives up waiting for the container's exit.
      podman kill --latest || true
      assert_contains "$(tcmu-mem prune)" 'backstore run-'
    fi
    assert_fails_in_background "$job"
  done

  assert_eq "$(disk_sum "$disk" 1)" "$sum"
  tcmu-mem delete host
  assert_nothing_left
}

# marks: long one-cpu
test_github_actions_steps() {
  write_my_tests 'id -un; blkid --probe --output value --match-tag TYPE "$1"'
  chmod a+rx .
  output=$(USER=nobody sh -ec "$(sed -n 's/^ *- run: sudo tcmu-mem/tcmu-mem/p' "$PROJECT/docs/recipes.md")")
  assert_contains "$output" $'\nnobody\next4'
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
