# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Disks side by side, their paths, and who may reach them.

# marks: one-cpu
test_a_mounted_disk_grows_and_cannot_be_deleted() {
  local one two sum
  one=$(tcmu-mem create one --size 320M --serial first)
  two=$(tcmu-mem create two --size '1.5 GiB' --block-size 4096 --serial second)
  assert_eq "$(blockdev --getsize64 --getss "$one" | xargs)" "$((320 << 20)) 512"
  assert_eq "$(blockdev --getsize64 --getss "$two" | xargs)" "$((1536 << 20)) 4096"
  assert_contains "$(sg_vpd --page=sn "$one")" first
  assert_contains "$(sg_vpd --page=sn "$two")" second

  mkfs.xfs -q "$one"
  mkdir mnt
  mount "$one" mnt
  sum=$(scribble mnt/file 2)
  tcmu-mem resize one 1G
  xfs_growfs mnt
  assert_ge "$(findmnt --bytes --noheadings --output SIZE mnt | xargs)" $((900 << 20))
  assert_fails tcmu-mem resize one 512M
  assert_refused "mounted on \"$PWD/mnt\"" tcmu-mem delete one
  assert_eq "$(disk_sum mnt/file)" "$sum"
  umount mnt
  tcmu-mem delete one
  assert_eq "$(disk_names)" two
}

# marks: long one-cpu
test_a_program_of_udevs_is_no_user_of_a_disk() {
  local disk
  disk=$(tcmu-mem create d --size 8M)
  cp /bin/sleep udev-test
  ./udev-test 600 3<"$disk" &
  wait_until 10 grep -q udev "/proc/$!/comm"
  assert_refused 'open in "udev-test"' tcmu-mem delete d
  kill $!
  wait $! || true

  # shellcheck disable=SC2016 # the script expands it
  printf '#!/bin/sh\nexec 3<"$1"\ntouch %s/opened\nsleep 5\n' "$PWD" >probe && chmod +x probe
  mkdir -p /run/udev/rules.d
  trap 'rm /run/udev/rules.d/99-probe.rules; udevadm control --reload' EXIT
  echo "ACTION==\"change\", KERNEL==\"${disk##*/}\", RUN+=\"$PWD/probe $disk\"" >/run/udev/rules.d/99-probe.rules
  udevadm control --reload
  udevadm trigger "$disk"
  wait_until 20 test -e opened
  tcmu-mem delete d
}

# marks: long timeout=240
test_multipath_rides_out_a_pulled_path() {
  local paths map sum
  modprobe -a dm-multipath dm-service-time
  mapfile -t paths < <(tcmu-mem create d --size 16M --paths 2)
  multipath "${paths[0]}"
  map=/dev/mapper/$(disk_field d wwid)
  assert_contains "$(dmsetup deps "$map")" '2 dependencies'
  start_load "$map" "$map"
  # The path that carries the load, so that the other has to take over.
  if (($(awk '{ print $5 }' "/sys/block/${paths[0]#/dev/}/stat") == 0)); then paths=("${paths[1]}" "${paths[0]}"); fi
  tcmu-mem detach d "${paths[0]}"
  finish_load
  assert_fails test -e "${paths[0]}"
  assert_eq "$(realpath /dev/disk/by-id/tcmu-mem-d)" "${paths[1]}"

  sum=$(disk_sum "$map" 8)
  udevadm settle
  dmsetup remove --retry "$map"
  tcmu-mem detach d
  assert_eq "$(disk_field d device)" null
  assert_eq "$(disk_sum "$(tcmu-mem attach d)" 8)" "$sum"
}

# marks: one-cpu
test_iscsi_admits_only_whom_it_is_told_to() {
  local url secret=correct-horse-battery friend=iqn.2000-01.org.example:friend
  url=$(tcmu-mem create local --size 8M --via iscsi)
  assert_eq "$(ss -Hltn | awk '{ print $4 }')" 127.0.0.1:3260
  assert_contains "$(iscsi-inq "$url")" TCMU-MEM
  assert_refused '--allow' tcmu-mem attach local --via iscsi --portal 0.0.0.0:3261
  assert_refused 'needs a secret' tcmu-mem attach local --via iscsi --chap-user me
  ip address delete ::1 dev lo
  trap 'ip address add ::1 dev lo' EXIT
  assert_refused "not this machine's" tcmu-mem create nowhere --size 8M --via iscsi --portal ::1
  assert_eq "$(disk_names)" local

  url=$(tcmu-mem attach local --via iscsi --portal 127.0.0.1:3261 --allow "$friend")
  iscsi-inq --initiator-name "$friend" "$url"
  assert_fails iscsi-inq --initiator-name iqn.2000-01.org.example:stranger "$url"

  echo "$secret" >secret
  for url in "$(tcmu-mem attach local --via iscsi --chap-user me --chap-secret-file secret)" \
    "$(TCMU_MEM_CHAP_SECRET=$secret tcmu-mem attach local --via iscsi --chap-user me)"; do
    iscsi-inq "${url/\/\////me%$secret@}"
    assert_fails iscsi-inq "${url/\/\////me%wrong-horse-battery@}"
    assert_fails iscsi-inq "$url"
  done
  assert_lacks "$(cat /run/tcmu-mem/log /run/tcmu-mem/store/*/*.json && tcmu-mem list --json && dmesg)" "$secret"
  tcmu-mem delete local
  assert_nothing_left
  assert_eq "$(ss -Hltn)" ''
}

# marks: one-cpu
test_a_failed_iscsi_attach_leaves_no_backstore() {
  local url
  head -c 1M /dev/urandom >data
  # The disk's own listener has the portal's port.
  url=$(tcmu-mem create d --from data --via nbd --listen 3260)
  assert_fails tcmu-mem attach d --via iscsi --portal 127.0.0.1:3260
  assert_fails backstore_path d
  nbdcopy "$url" copy
  cmp copy data
  tcmu-mem delete --force d
  assert_nothing_left
}
