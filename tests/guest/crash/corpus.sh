# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $output, and a program's file its variables
# The wrong programs of tests/corpus and their mended twins. Each file there sets these:
#
#   setup, wrong, mended, check, marks   the commands and flags of its test
#   class, call, function                what the report must say of the wrong one
#   hidden_on                            a filesystem that cannot show its bug

prepare_on_host() {
  # shellcheck source=tests/harness/host.sh
  source tests/harness/host.sh
  have_tool go || install_tools golang || true
  need_tools cc go
  cc -g -Og -fno-inline -pthread -o "$PREPARED/dynamic" tests/corpus/programs.c
  cc -g -O2 -fno-inline -pthread -static -o "$PREPARED/static" tests/corpus/programs.c
  cc -g -O0 -static -fno-stack-clash-protection -o "$PREPARED/callers" tests/corpus/callers.c
  CGO_ENABLED=0 go build -o "$PREPARED/publish" tests/corpus/publish.go
}

# Sets the variables of its file, and $flags.
load_program() { # NAME
  setup='' check='' marks='' function='' hidden_on=''
  # shellcheck source=/dev/null
  source "$PROJECT/tests/corpus/$1.sh"
  flags=(${setup:+--setup "$setup"} ${check:+--check "$check"} ${marks:+--marks "$marks"})
  # Programs start slowly from a shared folder.
  [[ -d corpus ]] || cp -r "$PREPARED" corpus
  export CORPUS=$PWD/corpus
}

program_names() { basename -s .sh "$PROJECT"/tests/corpus/*.sh; }

assert_caught() { # FILESYSTEM NAME...
  local name
  for name in "${@:2}"; do
    load_program "$name"
    [[ $hidden_on != "$1" ]] || continue
    echo "$name"
    if [[ $function ]]; then randomize_addresses; else randomize_addresses 0; fi
    crash_exits_with 1 --fs "$1" --states 60 "${flags[@]}" --run "$wrong"
    assert_cause "$class" "$call" "$function"
  done
}

assert_twins_pass() { # FILESYSTEM STATES NAME...
  local name
  for name in "${@:3}"; do
    load_program "$name"
    echo "$name"
    crash_exits_with 0 --fs "$1" --states "$2" "${flags[@]}" --run "$mended"
  done
}

all_are_caught() { # FILESYSTEM
  local names
  mapfile -t names < <(program_names)
  assert_ge "${#names[@]}" 15 programs
  start_daemon
  assert_caught "$1" "${names[@]}"
}

all_twins_pass() { # FILESYSTEM
  local names
  mapfile -t names < <(program_names)
  assert_twins_pass "$1" 300 "${names[@]}"
}

# marks: ci one-cpu timeout=1500
test_every_wrong_program_fails_on_ext4() { all_are_caught ext4; }
# marks: long 6.12 one-cpu timeout=600
test_every_wrong_program_fails_on_xfs() { all_are_caught xfs; }
# marks: long 6.12 one-cpu timeout=600
test_every_wrong_program_fails_on_btrfs() { all_are_caught btrfs; }

# marks: one-cpu
test_a_mended_program_raises_no_alarm() { assert_twins_pass ext4 60 count-before-append; }

# marks: long 6.12 one-cpu timeout=1200
test_every_twin_passes_on_ext4() { all_twins_pass ext4; }
# marks: long 6.12 one-cpu timeout=1200
test_every_twin_passes_on_xfs() { all_twins_pass xfs; }
# marks: long 6.12 one-cpu timeout=1200
test_every_twin_passes_on_btrfs() { all_twins_pass btrfs; }

# marks: long one-cpu
test_a_call_is_given_to_its_own_caller() {
  randomize_addresses
  crash_exits_with 1 --states 10 --schedules lazy --setup ': >$MNT/file' \
    --run "$PREPARED/callers"' $MNT/file && tcmu-mem mark saved' --check '[ ! -s $MARKS ] || grep -qx xx $MNT/file'
  assert_eq "$(reported '.causes[0].culprit.stack[:2] | map(.function)')" '["put","unsynced"]'
}

# marks: long one-cpu
test_a_rename_races_with_writeback_after_many_others() {
  load_program replace-before-data
  crash_exits_with 1 --states 200 --schedules mixed "${flags[@]}" \
    --run 'cd $MNT && for step in $(seq 10); do echo $step >next && mv next progress; done && '"$wrong"
  assert_cause "$class" "$call" "$function"
}

# The state exists only if the commit comes after btrfs's worker has recorded the extent.
# marks: long one-cpu timeout=400
test_a_torn_append_is_found_on_btrfs_every_time() {
  start_daemon
  load_program long-append
  local size
  # btrfs keeps the smaller file inline.
  for size in 4096 4; do
    for _ in {1..20}; do
      crash_exits_with 1 --fs btrfs --states 6 --schedules mixed --setup "${setup/4K/$size}" --check "$check" --run "$wrong"
    done
  done
}

# marks: one-cpu
test_no_writeback_waits_in_vain_for_btrfs() {
  crash_exits_with 0 --fs btrfs --states 1 --check true --run 'cd $MNT && echo small >inline && sync inline &&
    touch compressed && chattr +c compressed && seq 9000 >>compressed && seq 5000 >>compressed && sync compressed &&
    dd if=/dev/zero of=table bs=8K count=1 seek=4K oflag=seek_bytes && echo header 1<>table && sync table &&
    for page in 1 3 2 0; do dd if=/dev/zero of=shuffled bs=4K count=1 seek=$page conv=notrunc; done && sync shuffled'
  assert_lacks "$(reported .warnings)" 'not followed'
}

# Reaches a failing state of a program with no `crash`: STEPS are its first calls, with the kernel's own timer or
# calls in between. After the power cut the program's own check must fail.
assert_real() { # NAME STEPS [CHECK]
  local disk
  load_program "$1"
  export MNT=$PWD/mnt MARKS=$PWD/marks
  disk=$(tcmu-mem create d --size 32M --block-size 4096 --cache volatile)
  mkdir -p "$MNT" && : >"$MARKS" && mkfs.ext4 -q -b 4096 "$disk"
  mount "$disk" "$MNT" && sh -c "$setup" && umount "$MNT"
  mount -o commit="${COMMIT:-1}" "$disk" "$MNT"
  sh -c "${3:-$check}" || fail "$1: the check fails with no crash"
  (cd "$MNT" && eval "$2")
  # A disk may empty its cache at any time.
  sg_sync "$disk"
  tcmu-mem power-cut d
  umount "$MNT"
  tcmu-mem power-on d
  mount "$disk" "$MNT"
  assert_fails sh -c "${3:-$check}"
  umount "$MNT"
  tcmu-mem delete d
}

write_back() { xfs_io -r -c "sync_range -w $2 $3" -c "sync_range -a $2 $3" "$1"; } # FILE OFFSET LENGTH

# marks: long one-cpu
test_a_state_of_each_class_is_real() {
  start_daemon
  assert_real overwrite ': >config; sleep 3'
  assert_real data-before-log 'echo 1 1<>log; echo 1 1<>data; write_back data 0 4k'
  assert_real long-append 'sh -c "${wrong/,fsync/}"; write_back log 4k 4k; sleep 3'
  assert_real long-overwrite 'sh -c "${wrong/,fsync/}"; write_back page 0 8k' '[ $(sort -u $MNT/page | wc -l) = 1 ]'
  assert_real replace-before-data 'echo new >draft; tcmu-mem fault add d delay --on write --delay 20s --count 1; mv draft config; sleep 3'
  assert_real no-fsync 'echo 1 1<>balance; echo saved >"$MARKS"; sleep 3'
  COMMIT=60 assert_real rename-not-synced 'echo new >draft; sync draft; mv draft config; echo saved >"$MARKS"'
}
