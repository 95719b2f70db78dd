# shellcheck shell=bash
# A disk made with stock targetcli, under a filesystem and behind iSCSI.

# marks: timeout=240
test_targetcli_disk_holds_xfs_and_reads_back_over_iscsi() {
  local wwn=naa.5001405000000001 iqn=iqn.2000-01.org.example:d disk remote
  remove_runner_policy
  install_bus_policy
  start_daemon
  targetcli /backstores/user:mem create name=d size=512M cfgstring=default
  targetcli_do "/loopback create $wwn" "/loopback/$wwn/luns/ create /backstores/user:mem/d" \
    "/iscsi create $iqn" "/iscsi/$iqn/tpg1/luns/ create /backstores/user:mem/d" \
    "/iscsi/$iqn/tpg1/portals/ create 127.0.0.1" \
    "/iscsi/$iqn/tpg1 set attribute generate_node_acls=1 demo_mode_write_protect=0"
  udevadm settle
  disk=$(loop_devices d)
  assert_eq "$(blockdev --getsize64 "$disk")" $((512 << 20))
  assert_eq "$(tcmu-mem list --json | jq -r '.[] | "\(.name) \(.size) \(.device)"')" "d $((512 << 20)) $disk"

  mkfs.xfs -q "$disk"
  mkdir mnt
  mount "$disk" mnt
  fio_verify mnt/file "$(rounds 32M 256M)"
  umount mnt
  xfs_repair -n "$disk"

  remote=$(iscsi_login "iscsi://127.0.0.1/$iqn/0")
  assert_ne "$remote" "$disk"
  assert_eq "$(disk_sum "$remote" "$(rounds 64 512)")" "$(disk_sum "$disk" "$(rounds 64 512)")"
  mount "$remote" mnt
  fio_verify mnt/file "$(rounds 32M 256M)" --verify_only
  umount mnt
  assert_quiet_kernel
}
