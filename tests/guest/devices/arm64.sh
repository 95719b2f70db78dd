# shellcheck shell=bash disable=SC2154,SC2016,SC1090 # the assertions set $status and $output; commands expand $MNT
# The main jobs on an emulated arm64 CPU, with pages of 4 and 16 KiB.

# The tests of other files, with the rounds of a usual run.
borrow() { # FILE NAME
  assert_eq "$(uname -m)" aarch64
  source "$PROJECT/tests/guest"/*/"$1.sh"
  LONG=0 "test_$2"
}

# marks: arm64 one-cpu timeout=240
test_the_main_job() {
  # This guest has no tcmu-runner, whose policy the test takes away.
  echo '<busconfig/>' >"$RUNNER_POLICY"
  borrow main_job targetcli_disk_holds_xfs_and_reads_back_over_iscsi
}

# marks: arm64 timeout=240
test_tcmu_survives_kills_under_verifying_fio() { borrow recovery ext4_survives_sigkills; }

# marks: arm64 timeout=240
test_ublk_and_nbd_survive_kills_under_verifying_fio() { borrow transports kills_under_load_are_only_a_pause; }

# marks: arm64 one-cpu timeout=240
test_a_crash_test_finds_a_missing_fsync_and_passes_with_it() {
  local check='[ ! -e $MNT/file ] || [ "$(cat $MNT/file)" = data ]'
  capture tcmu-mem crash --states 12 --run 'echo data >$MNT/file' --check "$check"
  assert_eq "$status" 1 "$output"
  assert_contains "$output" 'the check exited with 1'
  tcmu-mem crash --states 12 --run 'cd $MNT && echo data >draft && sync draft && mv draft file' --check "$check"
}

store_is_at_most() { (($(du -sk /run/tcmu-mem/store | cut -f1) <= $1)); } # KIB

# marks: arm64 one-cpu
test_a_page_is_freed_once_all_of_it_is_discarded() {
  local disk offset page_kib=4
  [[ $KERNEL != *-16k ]] || page_kib=16
  assert_eq "$(getconf PAGESIZE)" $((page_kib << 10))
  start_daemon
  disk=$(tcmu-mem create d --size 16M)
  head -c 8M /dev/urandom >data
  dd if=data of="$disk" bs=1M oflag=direct status=none
  # `list` waits for the collector, so no two neighbours are freed together.
  for offset in 0 4 8 12; do
    fio --name=trim --filename="$disk" --rw=trim:12k --bs=4k --offset="${offset}k" --number_ios=256 --size=4M >/dev/null
    tcmu-mem list >/dev/null
  done
  wait_until 10 store_is_at_most $((4096 + 256))
  dd if=/dev/zero of=data bs=1M count=4 conv=notrunc status=none
  assert_eq "$(disk_sum "$disk" 8)" "$(cksum <data)"
  fio_verify "$disk" 4M
  assert_eq "$(dd if="$disk" bs=1M skip=4 count=4 iflag=direct status=none | cksum)" "$(tail -c 4M data | cksum)"
}
