# shellcheck shell=bash disable=SC2016 # scripts expand their own
# Runs the commands of the manual's other pages as they are written.

write_my_test() { # SCRIPT
  write_my_tests "$1"
  mv my-tests my-test
}

# marks: long one-cpu
test_commands() {
  assert_matches "$(run_page docs/commands.md)" 'scratch .* 2G'
  assert_nothing_left
}

# marks: long one-cpu
test_scsi() {
  assert_matches "$(run_page docs/scsi.md)" 'Write same.*Block limits.*Caching.*Temperature'
}

# marks: long one-cpu timeout=200
test_devices() {
  local name
  for name in one two; do
    mkdir "$name" && echo "$name" >"$name/file"
    genisoimage -quiet -o "$name.iso" "$name"
  done
  head -c 1M /dev/urandom >other.img
  run_page docs/devices.md 'cmp "$drive" two.iso'
  tcmu-mem save card - | cmp -n 1M - other.img
  assert_eq "$(disk_names)" 'card cd dvd old smr stick twin worn'
}

# marks: long one-cpu
test_faults() {
  write_my_test 'for _ in $(seq 10); do sync "$DISK"; done; ! sync "$DISK" && : >saw-the-error'
  run_page docs/faults.md
  [[ -e saw-the-error ]] || fail 'the eleventh flush succeeded'
  assert_eq "$(findmnt --noheadings --output FSTYPE /mnt | tail -n 1) $(find /mnt -type f -size +0)" 'ext4 '
}

# marks: long one-cpu timeout=200
test_images() {
  make_image
  qemu-img convert -O qcow2 padded cloud.qcow2
  write_my_test 'echo changed | dd of="${1:-$DISK}" conv=fsync status=none'
  assert_contains "$(run_page docs/images.md)" "$(sha256sum <padded)"
  cmp disk.img padded
  zstd -dc disk.img.zst | cmp - padded
  qemu-img compare disk.qcow2 padded
  assert_fails qemu-img compare broken.qcow2 padded
}

# marks: long one-cpu
test_scsi_debug() {
  mkdir bin
  printf '#!/bin/sh -e\n%s\n' 'modprobe scsi_debug; lsblk --scsi --noheadings --output MODEL; rmmod scsi_debug' >bin/make
  chmod +x bin/make
  assert_eq "$(PATH=$PWD/bin:$PATH run_page docs/scsi-debug.md | xargs)" 'scsi_debug scsi_debug'
  assert_fails test -e /sys/module/scsi_debug
  rm -r /tmp/stand-ins
}



# marks: long one-cpu
test_sharing() {
  write_sudo
  write_my_test 'id -un; test -w "$DISK"'
  assert_matches "$(USER=nobody run_page docs/sharing.md 'tcmu-mem delete d')" $'^nobody\n/dev/sd'
  rm -r /run/job-17
  assert_nothing_left
}

# marks: long one-cpu
test_store() {
  run_page docs/store.md 'umount /mnt; mount "$disk" /mnt'
  assert_eq "$(</mnt/file)" data
}

# marks: long one-cpu
test_targetcli() {
  write_sudo
  remove_runner_policy
  install_bus_policy
  start_daemon
  make_image
  qemu-img convert -O qcow2 padded /srv/cloud.qcow2
  run_page docs/targetcli.md
  assert_eq "$(disk_names)" 'd e vm'
  wait_until 30 tcmu-mem save vm saved.img
  cmp -n "$(stat -c %s padded)" saved.img padded
  rm /srv/cloud.qcow2 /etc/dbus-1/system.d/org.kernel.TCMUService1.tcmu-mem.conf
}

# marks: long one-cpu spoils new
test_transports() {
  ip address add 192.0.2.7/32 dev lo
  echo twelve-letters >secret
  assert_matches "$(run_page docs/transports.md | xargs)" '^/dev/sd. /dev/ublkb. (iscsi://[^ ]* ){3}nbd\+unix:[^ ]* nbd://127.0.0.1:10809[^ ]* nbd://192.0.2.7:10809'
}

# marks: long one-cpu timeout=600
test_crash_testing() {
  assert_contains "$(run_doc_block docs/crash-testing.md 'Testing durability')" 'renameat(draft, config) was not on the disk'
  assert_contains "$(run_doc_block docs/crash-testing.md 'With no check')" 'big.log.gz'
  run_doc_block docs/crash-testing.md 'The log by itself'
  assert_eq "$(disk_names)" 'd then torn'
}

# marks: long one-cpu timeout=900
test_crash_systems() {
  assert_contains "$(run_doc_block docs/crash-systems.md 'Failed writes')" FAILED
  assert_contains "$(run_doc_block docs/crash-systems.md 'Your own stack')" file.gz
  run_doc_block docs/crash-systems.md Recordings
  assert_contains "$(<part.xml)" '<failure'
  assert_nothing_left
}
