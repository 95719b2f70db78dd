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
    strace -o trace -e trace=pwrite64 -e inject=pwrite64:signal=STOP:when=2 tcmu-mem save d folder/file &
    wait_until 20 grep -qs 'stopped by SIGSTOP' trace
    saver=$(pgrep -P $!)
    if [[ $victim == saver ]]; then kill -KILL "$saver"; else kill_daemon && kill -CONT "$saver"; fi
    assert_fails_in_background $!
    assert_eq "$(ls -A folder) $(<folder/file)" 'file earlier' "after a kill of the $victim"
    rm trace
  done
}

is_ready() { [[ $(disk_field "$1" state) == ready ]]; } # NAME

# marks: one-cpu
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
