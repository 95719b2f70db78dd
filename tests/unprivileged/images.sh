# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Loading images.

test_images_load_from_files_pipes_and_archives() {
  local packer
  make_image
  tcmu-mem create d --paths 0 --from image
  assert_le "$(listed d .used)" $((100 << 10)) 'bytes for 65 KiB of data'

  assert_loads padded --from image
  assert_loads padded --from - < <(cat image)
  for packer in gzip xz zstd; do
    # Two joined archives, under a name that says nothing.
    { head -c 5000 image | "$packer" -1 && tail -c +5001 image | "$packer" -1; } >packed
    assert_loads padded --from packed
  done
  truncate -s 8M padded
  assert_loads padded --size 8M --from - < <(cat packed)

  # Only a terminal gets the bar.
  assert_eq "$(tcmu-mem create quiet --paths 0 --from image 2>&1)" ''
  assert_contains "$(TERM=xterm script -qec 'tcmu-mem create shown --paths 0 --from image' /dev/null </dev/null)" loading
}

test_a_bad_image_leaves_no_disk() {
  local packer format create=(tcmu-mem create d --paths 0)
  start_daemon --limit 2M
  make_image
  for packer in gzip xz zstd; do
    "$packer" -1 <image >packed
    head -c 30000 packed >short
    assert_refused 'cut short or damaged' "${create[@]}" --from short
    head -c -1 packed >short
    assert_refused 'cut short or damaged' "${create[@]}" --from short
    printf 'rot' | dd of=packed bs=1 seek=20000 conv=notrunc status=none
    assert_refused 'cut short or damaged' "${create[@]}" --from packed
  done

  for format in qcow2 vmdk vhdx; do
    qemu-img create -q -f "$format" "my $format" 1M
    assert_refused "qemu-img convert -f $format -O raw 'my $format'" "${create[@]}" --from "my $format"
  done
  assert_refused 'qemu-img convert -f qcow2' "${create[@]}" --from <(gzip <'my qcow2')

  assert_refused 'larger than' "${create[@]}" --size 1M --from image
  assert_refused 'larger than' "${create[@]}" --size 1M --from <(cat /dev/zero)
  repeat_byte 01 3M >full
  assert_refused 'memory limit' "${create[@]}" --from full
  assert_refused 'memory limit' "${create[@]}" --limit 64K --from image
  assert_refused 'cannot open' "${create[@]}" --from absent

  # A load that is killed half-way.
  mkfifo pipe
  "${create[@]}" --from pipe &
  exec 4>pipe
  head -c 1500K full >&4
  wait_until 20 is_in_state d loading
  kill -KILL $!
  wait_until 20 is_in_state d ''

  assert_eq "$(tcmu-mem list --json)" '[]'
  assert_eq "$(ls -A tcmu-mem/store/)" ''
}
