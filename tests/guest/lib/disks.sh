# shellcheck shell=bash
# Reaching, filling and checking disks.

LIO=/sys/kernel/config/target

# Runs each argument as a command of one targetcli, since each start takes seconds. Fails if any of them did.
targetcli_do() { # COMMAND...
  local output
  output=$(printf '%s\n' 'cd /' "$@" | targetcli 2>&1) || fail "targetcli: $output"
  echo "$output"
  [[ $output != *'Error: '* ]]
}

# Prints the backstore's folder in configfs.
backstore_path() { # NAME
  local paths=("$LIO"/core/*/"$1")
  [[ -d ${paths[0]:-} ]] && echo "${paths[0]}"
}

# Prints the /dev/sdX of each tcm_loop path to the backstore.
loop_devices() { # NAME
  local link lun device backstore
  backstore=$(backstore_path "$1")
  for link in "$LIO"/loopback/*/tpgt_*/lun/lun_*/*; do
    [[ -L $link && $link -ef $backstore ]] || continue
    lun=${link%/*}
    for device in "/sys/class/scsi_device/$(<"${lun%/lun/*}/address"):${lun##*_}"/device/block/*; do
      [[ ! -e $device ]] || echo "/dev/${device##*/}"
    done
  done
}

# Logs in with open-iscsi and prints the LUN's device.
iscsi_login() { # iscsi://HOST[:PORT]/IQN/LUN
  local portal iqn lun link
  IFS=/ read -r _ _ portal iqn lun <<<"$1"
  [[ $portal == *:* ]] || portal+=:3260
  modprobe iscsi_tcp
  pidof -q iscsid || iscsid >&2
  iscsiadm --mode node --targetname "$iqn" --portal "$portal" --op new >&2
  iscsiadm --mode node --targetname "$iqn" --portal "$portal" --login >&2
  link=/dev/disk/by-path/ip-$portal-iscsi-$iqn-lun-$lun
  wait_until 30 test -b "$link"
  udevadm settle
  realpath "$link"
}

iscsi_logout() { iscsiadm --mode session --logout >&2; }

# Writes checksummed blocks at random and reads them back. Later options override these.
fio_verify() { # FILE-OR-DEVICE SIZE [FIO-OPTION...]
  fio --name=verify --filename="$1" --size="$2" --rw=randwrite --bsrange=4k-128k --direct=1 --ioengine=libaio \
    --iodepth=16 --verify=crc32c --verify_fatal=1 --verify_state_save=0 --eta=never "${@:3}"
}

# Prints a checksum of what the disk itself holds, past the page cache.
disk_sum() { # DEVICE [MEBIBYTES]
  dd if="$1" bs=1M ${2:+"count=$2"} iflag=direct status=none | cksum
}

meminfo_kib() { awk -v key="$1:" '$1 == key { print $2 }' /proc/meminfo; } # KEY
