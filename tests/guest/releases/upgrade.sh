# shellcheck shell=bash
# Today's daemon takes over the live disks, images and saved configurations of each release.

# Each takes minutes to build and to test.
releases() { tail -n "$( ((LONG)) && echo +1 || echo 1)" "$PROJECT/tests/released/commits"; }

prepare_on_host() {
  local commit folder
  while read -r commit; do
    folder=$(tests/released/build "$commit" "$PROFILE")
    cp -r "$folder" "$PREPARED/$commit"
  done < <(releases)
}

# Each has 1 MiB of data that stays, and then room for the load.
make_loaded_disks() {
  local via disk vias=(loop iscsi nbd)
  [[ $KERNEL == 6.1 ]] || vias+=(ublk)
  for via in "${vias[@]}"; do
    disk=$(tcmu-mem create "$via" --from data --size 4M --via "$via" --limit 8M --vendor OLD)
    [[ $via != iscsi ]] || disk=$(iscsi_login "$disk")
    devices+=("$disk")
  done
}

# `kept` has snapshots and a clone, which has a listener and changes of its own.
make_shared_disks() {
  kept=$(unwatched "$(tcmu-mem create kept --from data --serial kept-1 --physical 4096)")
  tcmu-mem snapshot kept first
  block_write "$kept" 0 second
  tcmu-mem snapshot kept second
  clone=$(unwatched "$(tcmu-mem clone kept@second clone)")
  block_write "$clone" 1 third
  tcmu-mem save clone saved.img
  targetcli_do "saveconfig $PWD/saved.json"
  url=$(tcmu-mem attach clone --via nbd --listen clone.sock)
}

# Every rule is part way through its count, and one write is not durable.
make_faulty_disk() {
  faulty=$(unwatched "$(tcmu-mem create faulty --size 1M --cache volatile)")
  block_write "$faulty" 0 second conv=fsync
  tcmu-mem fault add faulty bad-sector --lba 100-101
  tcmu-mem fault add faulty error --on read --lba 200 --after 1 --count 2
  block_write "$faulty" 100 second conv=fsync
  block_read "$faulty" 200
  assert_fails block_read "$faulty" 200
  block_write "$faulty" 0 third
}

start_run() {
  mkfifo proceed
  # shellcheck disable=SC2016 # the inner shell expands it
  tcmu-mem run --from data -- sh -c 'echo "$DISK_NAME" >run-name; read -r _ <proceed
    dd if="$DISK" bs=1M iflag=direct status=none | cmp - data' &
  run=$!
  wait_until 30 test -s run-name
}

# As start_load, with one job for each device. At full speed it would starve an emulated CPU.
load_all() {
  local device jobs=()
  for device in "${devices[@]}"; do jobs+=(--name="$device" --filename="$device"); done
  fio --thread --offset=1M --size=1M --loops=1000000 --rw=randwrite --bs=16k --direct=1 --ioengine=libaio --iodepth=8 \
    --verify=crc32c --verify_fatal=1 --verify_state_save=0 --trigger-file=load.stop --eta=never --output=load.log \
    --rate_iops=60 "${jobs[@]}" &
  load=$!
  await_all 70
}

# ublk keeps no count in sysfs, so this asks the daemon.
await_all() { wait_until 60 all_have_written "$1"; } # COUNT

all_have_written() { # COUNT
  ! process_is_gone "$load" || fail "fio ended: $(cat load.log)"
  tcmu-mem stats --json | jq -e "map(select(.writes >= $1)) | length == ${#devices[@]}" >/dev/null
}

# Memory is left out: the load changes it.
describe_disks() {
  tcmu-mem list --json | jq 'walk(if type == "object" then del(.used, .own, .shared) else . end)'
  tcmu-mem fault list faulty --json
}

# Today's program may add fields.
assert_no_field_changed() { # FILE FILE
  assert_eq "$(jq -nc --slurpfile old "$1" --slurpfile new "$2" \
    '$old | paths(type != "object" and type != "array") as $path | select(getpath($path) != ($new | getpath($path)))
     | [$path, getpath($path), ($new | getpath($path))]')" '' 'changed fields'
}

check_shared_disks() {
  nbdcopy "$url" copy
  cmp copy saved.img
  assert_block "$clone" 1 third
  assert_ge "$(listed clone .shared)" $((1 << 19)) 'shared bytes'
  assert_block "$kept" 0 second
  tcmu-mem rollback kept first
  assert_eq "$(disk_sum "$kept")" "$(cksum <data)" 'the first snapshot'
  tcmu-mem save kept@second copy
  cmp copy <(cat second && tail -c +513 data)
}

check_faulty_disk() {
  assert_block "$faulty" 100 second
  assert_sense 'Info fld=0x65 ' raw_read "$faulty" 100 2
  assert_fails block_read "$faulty" 200
  block_read "$faulty" 200
  assert_block "$faulty" 0 third
  tcmu-mem power-cut faulty
  tcmu-mem power-on faulty
  assert_block "$faulty" 0 second
}

check_what_was_saved() {
  local wwid name
  wwid=$(listed kept .wwid)
  iscsi_logout
  for name in $(disk_names); do tcmu-mem delete "$name"; done
  assert_eq "$(leftovers)" '' 'left over'
  targetcli_do "restoreconfig $PWD/saved.json"
  wait_until 30 is_in_state kept ready
  assert_eq "$(listed kept '"\(.wwid) \(.physical)"')" "$wwid 4096"
  assert_contains "$(listed clone .problem)" 'it was a clone'
  tcmu-mem save kept copy
  cmp copy data
  tcmu-mem create loaded --from saved.img --paths 0
  tcmu-mem save loaded copy
  cmp copy saved.img
}

take_over_from() { # COMMIT
  local today=$PATH devices=() device kept clone url faulty run load
  PATH=$PREPARED/$1:$PATH
  start_daemon
  assert_eq "$(readlink "/proc/$(daemon_pid)/exe")" "$PREPARED/$1/tcmu-mem"
  make_shared_disks
  make_loaded_disks
  make_faulty_disk
  start_run
  describe_disks >before
  load_all
  # Every path then has commands in flight at the kill.
  kill -STOP "$(daemon_pid)"
  sleep 0.3
  kill_daemon

  PATH=$today
  start_daemon
  await_all 140
  touch load.stop
  wait "$load" || fail "fio failed: $(cat load.log)"
  describe_disks >after
  assert_no_field_changed before after
  for device in "${devices[@]}"; do assert_eq "$(disk_sum "$device" 1)" "$(cksum <data)" "$device"; done
  check_shared_disks
  check_faulty_disk

  echo >proceed
  wait "$run"
  assert_lacks "$(disk_names)" "$(<run-name)"
  assert_eq "$(readlink "/proc/$(daemon_pid)/exe")" /usr/local/bin/tcmu-mem
  check_what_was_saved
}

take_over_from_each_release() {
  local commit commits name
  mapfile -t commits < <(releases)
  for commit in "${commits[@]}"; do
    if daemon_runs; then
      for name in $(disk_names); do tcmu-mem delete --force "$name"; done
      stop_daemon
    fi
    mkdir "/tmp/test/$commit"
    cd "/tmp/test/$commit" || exit
    head -c 1M /dev/urandom >data
    make_blocks second third
    take_over_from "$commit"
  done
}

# marks: new timeout=300
test_todays_daemon_takes_over_from_each_release() { take_over_from_each_release; }

# marks: long 6.1 one-cpu timeout=300
test_it_takes_over_on_a_kernel_without_ublk() { take_over_from_each_release; }
