# shellcheck shell=bash disable=SC2154,SC2016,SC2164,SC2103 # the assertions set $status and $output; the guest's shell expands; set -e
# `tcmu-mem vm` as its users meet it. Each boot takes seconds, so a test checks many things in one.

cache=$HOME/.cache/tcmu-mem/vm

# Sets $front and $qemu once the script has made the file `ready`.
start_machine() { # SCRIPT
  rm -f ready
  tcmu-mem vm -- sh -c "$1" 2>errors &
  front=$!
  wait_until 300 test -e ready
  qemu=$(<"/proc/$front/task/$front/children") qemu=${qemu% }
  assert_contains "$(<"/proc/$qemu/comm")" qemu
}

has_ended() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; } # PID

await_status() { # STATUS
  status=0
  wait "$front" || status=$?
  assert_eq "$status" "$1" "$(<errors)"
  wait_until 10 has_ended "$qemu"
}

test_two_jobs_share_an_empty_cache_and_one_is_linked_dynamically() {
  local first
  rm -rf "$cache"
  tcmu-mem run --vm --size 8M -- sh -c 'echo one | dd of="$DISK" conv=fsync status=none; head -c 4 "$DISK"' >one 2>one.said &
  first=$!
  assert_contains "$(ldd "$PROJECT/../dynamic/tcmu-mem")" libc.so
  "$PROJECT/../dynamic/tcmu-mem" run --vm --size 8M -- sh -c 'blockdev --getsize64 "$DISK"; : --vm' >two 2>two.said ||
    fail "$(<two.said)"
  wait "$first" || fail "$(<one.said)"
  assert_eq "$(cat one two)" $'one\n8388608'
  assert_eq "$(find "$cache" -mindepth 1 -maxdepth 1 -type d | wc -l)" 1 kernels
  assert_le "$(cat ./*.said | grep -c fetching)" 1
  assert_eq "$(cat ./*.said | grep -c emulated)" "$(tcmu-mem doctor | grep -c emulated)"
}

test_the_command_has_the_callers_arguments_environment_streams_and_files() {
  local odd=$'a,b=c "d\'\n\xff $(e) \\' temporary
  # The first machine of a cache says more.
  [[ -d $cache ]] || tcmu-mem vm -- true
  mkdir "$odd" 'also,kept' closed
  temporary=$(mktemp -p /tmp)
  echo from-tmp >"$temporary"
  echo from-home >~/file
  head -c 3M /dev/urandom >random
  cd "$odd"
  umask 027
  status=0
  ODD=$odd TCMU_MEM_DIR=$PWD/instance tcmu-mem vm --cpus 2 --memory 600M --writable ../also,kept -- bash -c '
    printf "%s\0" "$ODD" "$PWD" "${TCMU_MEM_DIR-}" "$(id -u)" "$(nproc)" "$(ls /sys/class/net)" "${@:3}" >facts
    cat "$1" ~/file >../also,kept/seen
    echo changed | tee "$1" ~/file "$2" >/dev/null
    mount -o remount,rw / && rm ../random
    tee /dev/stderr | tac
    exit 42' bash "$temporary" ../closed/report "$odd" '' <../random >../out 2>../errors || status=$?
  assert_eq "$status" 42 "$(tail -n 1 ../errors | strings)"
  printf '%s\0' "$odd" "$PWD" '' 0 2 lo "$odd" '' | cmp - facts
  assert_eq "$(stat -c '%u %a' facts)" "$EUID 640"
  cd ..
  tac random | cmp - out
  head -c 3M errors | cmp - random
  assert_matches "$(tail -c +$(((3 << 20) + 1)) errors)" 'closed/report" was written only in the machine'
  assert_eq "$(cat also,kept/seen)" $'from-tmp\nfrom-home'
  assert_eq "$(cat "$temporary" ~/file && ls closed)" $'from-tmp\nfrom-home'
  rm "$temporary"
}

test_signals_reach_the_command_and_a_kill_ends_qemu() {
  start_machine 'trap "echo usr1 >got" USR1; : >ready; while :; do sleep 0.2; done'
  kill -USR1 "$front"
  wait_until 30 test -s got
  kill -TERM "$front"
  await_status 143

  start_machine ': >ready; sleep 600'
  kill -KILL "$front"
  await_status 137
}

test_a_terminal_has_its_size_and_its_keys() {
  cat >inside <<'SCRIPT'
trap 'echo interrupted; exit 7' INT
[ -t 0 ] && [ -t 1 ] && [ ! -t 2 ] && stty size </dev/tty && : >ready
read -r line && echo "read $line" && : >has-read
while :; do sleep 0.2; done
SCRIPT
  { wait_until 300 test -e ready && echo words && wait_until 60 test -e has-read && printf '\3' && wait_until 60 test -e after; } |
    script -qec 'stty rows 31 cols 97; stty -g >before; tcmu-mem vm -- sh inside 2>errors; echo "status $?"; stty -g >after' /dev/null >shown
  assert_eq "$(tr -d '\r' <shown)" $'31 97\nwords\nread words\n^Cinterrupted\nstatus 7'
  cmp before after
}

test_a_panic_and_a_lack_of_memory_are_named() {
  capture tcmu-mem vm -- sh -c 'echo c >/proc/sysrq-trigger'
  assert_eq "$status" 125
  assert_matches "$output" 'console: .*Kernel Offset.*kernel panicked: sysrq triggered crash'
  capture timeout 200 tcmu-mem vm --memory 256M -- tail /dev/zero
  assert_eq "$status" 137
  assert_matches "$output" 'console: .*Killed process.*ran out of memory; give it more with --memory'
  capture tcmu-mem vm --memory 900T -- true
  assert_matches "$status $output" '^125 .*QEMU ended.*memory'
}

# In some boots the last allocation is 9p's, which cannot call the OOM killer.
# marks: long
test_a_lack_of_memory_never_hangs_the_machine() {
  for _ in $(seq 12); do
    capture timeout 200 tcmu-mem vm --memory 256M -- tail /dev/zero
    assert_eq "$status" 137 "$output"
  done
}

test_the_readmes_first_screen() {
  capture tcmu-mem vm -- bash -ec "$(declare -f); run_doc_block README.md tcmu-mem; run_doc_block README.md tcmu-mem 2"
  assert_eq "$status" 0 "$output"
  assert_matches "$output" 'No data available.*FAILED: the check exited with 1'
}

test_every_transport_serves_in_a_container_with_no_rights_and_no_kmod() {
  cat >disks <<'SCRIPT'
mount -t tmpfs tmpfs /tmp
head -c 1M /dev/urandom >/tmp/data
for via in loop ublk nbd; do
  disk=$(tcmu-mem create "$via" --size 8M --via "$via")
  dd if=/tmp/data of="$disk" bs=1M oflag=direct status=none
  dd if="$disk" bs=1M count=1 iflag=direct status=none | cmp - /tmp/data
  echo "$disk"
done
tcmu-mem create iscsi --size 8M --via iscsi
readlink -f /dev/disk/by-id/wwn-*
SCRIPT
  mkdir empty-cache
  XDG_CACHE_HOME=$PWD/empty-cache unshare --user --map-root-user --mount bash -ec '
    mount --bind "$PWD" "$PWD" && cd "$PWD"
    mount --bind /dev/null "$(realpath /sbin/modprobe)"
    [[ ! -e /dev/kvm ]] || mount --bind -o ro,nodev /dev/null /dev/kvm
    mount -o remount,bind,ro /
    [[ ! -w $HOME ]] || mount --bind -o ro "$HOME" "$HOME"
    setpriv --bounding-set -all --inh-caps -all --no-new-privs bash -ec "
      grep -q ^CapEff:.0000000000000000 /proc/self/status
      tcmu-mem run --size 8M -- true 2>refusal || tcmu-mem vm -- sh -e disks"' >shown
  assert_matches "$(<shown)" $'^/dev/sda\n/dev/ublkb0\n/dev/nbd[0-9]+\niscsi://127.0.0.1[^\n]*\n/dev/sda$'
  assert_contains "$(<refusal)" --vm
}

test_what_cannot_work_says_what_to_do() {
  export TCMU_MEM_DIR=$PWD/instance
  assert_refused --vm tcmu-mem run --size 8M -- true
  assert_refused --vm tcmu-mem crash --run true --check true
  assert_refused 'tcmu-mem vm' tcmu-mem create d --size 8M
  assert_contains "$(tcmu-mem doctor)" --vm
  assert_refused 'install QEMU' env PATH="$PROJECT/../bin" tcmu-mem vm -- true
  assert_refused 'give --kernel' tcmu-mem vm --kernel 0.0-none -- true
  assert_refused 'give --kernel' tcmu-mem vm --kernel . -- true
  assert_refused 'give --kernel' tcmu-mem vm --kernel "$PROJECT/README.md" -- true
  assert_refused 'cannot share' tcmu-mem vm --writable missing -- true
  assert_refused 'needs its own' tcmu-mem vm --writable / -- true
  assert_eq "$status" 125
  assert_refused 'at least 256M' tcmu-mem vm --memory 2 -- true
  assert_eq "$status" 2
}

# marks: long
test_a_kernel_may_be_a_package_or_a_build_tree() {
  local modules release
  tcmu-mem vm -- true
  modules=$(echo "$cache"/*/lib/modules/*) release=${modules##*/}
  mkdir -p tree/{include/config,arch/{x86,arm64}/boot} package/{boot,lib/modules}
  cp -al "$modules"/kernel/* "$modules"/modules.builtin* tree/
  (cd tree && find . -name '*.ko' -printf '%P\n' | sed 's/\.ko$/.o/') >order && mv order tree/modules.order
  echo "$release" >tree/include/config/kernel.release
  tee tree/arch/{x86/boot/bzImage,arm64/boot/Image} <"$modules/../../../image" >"package/boot/vmlinuz-$release"
  cp -al "$modules" package/lib/modules/
  tar -C package -cf kernel.tar .
  for kernel in tree kernel.tar; do
    assert_eq "$(XDG_CACHE_HOME=$PWD/cache tcmu-mem vm --kernel "$kernel" -- tcmu-mem run --size 8M -- uname -r)" "$release"
  done
}

# marks: long
test_output_that_is_lost_and_a_qemu_that_is_killed_are_no_pass() {
  assert_refused "cannot write the command's output" sh -c 'tcmu-mem vm -- echo lost >/dev/full'
  assert_eq "$status" 125
  assert_refused "cannot read the command's input" tcmu-mem vm -- cat <.
  capture bash -o pipefail -c 'tcmu-mem vm -- yes | head -n 1'
  assert_eq "$status $output" '141 y'
  capture tcmu-mem vm -- no-such-program
  assert_eq "$status" 127
  start_machine ': >ready; sleep 600'
  kill -KILL "$qemu"
  await_status 125
  assert_contains "$(<errors)" 'QEMU was killed'
}

# marks: long
test_the_github_recipes_last_step() {
  write_my_tests 'blkid --probe --output value --match-tag TYPE "$1"'
  assert_eq "$(sh -ec "$(sed -n 's/^ *- run: \(tcmu-mem run --vm\)/\1/p' "$PROJECT/docs/recipes.md")")" ext4
}

# marks: long
test_the_demo_shows_its_disk() {
  assert_matches "$(TCMU_MEM_PROGRAM=$(command -v tcmu-mem) "$PROJECT/targetcli-scripts/demo" --guest)" \
    '/dev/sd[a-z]+ +1G.*write: IOPS=[1-9].*DIRECT_ACCESS'
}
