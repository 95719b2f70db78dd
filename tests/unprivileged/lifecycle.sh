# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# A command happens whole or not at all, and touches only what is its own. tests/commands has the random pairs.

is_gone() { [[ ! -e /proc/$1 || $(<"/proc/$1/stat") == *') Z '* ]]; } # PID

test_a_reused_socket_is_the_new_disks_alone() {
  local url
  io "$(tcmu-mem create job1 --size 1M --via nbd --listen d.sock)" 'write -P 1 0 64k'
  rm d.sock
  assert_eq "$(listed job1 .device)" null
  
  url=$(TCMU_MEM_DIR=other tcmu-mem create job2 --size 1M --via nbd --listen d.sock)
  io "$url" 'write -P 2 0 64k'
  crash_daemon
  tcmu-mem delete job1
  io "$url" 'read -P 2 0 64k'
}

test_a_daemon_whose_folder_is_removed_frees_its_store_and_spares_its_successor() {
  local pid store url
  io "$(tcmu-mem create old --size 1M --via nbd --listen old.sock)" 'write 0 1M'
  pid=$(<tcmu-mem/lock) store=$(realpath tcmu-mem/store)
  kill -STOP "$pid"
  rm -r tcmu-mem
  url=$(tcmu-mem create new --size 1M --via nbd --listen new.sock)
  io "$url" 'write -P 3 0 64k'
  kill -CONT "$pid"
  wait_until 30 is_gone "$pid"
  [[ ! -e old.sock && ($store == "$PWD"/* || ! -e $store) ]]
  assert_eq "$(listed new .state)" ready
  crash_daemon
  io "$url" 'read -P 3 0 64k'
}

test_a_removed_socket_or_lock_loses_no_disk() {
  local pid url
  url=$(tcmu-mem create d --size 1M --via nbd --listen d.sock)
  io "$url" 'write -P 4 0 64k'
  pid=$(<tcmu-mem/lock)
  rm tcmu-mem/control.sock
  wait_until 30 tcmu-mem list
  rm tcmu-mem/lock
  tcmu-mem create e --size 1M --paths 0
  wait_until 30 is_gone "$pid"
  tcmu-mem create f --size 1M --paths 0
  io "$url" 'read -P 4 0 64k'
}

test_a_refused_rollback_fails_no_held_write() {
  local url
  url=$(tcmu-mem create d --size 1M --record --via nbd --listen d.sock)
  tcmu-mem snapshot d s
  tcmu-mem fault add d hang --on write
  io "$url" 'write -P 5 0 4k' &
  wait_until 30 has_hits d 1 1
  assert_refused 'is recording' tcmu-mem rollback d s
  tcmu-mem fault clear d
  wait $!
  io "$url" 'read -P 5 0 4k'
}

store_holds() { (($(du --summarize -k tcmu-mem/store/ | cut -f1) >= $1)); } # KIB
store_is_free() { ! store_holds 1024; }

test_deleting_a_disk_ends_its_load() {
  local command
  head -c 24M /dev/urandom >raw && qemu-img convert -O qcow2 raw image && mkfifo pipe
  start_daemon
  for command in 'create d --paths 0' 'insert d'; do
    [[ $command == create* ]] || { tcmu-mem create d --size 1M --removable --paths 0 && tcmu-mem eject d; }
    # shellcheck disable=SC2086 # the words of a command
    tcmu-mem $command --from pipe 2>said &
    exec 7>pipe
    head -c 20M image >&7
    wait_until 30 store_holds 8192
    tcmu-mem delete d
    wait_until 30 store_is_free
    exec 7>&-
    assert_fails_in_background $!
    assert_contains "$(<said)" deleted
  done
}

test_healing_costs_each_write_the_same_and_outlives_a_kill() {
  local url writes before cost=()
  tcmu-mem create kept --size 1M --paths 0
  for writes in 300 3000; do
    url=$(tcmu-mem create d --size 1G --via nbd --listen d.sock --fault 'bad-sector --lba 0-99999')
    before=$(awk '/^wchar/ { print $2 }' "/proc/$(<tcmu-mem/lock)/io")
    qemu-img bench -f raw -w -c $writes -s 4k -S 8k --pattern 1 "$url"
    cost[writes]=$(($(awk '/^wchar/ { print $2 }' "/proc/$(<tcmu-mem/lock)/io") - before))
    crash_daemon
    assert_eq "$(tcmu-mem fault list d --json | jq '.[0].bad_blocks')" $((100000 - 8 * writes))
    io "$url" "read -P 1 $((8 * writes - 8))k 4k"
    assert_fails io "$url" "read $((8 * writes - 4))k 4k"
    # A later rule is not healed by what came before it.
    tcmu-mem fault add d bad-sector --lba $((16 * writes - 16))
    crash_daemon
    assert_fails io "$url" "read $((8 * writes - 8))k 4k"
    tcmu-mem delete d
  done
  assert_le "${cost[3000]}" $((11 * cost[300])) 'bytes that the daemon wrote'
}

test_a_clone_turns_off_what_it_would_inherit() {
  tcmu-mem create d --size 1M --rotational --removable --allow-erase --limit 512K --paths 0
  tcmu-mem clone d e --no-rotational --no-removable --no-limit --paths 0
  assert_eq "$(listed e '[.rotational, .removable, .limit, .allow_erase] | tojson')" '[false,false,null,true]'
  assert_refused '--rotational and --no-rotational' tcmu-mem clone d f --rotational --no-rotational
}

test_a_lack_of_memory_is_named_by_its_cause() {
  head -c 64K /dev/urandom >image
  xz --lzma2=dict=1GiB,mf=hc3 <image >image.xz
  zstd --long=30 <image >image.zst
  tcmu-mem create d --size 1M --paths 0
  for file in image.xz image.zst; do
    assert_refused 'not enough memory' prlimit --as=$((700 << 20)) tcmu-mem create e --from "$file" --paths 0
  done
  prlimit --pid "$(<tcmu-mem/lock)" --as=$((2 << 30))
  assert_refused 'address space' tcmu-mem create e --size 1M --paths 0
}
