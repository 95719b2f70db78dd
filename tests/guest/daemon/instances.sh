# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; commands expand $DISK
# Several instances on one kernel, and what one leaves behind when it dies.

other() { TCMU_MEM_DIR=/tmp/other tcmu-mem "$@"; }

# Its daemon is not restarted.
serve_other() {
  TCMU_MEM_DIR=/tmp/other tcmu-mem serve 2>>/tmp/daemon.log &
  other_pid=$!
  disown
  wait_until 30 other list &>/dev/null
}

kill_other() { kill -KILL "$other_pid" && wait_until 30 process_is_gone "$other_pid"; }

# marks: new timeout=200
test_two_instances_share_names_and_leave_each_other_alone() {
  local ours theirs device sum their_sum
  start_daemon
  serve_other
  ours=("$(tcmu-mem create d --size 8M)" "$(tcmu-mem attach d --via ublk)" "$(tcmu-mem attach d --via nbd)")
  theirs=("$(other create d --size 16M)" "$(other attach d --via ublk)" "$(other attach d --via nbd)")
  sum=$(scribble "${ours[0]}" 1) their_sum=$(scribble "${theirs[0]}" 1)
  assert_eq "$(realpath /dev/disk/by-id/tcmu-mem-d)" "${ours[0]}"
  assert_eq "$(realpath "$(other list --json | jq -r '.[0].link')")" "${theirs[0]}"
  assert_eq "$(tcmu-mem prune)" ''

  # Each starts while the other is dead, and so could take that one's devices for leftovers.
  kill_other
  kill_daemon
  start_daemon
  assert_eq "$(disk_names)" d
  kill_daemon
  serve_other
  start_daemon
  for device in "${ours[@]}"; do assert_eq "$(disk_sum "$device" 1)" "$sum" "$device"; done
  for device in "${theirs[@]}"; do assert_eq "$(disk_sum "$device" 1)" "$their_sum" "$device"; done

  udevadm settle
  kill_other
  wait_until 30 prune_would_remove 3
  assert_eq "$(tcmu-mem prune | sed 's/\.[0-9a-f]*$//' | sort)" \
    "$(printf '%s\n' 'backstore d' "device ${theirs[2]}" "device ${theirs[1]}")"
  for device in "${ours[@]}"; do assert_eq "$(disk_sum "$device" 1)" "$sum" "$device after prune"; done
  tcmu-mem delete d
  assert_eq "$(leftovers)$(compgen -G '/dev/disk/by-id/tcmu-mem*')$(compgen -G '/sys/block/ublk*')" ''
}

prune_would_remove() { [[ $(tcmu-mem prune --dry-run | wc -l) == "$1" ]]; } # COUNT

has_no_runs_backstore() { ! compgen -G "$LIO/core/user_*/run-*"; }

# marks: long
test_only_a_dead_instances_run_is_reclaimed_unasked() {
  serve_other
  other create kept --size 8M --timeout 2s
  other run --size 8M --timeout 2s -- sh -c 'touch started; exec sleep 1000' &
  wait_until 60 test -e started
  start_daemon
  sleep 5
  assert_fails has_no_runs_backstore
  kill_other
  tcmu-mem create d --size 8M
  wait_until 30 has_no_runs_backstore
  compgen -G "$LIO/core/user_*/kept.*"
}

# marks: long
test_a_persistent_disk_outlives_its_backstore() {
  local disk sum
  start_daemon
  disk=$(tcmu-mem create d --size 8M --persist --json | jq -r 'select(.persist).device')
  sum=$(scribble "$disk" 1)
  udevadm settle
  targetcli_do "saveconfig $PWD/saved.json" 'clearconfig confirm=true'
  assert_eq "$(disk_field d device)" null
  kill_daemon
  start_daemon
  targetcli_do "restoreconfig $PWD/saved.json"
  wait_until 30 test -b /dev/disk/by-id/tcmu-mem-d
  assert_eq "$(disk_names) $(disk_sum /dev/disk/by-id/tcmu-mem-d 1)" "d $sum"
  # Each attach races with the announcement of the deletion.
  for _ in $(seq "$(rounds 2 20)"); do
    tcmu-mem detach d
    rmdir "$(backstore_path d)"
    assert_eq "$(disk_sum "$(tcmu-mem attach d)" 1)" "$sum"
  done
}

link_leads_to() { [[ $(blockdev --getsize64 "/dev/disk/by-id/tcmu-mem-$1") == "$2" ]]; } # NAME BYTES

# marks: long
test_links_and_list_follow_devices_that_change_behind_our_back() {
  local nbd scsi host
  nbd=$(tcmu-mem create a --size 1M --via nbd)
  nbd-client -d "$nbd"
  wait_until 20 test ! -L /dev/disk/by-id/tcmu-mem-a
  assert_eq "$(disk_field a device)" null

  scsi=$(tcmu-mem create b --size 2M)
  host=$(realpath "/sys/block/${scsi#/dev/}/device/../..")
  echo 1 >"/sys/block/${scsi#/dev/}/device/delete"
  assert_eq "$(tcmu-mem create c --size 3M)" "$scsi"
  echo '- - -' >"/sys/class/scsi_host/${host##*/}/scan"
  wait_until 20 link_leads_to b $((2 << 20))
  link_leads_to c $((3 << 20))
  assert_eq "$(disk_field b device)" "$(realpath /dev/disk/by-id/tcmu-mem-b)"
}

# marks: one-cpu
test_iscsi_takes_another_loopback_port_beside_a_wider_portal() {
  local target=$LIO/iscsi/iqn.2000-01.org.example:theirs url
  modprobe iscsi_target_mod
  mkdir -p "$target/tpgt_1/np/0.0.0.0:3260"
  url=$(tcmu-mem create d --size 1M --via iscsi --allow iqn.2000-01.org.example:Host-A)
  assert_matches "$url" '^iscsi://127\.0\.0\.1:[0-9]{5}/'
  assert_contains "$(iscsi-inq -i iqn.2000-01.org.example:HOST-a "$url")" TCMU-MEM
  assert_refused 'the port is taken' tcmu-mem attach d --via iscsi --portal 127.0.0.1:3260

  # LIO would join a portal of another network namespace.
  rmdir "$target/tpgt_1/np/0.0.0.0:3260"
  unshare --net sh -c "ip link set lo up && mkdir $target/tpgt_1/np/127.0.0.1:3260"
  url=$(tcmu-mem attach d --via iscsi)
  assert_contains "$(iscsi-inq "$url")" TCMU-MEM
}

# As another instance does when it looks whether the port is free.
# marks: one-cpu
test_iscsi_listens_beside_a_process_that_takes_the_port_for_moments() {
  local url
  start_daemon
  # shellcheck disable=SC2016 # perl expands it
  perl -MIO::Socket::INET -e 'while (1) {
    $port = IO::Socket::INET->new(LocalAddr => "127.0.0.1:3260", Listen => 1, ReuseAddr => 1);
    select undef, undef, undef, 0.002; undef $port; select undef, undef, undef, 0.002 }' &
  for _ in {1..12}; do
    url=$(tcmu-mem create d --size 1M --via iscsi)
    assert_contains "$(iscsi-inq "$url")" TCMU-MEM
    tcmu-mem delete d --force
  done
  kill $!
}

# The kernel gives this answer while another backstore's UIO device is half gone.
test_a_backstore_is_enabled_again_when_its_uio_name_is_still_taken() {
  local pid disk
  start_daemon
  pid=$(daemon_pid)
  strace --follow-forks --detach-on=execve --attach="$pid" --output=trace --trace=write \
    --trace-path=/sys/kernel/config/target/core/user_4096/d/enable --inject=write:error=EEXIST:when=1..2 2>strace.log &
  wait_until 30 is_traced "$pid"
  disk=$(tcmu-mem create d --size 8M)
  kill $! && wait
  assert_eq "$(grep -c INJECTED trace)" 2
  assert_eq "$(scribble "$disk" 1)" "$(disk_sum "$(tcmu-mem attach d --via nbd)" 1)"
}
