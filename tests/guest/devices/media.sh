# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Removable disks and CD-ROMs.

# Prints the device's SCSI generic node, which does not lock the medium when it is opened.
generic() { echo "/dev/$(ls "/sys/block/${1#/dev/}/device/scsi_generic")"; } # DEVICE

make_iso() { # LABEL MEBIBYTES
  mkdir "$1"
  head -c "$2M" /dev/urandom >"$1/file"
  genisoimage -quiet -R -V "$1" -o "$1.iso" "$1"
}

# marks: long one-cpu
test_a_removable_disk_is_locked_ejected_and_changed() {
  local disk sg used
  start_daemon
  modprobe sg
  disk=$(tcmu-mem create d --size 8M --removable)
  sg=$(generic "$disk")
  echo , | sfdisk --quiet "$disk"
  udevadm settle
  mkfs.ext4 -q -L first "${disk}1"
  mkdir mnt
  mount "${disk}1" mnt
  echo kept >mnt/file
  assert_eq "$(listed d .locked)" true
  assert_sense 'Medium removal prevented' raw "$sg" '1b 00 00 00 02 00'
  assert_refused 'is mounted' tcmu-mem eject d

  eject "$disk"
  is_in_state d ejected
  kill_daemon
  start_daemon
  assert_sense 'Medium not present' raw_read "$sg" 0
  assert_sense 'No medium found' block_read "$disk" 0
  udevadm settle
  [[ ! -e /dev/disk/by-label/first ]]

  tcmu-mem insert d
  mount -o ro /dev/disk/by-label/first mnt
  assert_eq "$(<mnt/file)" kept
  umount mnt
  sg_prevent "$sg"
  tcmu-mem eject d --force
  [[ ! -e ${disk}1 ]]

  # An image that cannot be read leaves the old medium whole.
  truncate -s 4M second
  mkfs.ext4 -q -L second second
  gzip -c second | head -c -9 >cut.gz
  assert_fails tcmu-mem insert d --from cut.gz
  tcmu-mem insert d
  [[ -e /dev/disk/by-label/first ]]
  assert_refused "run 'tcmu-mem eject' first" tcmu-mem insert d --from second
  tcmu-mem snapshot d larger
  tcmu-mem eject d
  tcmu-mem insert d --from second
  cmp second /dev/disk/by-label/second
  assert_refused 'larger medium' tcmu-mem rollback d larger

  # A kill while an image loads leaves nothing of it.
  tcmu-mem eject d
  used=$(store_kib)
  mkfifo pipe
  tcmu-mem insert d --from - <pipe &
  exec 4>pipe
  head -c 6M /dev/urandom >&4
  kill_daemon
  exec 4>&-
  assert_fails_in_background $!
  start_daemon
  tcmu-mem insert d
  cmp second "$disk"
  wait_until 10 store_is_under $((used + 2048))
  assert_eq "$(tcmu-mem list --json | jq -c 'map([.name, .size])')" '[["d",4194304]]'
}

# marks: long one-cpu
test_another_initiator_hears_of_the_change() {
  local url disk
  url=$(tcmu-mem create d --size 1M --removable --via iscsi)
  tcmu-mem eject d
  assert_fails iscsi-readcapacity16 "$url"
  repeat_byte 07 2M | tcmu-mem insert d --from -
  qemu-io -f raw -c 'read -P 7 0 2M' "$url"
  disk=$(iscsi_login "$url")
  # An open device keeps the medium locked.
  exec 4<"$disk"
  assert_refused 'has locked' tcmu-mem eject d
  exec 4<&-
  tcmu-mem eject d
  assert_sense 'No medium found' block_read "$disk" 0
  tcmu-mem create fixed --size 1M --paths 0
  assert_refused 'fixed medium' tcmu-mem eject fixed
}

# marks: one-cpu
test_an_iso_mounts_is_ejected_and_is_changed() {
  local drive
  make_iso ONE 3
  make_iso TWO 1
  drive=$(tcmu-mem create cd --type cdrom --from ONE.iso)
  assert_matches "$drive" '^/dev/sr[0-9]+$'
  output=$(udevadm info --query property "$drive")
  for property in ID_CDROM_MEDIA_{CD=1,TRACK_COUNT_DATA=1,SESSION_COUNT=1} ID_FS_LABEL=ONE; do
    assert_contains "$output" "$property"
  done
  mkdir mnt
  mount -o ro "$drive" mnt
  cmp ONE/file mnt/file
  assert_refused 'is mounted' tcmu-mem eject cd
  umount mnt
  assert_refused "its disc's size" tcmu-mem resize cd 1G
  cmp ONE.iso "$drive"
  assert_sense 'Read-only' block_write "$drive" 0 ONE.iso

  eject "$drive"
  is_in_state cd ejected
  eject --traytoggle "$drive"
  is_in_state cd ready
  eject --traytoggle "$drive"
  is_in_state cd ejected
  # Linux closes the tray when the drive is opened, and reads the disc from the next open on.
  : <"$drive"
  cmp ONE.iso "$drive"

  # udev has locked the disc in, and answers the button.
  udevadm settle
  assert_eq "$(listed cd .locked)" true
  tcmu-mem eject cd
  [[ ! -e /dev/disk/by-label/ONE ]]
  assert_sense 'no medium found' mount -o ro "$drive" mnt
  tcmu-mem insert cd --from TWO.iso
  mount -o ro /dev/disk/by-label/TWO mnt
  cmp TWO/file mnt/file
  cmp TWO.iso "$drive"
  assert_quiet_kernel "Can't open blockdev" 'Capacity data has changed'
}

# marks: long one-cpu
test_qemu_boots_from_a_drive_that_is_passed_through() {
  local drive
  modprobe sg
  mkdir disc
  # mov al, 21h; out f4h, al: QEMU then exits with 2 * 21h + 1.
  unhex b021 e6f4 ebfe >disc/boot
  truncate -s 2048 disc/boot
  genisoimage -quiet -b boot -no-emul-boot -boot-load-size 4 -o disc.iso disc
  drive=$(tcmu-mem create cd --type cdrom --from disc.iso)
  for drive in "scsi-block $drive" "scsi-generic $(generic "$drive")"; do
    capture timeout 200 qemu-system-x86_64 -nodefaults -display none -m 32 -device isa-debug-exit,iobase=0xf4 \
      -device virtio-scsi-pci -drive "file=${drive#* },if=none,id=cd,format=raw,readonly=on" \
      -device "${drive% *},drive=cd,bootindex=0"
    assert_eq "$status" 67 "$drive: $output"
  done
}
