# shellcheck shell=bash
# The scsi_debug tests of util-linux and parted, unchanged, through the stand-ins.

prepare_on_host() {
  local package folder
  for package in util-linux parted; do
    folder=$(tests/suites/fetch "$package")
    tar -cf "$PREPARED/$package.tar" -C "$folder" .
  done
}

# A skip is a failure, of the whole test or of a part.
util_linux_test() { # FILE
  local status=0
  "$1" --use-system-commands --builddir="$PWD" --srcdir="$PWD" --parsable --show-diff >said 2>&1 || status=$?
  cat said
  [[ $status == 0 && $(<said) == *' OK'* && ! $(<said) =~ SKIPPED|FAILED ]]
}

# A skip has the status 77.
parted_test() ( # FILE
  # On an emulated CPU udev takes too long over the thousands of events of these last tests.
  if [[ $1 == tests/t90[34]* && -e /run/udev/control ]]; then udevadm control --exit && rm -f /run/udev/control; fi
  cd tests || exit
  abs_top_builddir=${PWD%/*} abs_top_srcdir=${PWD%/*} abs_srcdir=$PWD srcdir=. top_srcdir=.. built_programs=parted AWK=awk \
    CONFIG_HEADER=${PWD%/*}/lib/config.h ENABLE_DEVICE_MAPPER=yes PARTED_TEST_NAME=test PATH=$PWD:$PATH bash "../$1" 9>&2
)

# Whichever test does not pass on our disks is run on the real module, and must not pass there either.
assert_suite_passes() { # RUNNER LEAST-PASSED FILE...
  local file ours failed=() worse=()
  ours=$(tcmu-mem stand-ins stand-ins):$PATH
  start_daemon
  for file in "${@:3}"; do
    PATH=$ours "$1" "$file" &>our-log || failed+=("$file")
    [[ ! -e /sys/module/scsi_debug ]] || fail "$file has loaded the real module"
    ! has_disks scsi_debug || tcmu-mem delete --force scsi_debug
    [[ ${failed[*]} == *"$file" ]] || continue
    if "$1" "$file" &>theirs; then worse+=("$file"); else echo "$file fails on scsi_debug too: $(tail -n 4 theirs)"; fi
    echo "$file on ours: $(tail -n 30 our-log)"
  done
  echo "$(($# - 2 - ${#failed[@]})) of $(($# - 2)) passed"
  assert_eq "${worse[*]}" '' 'pass only on scsi_debug'
  assert_ge $(($# - 2 - ${#failed[@]})) "$2" 'tests passed'
  assert_ge "$(grep -c 'scsi_debug: new disk' /tmp/daemon.log)" "$2" 'disks made'
}

# marks: long 6.12 one-cpu spoils timeout=500
test_util_linux() {
  local files
  tar -xf "$PREPARED/util-linux.tar"
  mapfile -t files < <(grep -rl ts_scsi_debug_init "$PWD/tests/ts" | sort)
  install uuidgen /usr/local/bin/
  modprobe loop
  assert_suite_passes util_linux_test 22 "${files[@]}"
}

# marks: long 6.12 one-cpu spoils timeout=500
test_parted() {
  local files
  tar -xf "$PREPARED/parted.tar"
  mapfile -t files < <(grep -l scsi_debug_setup_ tests/t[0-9]*.sh)
  modprobe -a dm-mod md-mod
  assert_suite_passes parted_test 17 "${files[@]}"
}
