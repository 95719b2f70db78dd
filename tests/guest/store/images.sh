# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Loading images and saving them.

# marks: one-cpu
test_an_image_is_what_the_device_shows_and_a_device_is_an_image() {
  local disk
  make_image
  disk=$(tcmu-mem create d --from image)
  cmp "$disk" padded
  assert_loads padded --from "$disk"
}

# marks: long
test_a_saved_configuration_reloads_images_and_never_serves_a_clone_as_zeros() {
  local generic holder disk
  start_daemon
  modprobe sg
  make_image
  gzip <image >'my image'
  tcmu-mem create loaded --from 'my image'
  tcmu-mem clone loaded clone
  targetcli_do "/backstores/user:mem create name=typed size=4M cfgstring=from=$PWD/image" \
    "/backstores/user:mem create name=lost size=4M cfgstring=from=$PWD/padded" "saveconfig $PWD/saved.json"
  for disk in loaded clone typed lost; do tcmu-mem delete "$disk"; done
  mv padded expected

  # A lease (F_SETLEASE, F_WRLCK) keeps the daemon from opening the image.
  perl -e '$SIG{IO} = "IGNORE"; open F, "<", "my image"; fcntl F, 1024, 1 or die $!; open L, ">", "leased"; sleep' &
  holder=$!
  wait_until 20 test -e leased
  targetcli_do "restoreconfig $PWD/saved.json"
  for generic in /dev/sg?; do sg_turs -v "$generic" || true; done >answers 2>&1
  assert_contains "$(<answers)" 'becoming ready'
  assert_contains "$(<answers)" 'manual intervention required'
  kill_daemon
  start_daemon
  is_in_state loaded loading
  kill "$holder"

  wait_until 30 is_in_state loaded ready
  wait_until 30 has_a_device loaded
  cmp "$(loop_devices loaded)" expected
  tcmu-mem save typed saved
  truncate -s 4M expected
  cmp saved expected
  assert_contains "$(listed lost .problem)" 'cannot open the image'
  assert_contains "$(listed clone .problem)" 'it was a clone'
  assert_sense 'Not Ready' raw_read "$(loop_devices clone)" 0
  assert_refused 'not ready' tcmu-mem save clone saved
}

has_a_device() { [[ -b $(loop_devices "$1") ]]; } # NAME

# Writes a rising number to the disk's first page, then to its last. In any one instant the first is the
# last or one more.
count_at_both_ends() { # DEVICE
  perl -e 'use Fcntl; sysopen D, shift, O_WRONLY | O_DSYNC or die $!; $last = sysseek(D, -4096, 2);
    until (-e "stop") { $n++; for (0, $last) { sysseek D, $_, 0; syswrite D, sprintf "%4095d\n", $n or die $! } }' "$1"
}

test_save_takes_one_instant_and_spares_the_earlier_file() {
  local disk round first last previous=-1 saver victim
  start_daemon
  repeat_byte 20 8M >image
  disk=$(tcmu-mem create d --from image)
  count_at_both_ends "$disk" &
  until block_read "$disk" 16383 && grep -q '[0-9]' reply; do sleep 0.1; done
  for ((round = 0; round < $(rounds 3 30); round++)); do
    tcmu-mem save d saved
    first=$(($(head -c 4096 saved))) last=$(($(tail -c 4096 saved)))
    assert_matches $((first - last)) '^[01]$'
    assert_ge "$first" $((previous + 1))
    previous=$first
  done
  touch stop
  wait $!

  mkdir small
  mount -t tmpfs -o size=1M tmpfs small
  echo earlier >small/file
  assert_refused 'No space left' tcmu-mem save d small/file
  assert_eq "$(ls -A small) $(<small/file)" 'file earlier'

  # strace stops the save half-way.
  mkdir folder
  echo earlier >folder/file
  for victim in saver daemon; do
    strace -o trace -e trace=sendfile -e inject=sendfile:signal=STOP:when=1 tcmu-mem save d folder/file &
    wait_until 20 grep -qs 'stopped by SIGSTOP' trace
    saver=$(pgrep -P $!)
    if [[ $victim == saver ]]; then kill -KILL "$saver"; else kill_daemon && kill -CONT "$saver"; fi
    assert_fails_in_background $!
    assert_eq "$(ls -A folder) $(<folder/file)" 'file earlier' "after a kill of the $victim"
    rm trace
  done
}

is_ready() { [[ $(disk_field "$1" state) == ready ]]; } # NAME

# marks: long one-cpu
test_an_image_on_one_of_our_disks_is_read_once_and_holds_up_no_successor() {
  local source sum
  start_daemon
  source=$(tcmu-mem create source --size 4M)
  sum=$(scribble "$source" 4)
  udevadm settle
  tcmu-mem fault add source hang --on read --lba 4096
  kill_daemon
  make_backstore copy $((4 << 20)) "dev_config=mem/from=$source"
  start_daemon
  wait_until 30 has_hits source 1 1
  kill_daemon
  start_daemon
  tcmu-mem fault clear source
  wait_until 30 is_ready copy
  tcmu-mem save copy image
  assert_eq "$(cksum <image)" "$sum"
  assert_eq "$(grep -c 'image is loaded' /tmp/daemon.log)" 1
}

# marks: one-cpu
test_a_qcow2_of_a_4kn_disk_keeps_its_partitions_and_files() {
  local disk
  disk=$(tcmu-mem create a --size 32M --block-size 4096)
  printf 'label: gpt\n,16M\n' | sfdisk -q "$disk"
  udevadm settle
  mkdir files mnt
  head -c 100K /dev/urandom >files/data
  mkfs.ext4 -q -d files "${disk}1"
  tcmu-mem save a image.qcow2
  disk=$(tcmu-mem create b --from image.qcow2)
  assert_eq "$(blockdev --getss "$disk")" 4096
  mount "${disk}1" mnt
  cmp mnt/data files/data
  umount mnt
  tcmu-mem create c --from image.qcow2 --block-size 512 --paths 0
  assert_eq "$(listed c .block_size)" 512
}

# marks: long one-cpu
test_a_cfgstring_loads_any_format_and_the_daemon_decodes_none() {
  local daemon
  start_daemon
  daemon=$(</run/tcmu-mem/lock)
  make_image
  truncate -s 4M padded
  qemu-img convert -O qcow2 padded image.qcow2
  gzip -k image.qcow2
  head -c 200M /dev/zero | zstd -1 --long=31 >window.zst
  # xz's headers, with a dictionary of 3 GiB.
  python3 -Sc 'import sys, zlib
block = bytes.fromhex("0200210127000000")
sys.stdout.buffer.write(bytes.fromhex("fd377a585a0000016922de36") + block + zlib.crc32(block).to_bytes(4, "little"))' >greedy.xz
  make_backstore packed $((4 << 20)) "dev_config=mem/from=$PWD/image.qcow2.gz"
  make_backstore verbatim $((4 << 20)) "dev_config=mem/from=$PWD/image.qcow2;format=raw"
  make_backstore window $((1 << 30)) "dev_config=mem/from=$PWD/window.zst"
  make_backstore greedy $((4 << 20)) "dev_config=mem/from=$PWD/greedy.xz"
  wait_until 60 is_ready packed
  tcmu-mem save packed - | cmp - padded
  wait_until 60 is_ready verbatim
  tcmu-mem save verbatim saved
  cmp -n "$(stat -c %s image.qcow2)" saved image.qcow2
  wait_until 100 is_ready window
  assert_contains "$(listed greedy .problem)" 'window of more than 2G'
  assert_le "$(awk '/^VmHWM/ { print $2 }' "/proc/$daemon/status")" $((100 << 10)) "KiB at the daemon's peak"
}
