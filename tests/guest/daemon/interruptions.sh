# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# The daemon is killed in the middle of `create` and `delete`. The next one leaves nothing of that disk,
# and another disk only pauses.

start_bystander() {
  start_daemon
  # Shorter than the other disk's, so that a successor which waits that one out fails a read of this one.
  bystander=$(tcmu-mem create bystander --size 8M --timeout 20s)
  sum=$(scribble "$bystander" 1)
  udevadm settle
  before=$(leftovers)
}

only_the_bystander_is_left() { [[ $(leftovers) == "$before" ]]; }

recover() { # WHERE
  local reader
  disk_sum "$bystander" 1 >read-meanwhile &
  reader=$!
  start_daemon
  wait "$reader"
  assert_eq "$(<read-meanwhile)" "$sum" "the other disk, after a kill $1"
  (wait_until 10 only_the_bystander_is_left) || fail "a kill $1 has left: $(diff <(echo "$before") <(leftovers))"
}

# Has the daemon killed as one of its threads enters a system call for the Nth time, and sets $status to
# that of the command, which is 0 if no thread got that far.
kill_at() { # CALL N ARGUMENT...
  local pid tracer
  pid=$(daemon_pid)
  strace --follow-forks --detach-on=execve --attach="$pid" --trace="$1" --inject="$1:signal=KILL:when=$2" \
    --output=/dev/null 2>strace.log &
  tracer=$!
  wait_until 30 is_traced "$pid"
  capture tcmu-mem "${@:3}"
  if ((status == 0)); then kill "$tracer"; else assert_contains "$output" 'the daemon ended'; fi
  wait "$tracer" || true
  ((status == 0)) || wait_until 10 process_is_gone "$pid"
}

# Each of their steps in configfs makes or removes a folder.
kill_at_each_step() {
  local step stride
  stride=$(rounds 3 1)
  start_bystander
  for ((step = 1; ; step += stride)); do
    kill_at mkdir "$step" create d --size 8M
    ((status != 0)) || break
    recover "at step $step of create"
  done
  assert_ge "$step" 5 'the steps of create'
  for ((step = 1; ; step += stride)); do
    kill_at rmdir "$step" delete d
    ((status != 0)) || break
    recover "at step $step of delete"
    tcmu-mem create d --size 8M
  done
  assert_ge "$step" 5 'the steps of delete'
  assert_eq "$(disk_names)" bystander
}

# marks: long timeout=240
test_a_kill_at_each_step_of_create_and_delete() { kill_at_each_step; }

# Its folders bear its tag only from their second step on.
# marks: long spoils timeout=240
test_a_kill_at_each_step_in_a_second_instance() {
  export TCMU_MEM_DIR=/tmp/second
  kill_at_each_step
}

test_a_kill_while_the_kernel_waits_for_the_disk() {
  start_bystander
  tcmu-mem create d --size 8M &
  kill_daemon_under_its_helper
  recover 'during the scan'

  mkfs.ext4 -q "$(tcmu-mem create d --size 16M)"
  mkdir mnt
  mount /dev/disk/by-id/tcmu-mem-d mnt
  head -c 1M /dev/urandom >mnt/unwritten
  tcmu-mem delete --force d &
  kill_daemon_under_its_helper
  recover 'during the unmount'
  assert_lacks "$(</proc/mounts)" "$PWD/mnt"
  assert_eq "$(disk_names)" bystander
}

has_two_luns() { [[ $(compgen -G "$LIO/loopback/*/tpgt_1/lun/lun_0" | wc -l) == 2 ]]; }

# While a ring is blocked the scan of a new path gets BUSY, and goes on trying with configfs locked.
# marks: long one-cpu
test_a_daemon_that_waits_behind_its_own_scan_can_be_killed() {
  local disk sum pid
  start_daemon
  disk=$(tcmu-mem create d --size 8M) pid=$(daemon_pid)
  sum=$(scribble "$disk" 1)
  udevadm settle
  echo 1 >"$(backstore_path d)/action/block_dev"
  tcmu-mem attach d &
  wait_until 20 has_two_luns
  sleep 1
  tcmu-mem list &
  wait_until 10 has_a_blocked_thread "$pid"
  kill -KILL "$pid"
  wait_until 12 process_is_gone "$pid"
  start_daemon
  assert_eq "$(listed d '.paths[].device') $(disk_sum "$disk" 1)" "$disk $sum"
}
