# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; commands expand $DISK
# A daemon that a command has started keeps nothing of that command's, and comes back by itself.

is_another_daemon() { daemon_runs && [[ $(daemon_pid) != "$1" ]] && daemon_is_ready; } # PID
parent_of() { awk '$1 == "PPid:" { print $2 }' "/proc/$1/status"; }                    # PID

# marks: one-cpu
test_the_daemon_leaves_its_caller_and_comes_back() {
  local disk sum pid monitor name began
  mkdir /sys/fs/cgroup/job
  (
    echo "$BASHPID" >/sys/fs/cgroup/job/cgroup.procs
    ulimit -f 1024
    umask 777
    trap '' USR1
    exec nice unshare --mount --net tcmu-mem create d --size 16M 7>held
  ) >device 2>warnings
  assert_eq "$(<warnings)" ''
  disk=$(<device) pid=$(daemon_pid)
  monitor=$(parent_of "$pid")
  rmdir /sys/fs/cgroup/job
  for name in mnt net; do assert_eq "$(readlink "/proc/$pid/ns/$name")" "$(readlink "/proc/1/ns/$name")"; done
  assert_eq "$(ps -o nice=,sid= -p "$pid" | xargs)" "0 $monitor"
  assert_matches "$(<"/proc/$pid/status")" 'Umask:.0022.*SigIgn:.[0-9a-f]{12}1000'
  assert_lacks "$(readlink "/proc/$pid/fd"/* "/proc/$monitor/fd"/*)" "$PWD"
  sum=$(scribble "$disk" 2)

  kill_daemon
  began=$SECONDS
  assert_eq "$(disk_sum "$disk" 2)" "$sum"
  assert_le $((SECONDS - began)) 15 'seconds of pause'
  wait_until 10 is_another_daemon "$pid"
  udevadm settle
  stop_daemon
  wait_until 10 process_is_gone "$monitor"
  assert_refused 'no daemon' tcmu-mem list
  tcmu-mem delete --force d
}

# marks: one-cpu
test_the_monitor_gives_way_and_leaves_with_the_last_disk() {
  local monitor pid
  tcmu-mem create d --size 8M --paths 0
  monitor=$(parent_of "$(daemon_pid)")
  kill -STOP "$monitor"
  kill_daemon
  start_daemon
  pid=$(daemon_pid)
  kill -CONT "$monitor"
  wait_until 10 process_is_gone "$monitor"
  assert_eq "$(daemon_pid) $(disk_names)" "$pid d"
  stop_daemon

  tcmu-mem create e --size 8M --paths 0
  monitor=$(parent_of "$(daemon_pid)")
  tcmu-mem delete d
  tcmu-mem delete e
  wait_until 10 process_is_gone "$monitor"
  assert_nothing_left
}

# marks: long systemd new timeout=300
test_systemd_runs_the_daemon_in_a_unit_of_its_own() {
  local disk sum pid unit
  systemd-run --unit=job --wait --property=LimitFSIZE=1M tcmu-mem create d --size 16M
  disk=$(disk_field d device) pid=$(daemon_pid)
  unit=$(ps -o unit= -p "$pid")
  assert_matches "$unit" '^tcmu-mem-.*service$'
  assert_lacks "$(systemctl show --property Conflicts "$unit")" shutdown.target
  sum=$(scribble "$disk" 2)
  kill_daemon
  assert_eq "$(disk_sum "$disk" 2)" "$sum"
  wait_until 20 is_another_daemon "$pid"
  assert_eq "$(ps -o unit= -p "$(daemon_pid)")" "$unit"
  tcmu-mem delete d
  assert_nothing_left
  wait_until 10 test ! -e "/run/systemd/transient/$unit"

  rm -r /run/tcmu-mem/store
  touch /run/tcmu-mem/store
  assert_refused 'cannot start the daemon: cannot make /run/tcmu-mem/store' tcmu-mem create d --size 8M
  assert_eq "$(systemctl list-units --all --no-legend 'tcmu-mem-*')" ''
}

has_suspended() { [[ $(</sys/power/suspend_stats/success) == 1 ]]; }
delays_sleep() { [[ $(systemd-inhibit --list) == *tcmu-mem* ]]; }

# marks: long systemd new timeout=300
test_the_machine_suspends_with_disks_mounted() {
  local via disk
  for via in ublk nbd loop; do
    disk=$(tcmu-mem create "$via" --size 16M --via "$via" --cache volatile)
    mkfs.ext4 -q "$disk"
    mkdir "$via"
    mount "$disk" "$via"
    echo "$via" >"$via/file"
  done
  wait_until 30 delays_sleep
  # The guest's shared folders do not survive a suspend of the devices, so the kernel turns back before it,
  # and a hook notes whether it would have flushed the disk.
  echo freezer >/sys/power/pm_test
  mkdir -p /lib/systemd/system-sleep
  printf '#!/bin/sh\ncat /sys/class/scsi_disk/*/cache_type >/run/cache-$1\n' >/lib/systemd/system-sleep/note
  chmod +x /lib/systemd/system-sleep/note
  echo 1 >/sys/module/suspend/parameters/pm_test_delay
  mkdir -p /run/systemd/sleep.conf.d
  printf '[Sleep]\nSuspendState=freeze\n' >/run/systemd/sleep.conf.d/freeze.conf
  systemctl suspend
  wait_until 60 has_suspended
  assert_eq "$(</run/cache-pre)" 'write through'
  wait_until 30 grep -qx 'write back' "/sys/block/${disk#/dev/}/queue/write_cache"
  echo 3 >/proc/sys/vm/drop_caches
  assert_eq "$(cat {ublk,nbd,loop}/file | xargs)" 'ublk nbd loop'
}
