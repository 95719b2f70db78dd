# shellcheck shell=bash
# tcmu-mem and tcmu-runner on one machine.

bus_lists_both() {
  local handlers
  handlers=$(busctl call org.kernel.TCMUService1 /org/kernel/TCMUService1 org.freedesktop.DBus.ObjectManager \
    GetManagedObjects 2>&1) && [[ $handlers == */mem\"* && $handlers == */qcow\"* ]]
}

bus_lists_ours() { busctl introspect org.kernel.TCMUService1 /org/kernel/TCMUService1/mem org.kernel.TCMUService1 &>/dev/null; }

serves() { # DEVICE
  local sum
  sum=$(scribble "$1" 1)
  assert_eq "$(disk_sum "$1" 1)" "$sum" "$1"
}

# Makes a disk of each handler with targetcli, and sets ours and theirs to their devices.
create_with_both() { # SUFFIX
  wait_until 30 bus_lists_both
  truncate -s 8M "$1.raw"
  targetcli_do "/backstores/user:mem create name=ours$1 size=8M cfgstring=default" \
    "/backstores/user:qcow create name=theirs$1 size=8M cfgstring=$PWD/$1.raw"
  ours=$(plug_backstore "ours$1") theirs=$(plug_backstore "theirs$1")
  both_serve
}

both_serve() {
  wait_until 30 bus_lists_both
  serves "$ours"
  serves "$theirs"
}

restart_each() {
  stop_runner "$1"
  wait_until 30 bus_lists_ours
  start_runner
  both_serve
  stop_daemon "$1"
  start_daemon
  both_serve
}

# marks: timeout=300
test_tcmu_mem_first_and_either_restarts() {
  start_daemon
  start_runner
  create_with_both 1
  restart_each KILL
  ((!LONG)) || create_with_both 2
}

# marks: long timeout=300
test_tcmu_runner_first_and_either_restarts() {
  start_runner
  start_daemon
  create_with_both 1
  restart_each TERM
  serves "$(tcmu-mem create own --size 8M)"
}

# marks: long one-cpu
test_an_activatable_tcmu_runner_keeps_its_handlers() {
  make_runner_activatable
  start_daemon
  wait_until 30 bus_lists_both
  assert_matches "$(targetcli /backstores ls)" 'user:mem.*user:qcow'
}

# marks: long one-cpu
test_a_dead_tcmu_runner_hangs_no_delete() {
  start_daemon
  make_backstore older $((8 << 20))
  assert_eq "$(disk_names)" older
  tcmu-mem create own --size 8M --paths 0
  kill_daemon
  # It turns netlink replies on, and then never gives one.
  start_runner
  stop_runner
  assert_contains "$(dmesg | grep 'command reply support' | tail -n 1)" 'support 1'
  timeout 20 rmdir "$LIO/core/user_0/older"
  timeout 20 tcmu-mem delete --force own

  start_daemon
  make_backstore foreign $((8 << 20)) dev_config=qcow/nowhere
  start_runner
  stop_runner
  timeout 20 rmdir "$LIO/core/user_0/foreign"
}
