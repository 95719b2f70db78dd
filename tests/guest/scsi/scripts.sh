# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# targetcli-scripts/ and the demo.

PATH=$PROJECT/targetcli-scripts:$PATH

lio_objects() { find "$LIO"/{core,iscsi,loopback} -maxdepth 1 \( -name 'user_*' -o -name 'iqn.*' -o -name 'naa.*' \) 2>/dev/null || true; }

# marks: ci one-cpu
test_demo_runs_and_leaves_nothing() {
  local shown
  remove_runner_policy
  shown=$(demo-steps tcmu-mem)
  assert_matches "$shown" '/dev/sd[a-z]+ +1G'
  assert_matches "$shown" 'write: IOPS=[1-9]'
  assert_contains "$shown" DIRECT_ACCESS
  assert_eq "$(lio_objects)" ''
  assert_fails daemon_runs
  assert_fails test -e "/etc/dbus-1/system.d/$BUS_POLICY"
}

# marks: one-cpu long
test_scripts_tune_the_disk_and_keep_to_loopback() {
  local disk url preferences
  preferences=$(cksum ~/.targetcli/prefs.bin)
  start_daemon
  create-backstore My_disk 64M 'limit=32M;physical=4096' 4096
  disk=$(attach-loop My_disk)
  url=$(export-iscsi My_disk)
  assert_eq "$(blockdev --getss "$disk")" 4096
  assert_contains "$(<"/sys/block/${disk#/dev/}/queue/scheduler")" '[none]'
  assert_eq "$(<"/sys/block/${disk#/dev/}/queue/optimal_io_size")" 1048576
  assert_eq "$(cat "$(backstore_path My_disk)"/attrib/{cmd_ring_size_mb,data_pages_per_blk,nl_reply_supported} | xargs)" '1 32 -1'
  assert_eq "$(ss -Hltn 'sport = 3260' | awk '{ print $4 }')" 127.0.0.1:3260

  head -c 1M /dev/urandom >data
  qemu-img convert -n -f raw -O raw data "$url"
  assert_eq "$(disk_sum "$disk" 1)" "$(cksum <data)"

  mkfs.ext4 -qF "$disk"
  mkdir mnt
  mount "$disk" mnt
  assert_refused 'in use' teardown My_disk
  umount mnt
  teardown My_disk
  assert_eq "$(lio_objects)" ''
  assert_eq "$(cksum ~/.targetcli/prefs.bin)" "$preferences"
  assert_fails test -e /etc/rtslib-fb-target/saveconfig.json
}

# marks: one-cpu long
test_teardown_removes_only_what_the_scripts_made() {
  local own url
  start_daemon
  own=$(tcmu-mem create own --size 8M)
  url=$(export-iscsi own 127.0.0.1:3261 iqn.2000-01.org.example:friend)
  iscsi-inq --initiator-name iqn.2000-01.org.example:friend "$url"
  assert_fails iscsi-inq --initiator-name iqn.2000-01.org.example:stranger "$url"
  assert_contains "$(teardown own 2>&1)" 'did not make it'
  assert_fails iscsi-inq --initiator-name iqn.2000-01.org.example:friend "$url"
  sg_turs "$own"

  create-backstore shared 8M
  own=$(tcmu-mem attach shared)
  assert_contains "$(teardown shared 2>&1)" 'another target uses it'
  sg_turs "$own"
}

# marks: one-cpu long
test_scripts_refuse_bad_input() {
  assert_refused 'start tcmu-mem serve' create-backstore d 8M
  start_daemon
  assert_refused 'a name is' create-backstore $'d\nls' 8M
  assert_refused 'a size is' create-backstore d '8M x=1'
  assert_refused 'percent-encoded' create-backstore d 8M 'product=a b'
  assert_refused colour create-backstore d 8M colour=red
  assert_refused 'no backstore' attach-loop d
  assert_refused 'IQNs' export-iscsi d 0.0.0.0
  assert_refused 'made nothing' teardown d
  assert_eq "$(lio_objects)" ''
}
