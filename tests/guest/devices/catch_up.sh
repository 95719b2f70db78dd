# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# A path that is away during a command catches up when it returns.

has_size() { [[ $(blockdev --getsize64 "$1") == "$2" ]]; } # DEVICE BYTES

# marks: one-cpu
test_a_path_catches_up_with_what_it_has_missed() {
  local one two sum
  modprobe scsi_dh_alua
  start_daemon
  { read -r one && read -r two; } < <(tcmu-mem create d --size 8M --alua --paths 2 --cache volatile)

  tcmu-mem path d "$two" standby
  assert_eq "$(<"/sys/block/${two##*/}/device/access_state")" standby
  assert_fails block_read "$two" 0
  tcmu-mem path d "$two" unavailable
  tcmu-mem resize d 16M
  tcmu-mem path d "$two" optimized
  has_size "$two" $((16 << 20))
  block_read "$two" $((32768 - 1))

  # An open device keeps its page cache, and the snapshot has a partition.
  echo , | sfdisk --quiet "$one"
  sum=$(head -c 1M "$one" | md5sum)
  tcmu-mem snapshot d s
  scribble "$one" 1 >/dev/null
  udevadm settle
  exec 8<"$two"
  assert_ne "$(head -c 1M "$two" | md5sum)" "$sum"
  tcmu-mem path d "$two" down
  assert_eq "$(tcmu-mem rollback d s 2>&1)" ''
  kill_daemon
  start_daemon
  tcmu-mem path d "$two" up
  assert_eq "$(head -c 1M "$two" | md5sum)" "$sum"
  [[ -b ${two}1 ]]

  # The disk grows while it is off, and the cable comes back without us.
  tcmu-mem power-cut d
  tcmu-mem resize d 32M
  tcmu-mem path d "$two" down
  tcmu-mem power-on d
  has_size "$one" $((32 << 20))
  echo online | tee /sys/kernel/config/target/loopback/*/tpgt_1/transport_status
  wait_until 30 has_size "$two" $((32 << 20))
}

# marks: long one-cpu
test_a_zoned_path_learns_its_pointers_on_its_return() {
  local one two
  { read -r one && read -r two; } < <(tcmu-mem create d --size 16M --zoned 4M --paths 2)
  tcmu-mem snapshot d s
  dd if=/dev/urandom of="$two" bs=64k count=2 oflag=direct
  udevadm settle
  tcmu-mem path d "$two" down
  tcmu-mem rollback d s
  tcmu-mem path d "$two" up
  head -c 64k /dev/urandom >data
  dd if=data of="$two" bs=64k oflag=direct
  dd if="$one" bs=64k count=1 iflag=direct | cmp - data
}

# marks: one-cpu
test_roots_daemon_leaves_with_its_folder_and_takes_its_devices() {
  local pid disk
  export TCMU_MEM_DIR=$PWD/instance
  disk=$(tcmu-mem create d --size 8M)
  pid=$(<instance/lock)
  # The store is a mount, and so stays.
  assert_fails rm -rf instance
  wait_until 60 process_is_gone "$pid"
  [[ ! -e $disk ]]
  assert_eq "$(leftovers)" ''
}
