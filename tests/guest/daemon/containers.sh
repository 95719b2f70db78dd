# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; commands expand $DISK
# A /dev that the kernel does not fill, no udev, and another network namespace.

# Runs a script in mount and network namespaces of its own, with an almost empty /dev.
with_own_dev() { # SCRIPT
  mkdir -p dev
  cp -an /dev/{null,random,urandom} dev/
  unshare --mount --net sh -ec "mount --bind dev /dev; $1"
}

make_partitioned_image() {
  truncate -s 8M image
  echo , | sfdisk --quiet image
}

container_gets_its_nodes() { # TRANSPORT
  local began=$SECONDS
  # udev's socket is there, but its events stay in the other network namespace.
  capture with_own_dev 'mount -t tmpfs none /run/tcmu-mem
    tcmu-mem run --from image --via '"$1"' -- sh -ec "cmp -n 512 \$DISK image; test -b \$DISK*1; head -c 1 \$DISK*1 >/dev/null"'
  assert_eq "$status" 0 "$output"
  assert_contains "$output" 'PID 1 does not share /run/tcmu-mem'
  assert_le $((SECONDS - began)) 40 seconds
  assert_eq "$(find dev -mindepth 1 -not -type d -printf '%f\n' | sort | xargs)" 'null random urandom'
}

# marks: one-cpu
test_a_container_gets_its_nodes_and_loses_them_again() {
  mkdir -p /run/tcmu-mem
  make_partitioned_image
  container_gets_its_nodes loop
}

# marks: long new
test_a_container_gets_the_nodes_of_ublk_and_nbd() {
  mkdir -p /run/tcmu-mem
  make_partitioned_image
  container_gets_its_nodes ublk
  container_gets_its_nodes nbd
}

# marks: long
test_a_container_that_shares_the_daemon_gets_its_nodes() {
  make_partitioned_image
  with_own_dev 'disk=$(tcmu-mem create d --from image); cmp -n 512 $disk image; test -b ${disk}1; tcmu-mem delete d'
  assert_eq "$(ls -A dev)" $'null\nrandom\nurandom'
}

# marks: one-cpu
test_a_printed_path_is_the_device_whatever_had_its_name() {
  local disk
  trap 'rm -df /dev/sd[abc]' EXIT
  touch /dev/sda
  mknod /dev/sdb b 7 0
  mkdir /dev/sdc
  assert_eq "$(tcmu-mem create d --size 8M --paths 2 | xargs)" '/dev/sda /dev/sdb'
  for disk in sda sdb; do assert_eq "$(stat -c '%F %Hr:%Lr' "/dev/$disk")" "block special file $(<"/sys/block/$disk/dev")"; done
  assert_refused 'cannot make the node "/dev/sdc"' tcmu-mem attach d
  rmdir /dev/sdc
  tcmu-mem delete d
  assert_nothing_left
}

# marks: one-cpu new
test_doctor_names_what_a_container_lacks() {
  assert_fails with_own_dev 'setpriv --bounding-set=-mknod tcmu-mem doctor'
  assert_contains "$output" 'without CAP_MKNOD'
  assert_contains "$output" 'udev: not running'
  assert_fails unshare --mount sh -ec 'mount -o remount,bind,ro /sys; tcmu-mem doctor'
  assert_contains "$output" '/sys is missing or read-only'
  trap 'echo 0 >/proc/sys/kernel/io_uring_disabled' EXIT
  echo 2 >/proc/sys/kernel/io_uring_disabled
  output=$(tcmu-mem doctor)
  assert_contains "$output" 'kernel.io_uring_disabled is 2'
  assert_contains "$output" 'udev: running'
  capture setpriv --reuid=65534 --regid=65534 --clear-groups tcmu-mem doctor
  assert_contains "$output" "only '--via nbd --listen' works"
}

# The first cgroup freezer holds even a killed process, so the daemon is the last to leave the mount namespace and has to unmount the disk.
prune_frees_a_killed_container() { # TRANSPORT
  local container monitor daemon
  unshare --pid --fork --mount --mount-proc sh -ec 'mount -t tmpfs none /run/tcmu-mem
    disk=$(tcmu-mem create d --size 16M --timeout 1h --via '"$1"'); mkfs.ext4 -q $disk; mount $disk /media; : >started; exec sleep 1000' &
  container=$!
  disown
  wait_until 60 test -e started
  rm started
  daemon=$(pgrep --full 'tcmu-mem serve')
  assert_eq "$(tcmu-mem prune)" ''
  kill -KILL "$container"
  echo "$daemon" >freezer/daemon/cgroup.procs
  echo FROZEN >freezer/daemon/freezer.state
  wait_until 20 grep -q FROZEN freezer/daemon/freezer.state
  monitor=$(pgrep --full 'tcmu-mem --launch')
  kill -KILL "$(pgrep --full '^sleep 1000')"
  wait_until 20 process_is_gone "$monitor"
  echo THAWED >freezer/daemon/freezer.state
  wait_until 20 has_a_blocked_thread "$daemon"
  wait_until 20 has_leftovers
  tcmu-mem prune
  wait_until 30 process_is_gone "$daemon"
  assert_eq "$(leftovers)$(compgen -G '/sys/block/ublk*')" ''
}

has_leftovers() { [[ $(tcmu-mem prune --dry-run) ]]; }

# marks: long new one-cpu spoils timeout=30
test_prune_frees_a_container_that_was_killed_with_a_disk_mounted() {
  mkdir -p /run/tcmu-mem freezer
  mount -t cgroup -o freezer none freezer
  mkdir freezer/daemon
  prune_frees_a_killed_container loop
  prune_frees_a_killed_container ublk
}
