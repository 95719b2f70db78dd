# shellcheck shell=bash disable=SC2016 # scripts expand their own
# Runs the blocks of the README as they are written.

# marks: ci one-cpu
test_the_first_screen() {
  local shown
  shown=$({ run_doc_block README.md tcmu-mem && run_doc_block README.md tcmu-mem 2; } 2>&1) || fail "$shown"
  assert_matches "$shown" 'No data available.*FAILED: the check exited with 1'
  assert_nothing_left
}

# marks: ci one-cpu timeout=240
test_the_tour_and_the_trace() {
  local disk
  remove_runner_policy
  install_bus_policy
  make_image
  qemu-img convert -O qcow2 padded cloud.qcow2
  write_my_tests 'blkid --probe --output value --match-tag TYPE "$1" >found'
  run_doc_block README.md 'A tour'
  assert_eq "$(<found) $(disk_names)" 'xfs copy d golden sd smr'
  zstd -dc result.img.zst | cmp - padded

  disk=$(tcmu-mem create demo --size 8M)
  run_doc_block README.md 'A trace' &
  while kill -0 $! 2>/dev/null; do scribble "$disk" 1 >/dev/null && sleep 1; done
  wait $!
  assert_matches "$(<trace.svg)" 'writes: [1-9]'
}
