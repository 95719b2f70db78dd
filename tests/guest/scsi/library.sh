# shellcheck shell=bash
# The example of another backstore, built from the crates `scsi` and `uio` alone.

# marks: one-cpu
test_the_example_serves_a_file_beside_the_daemon() {
  local server disk sum
  assert_le "$(wc -l <"$PROJECT/docs/examples/file-backstore.rs")" 59 'its lines'
  head -c 8M /dev/urandom >image
  start_daemon
  file-backstore image &
  server=$!
  make_backstore f $((8 << 20)) dev_config=file/x
  disk=$(plug_backstore f)
  assert_contains "$(sg_inq "$disk")" EXAMPLE
  assert_eq "$(disk_sum "$disk")" "$(cksum <image)"
  sum=$(scribble "$disk" 8)
  assert_eq "$(cksum <image)" "$sum"
  assert_eq "$(disk_names)" '' "tcmu-mem's disks"

  udevadm settle
  rm "$LIO"/loopback/*/tpgt_1/lun/lun_0/disk
  rmdir "$(backstore_path f)"
  wait "$server"
}
