# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Paths with states of their own, and the cable.

# Prints "ID:STATE" for each group. The first try may collect a unit attention.
groups_seen_by() { # DEVICE
  { sg_rtpg "$1" 2>/dev/null || sg_rtpg "$1"; } |
    awk '/group id/ { id = $6 } /asymmetric access state/ { print id ":" $NF }' | tr -d , | xargs
}

path_states() { listed "$1" '[.paths[].state] | join(" ")'; } # NAME



# With no device handler in Linux to collect it, a raw command meets the unit attention first.
assert_refusal() { assert_sense 'access state changed' "${@:2}" && assert_sense "$@"; } # SENSE COMMAND...

# marks: one-cpu
test_each_path_reports_the_state_that_lio_enforces() {
  local one two three sum
  start_daemon
  { read -r one && read -r two; } < <(tcmu-mem create d --size 8M --alua --paths 2)
  assert_eq "$(<"/sys/block/${one##*/}/device/wwid")" "$(<"/sys/block/${two##*/}/device/wwid")"
  assert_matches "$(sg_vpd --page=di_port "$two")" 'Relative target port: 0x2.*Target port group: 0x2'
  assert_eq "$(groups_seen_by "$one")" '0x1:0x00 0x2:0x00'
  sum=$(scribble "$one" 1)

  # A read of udev's would take the unit attention.
  udevadm settle
  tcmu-mem path d "$two" standby
  assert_refusal 'standby state' raw_read "$two" 0
  assert_eq "$(groups_seen_by "$one") $(groups_seen_by "$two")" '0x1:0x00 0x2:0x02 0x1:0x00 0x2:0x02'
  udevadm settle
  tcmu-mem path d "$two" unavailable
  assert_refusal 'unavailable state' raw_read "$two" 0
  tcmu-mem path d "$two" transitioning
  kill_daemon
  start_daemon
  assert_eq "$(groups_seen_by "$one") $(path_states d)" '0x1:0x00 0x2:0x0f optimized transitioning'
  tcmu-mem path d "$two" non-optimized
  assert_eq "$(disk_sum "$two" 1)" "$sum"

  three=$(tcmu-mem attach d --via iscsi)
  tcmu-mem path d "$three" standby
  assert_eq "$(groups_seen_by "$one")" '0x1:0x00 0x2:0x01 0x3:0x02'
  tcmu-mem resize d 16M
  assert_eq "$(blockdev --getsize64 "$one" "$two" | xargs)" "$((16 << 20)) $((16 << 20))"

  tcmu-mem path d "$one" transitioning
  tcmu-mem detach d "$one"
  assert_eq "$(disk_sum "$(tcmu-mem attach d)" 1)" "$sum"
  tcmu-mem path d "$two" transitioning
  tcmu-mem delete d
  assert_eq "$(leftovers)" ''
}

# marks: long one-cpu
test_any_disks_cable_goes_down_and_up() {
  local disk url sum
  disk=$(tcmu-mem create d --size 8M)
  url=$(tcmu-mem attach d --via iscsi)
  sum=$(scribble "$disk" 1)
  udevadm settle
  assert_refused --alua tcmu-mem path d "$disk" standby
  assert_refused detach tcmu-mem path d "$(tcmu-mem attach d --via nbd --listen d.sock)" down
  tcmu-mem path d "$disk" down
  assert_fails block_read "$disk" 0
  iscsi-inq "$url" >/dev/null
  tcmu-mem fault add d hang --on write
  qemu-io -f raw -c 'write 4M 4k' "$url" &
  wait_until 30 has_hits d 1 1
  timeout 20 tcmu-mem path d "$url" down
  kill -KILL $!
  tcmu-mem fault clear d
  assert_eq "$(path_states d)" 'down  down'
  assert_fails iscsi-inq "$url"
  tcmu-mem path d "$disk" up
  tcmu-mem path d "$url" up
  assert_eq "$(disk_sum "$disk" 1)" "$sum"
  iscsi-inq "$url" >/dev/null

  # An administrator can change the state of any backstore.
  echo 1 >"$(backstore_path d)/alua/default_tg_pt_gp/alua_access_state"
  assert_eq "$(groups_seen_by "$disk")" '0x0:0x01'
}

# marks: long one-cpu
test_a_restored_configuration_joins_the_paths_to_one_disk() {
  local one two sum
  start_daemon
  tcmu-mem create d --size 8M --alua --paths 2
  targetcli_do "saveconfig $PWD/saved.json" 'clearconfig confirm=true'
  wait_until 30 has_disks ''
  targetcli_do "restoreconfig $PWD/saved.json"
  wait_until 30 has_loop_device d
  wait_until 30 has_loop_device d:2
  one=$(loop_devices d) two=$(loop_devices d:2)
  sum=$(scribble "$one" 1)
  assert_eq "$(disk_names) $(disk_sum "$two" 1)" "d $sum"
  targetcli_do '/backstores/user:mem delete d'
  assert_eq "$(disk_names) $(disk_sum "$two" 1)" "d $sum"
}

multipath_shows() { [[ $(multipathd show paths raw format '%d %T %p' | sort | xargs) == "$1" ]]; } # DEVICES-CHECKS-PRIORITIES

commands_on() { awk '{ print $1 + $5 }' "/sys/block/$1/stat"; } # DEVICE

# The load's next commands go by one path, and none by the other.
load_goes_by() { # DEVICE OTHER
  local used idle
  used=$(commands_on "$1") idle=$(commands_on "$2")
  await_load 100
  (($(commands_on "$1") > used && $(commands_on "$2") == idle))
}

# marks: long timeout=240
test_multipathd_follows_a_path_through_standby_and_back() {
  local map
  modprobe -a dm-multipath dm-service-time scsi_dh_alua
  trap 'rm /etc/multipath.conf' EXIT
  printf '%s\n' 'defaults {' 'find_multipaths no' 'path_grouping_policy group_by_prio' 'failback immediate' \
    'no_path_retry 60' 'polling_interval 1' 'max_polling_interval 1' '}' >/etc/multipath.conf
  assert_eq "$(tcmu-mem create d --size 16M --alua --paths 2 | xargs)" '/dev/sda /dev/sdb'
  tcmu-mem path d sdb non-optimized
  multipathd -d &>multipathd.log &
  map=/dev/mapper/$(disk_field d wwid)
  wait_until 60 test -b "$map"
  wait_until 60 multipath_shows 'sda ready 50 sdb ready 10'
  start_load "$map" "$map"
  wait_until 30 load_goes_by sda sdb

  tcmu-mem path d sda transitioning
  tcmu-mem path d sdb optimized
  tcmu-mem path d sda standby
  wait_until 60 multipath_shows 'sda ghost 1 sdb ready 50'
  wait_until 30 load_goes_by sdb sda

  tcmu-mem path d sda optimized
  tcmu-mem path d sdb standby
  wait_until 60 multipath_shows 'sda ready 50 sdb ghost 1'
  wait_until 30 load_goes_by sda sdb

  tcmu-mem path d sdb non-optimized
  tcmu-mem path d sda down
  wait_until 60 load_goes_by sdb sda
  tcmu-mem path d sda up
  wait_until 60 load_goes_by sda sdb
  finish_load
}

test_a_disk_goes_if_its_last_backstore_is_deleted_just_as_the_daemon_has_seen_it() {
  local pid
  start_daemon
  pid=$(daemon_pid)
  tcmu-mem create d --size 8M --alua --paths 2
  find "$LIO/loopback" -type l -delete
  find "$LIO"/core/user_*/*/alua -mindepth 1 -type d ! -name default_tg_pt_gp -exec rmdir {} +
  strace --follow-forks --attach="$pid" --output=trace --trace=statx --trace-path=/sys/class/uio/uio1 \
    --inject=statx:delay_exit=3s 2>strace.log &
  wait_until 30 is_traced "$pid"
  rmdir "$(backstore_path d)"
  wait_until 30 grep -q DELAYED trace
  rmdir "$(backstore_path d:2)"
  kill $! && wait
  wait_until 10 grep -q 'd: removed' /tmp/daemon.log
}
