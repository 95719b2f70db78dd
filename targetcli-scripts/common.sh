# shellcheck shell=bash disable=SC2034 # the scripts use these variables
# What the scripts share. Sourced.

PATH=$PATH:/usr/sbin:/sbin
lio=/sys/kernel/config/target
# The serial number is how teardown knows a backstore of create-backstore's.
serial_prefix=scripted-

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

usage() {
  sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2
  exit 2
}

# Sets name, and the names of its targets. They follow from the disk's, so that teardown needs no records.
choose_disk() { # NAME
  local hash
  [[ $1 != -* ]] || usage
  [[ $1 =~ ^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$ ]] || die "a name is up to 64 letters, digits and _.-, not ${1@Q}"
  ((EUID == 0)) || die "LIO needs root; run this with sudo"
  command -v targetcli >/dev/null || die "targetcli is missing; install the package targetcli-fb or targetcli"
  name=$1
  hash=$(sha256sum <<<"$name")
  loop_wwn=naa.5001405${hash:0:9}
  iqn=${name,,}
  iqn=iqn.2003-01.org.linux-iscsi.tcmu-mem-script:${iqn//_/-}-${hash:0:8}
}

# Sets backstore to its folder in configfs.
find_backstore() {
  for backstore in "$lio"/core/user_*/"$name"; do
    [[ -d $backstore && $(<"$backstore/attrib/dev_config") == mem/* ]] && return
  done
  return 1
}

# Prints the block device of the tcm_loop LUN.
loop_device() {
  local device tpg=$lio/loopback/$loop_wwn/tpgt_1
  [[ -d $tpg ]] || return
  for device in "/sys/class/scsi_device/$(<"$tpg/address"):0"/device/block/*; do
    [[ -b /dev/${device##*/} ]] && echo "/dev/${device##*/}" && return
  done
  return 1
}

# Runs the commands in one targetcli, which takes a while to start. Its preferences are private, so that it
# neither saves the configuration nor opens a portal on every address, and yours stay as they are.
run_targetcli() { # COMMAND...
  local home errors status=0
  home=$(mktemp -d)
  errors=$(printf '%s\n' 'set global auto_save_on_exit=false auto_add_default_portal=false color_mode=false' "$@" |
    HOME=$home TARGETCLI_HOME=$home targetcli 2>&1 >"$home/output") || status=$?
  ((status == 0)) || errors="Error: $(cat "$home/output" - <<<"$errors" | grep . | tail -n 1)"
  rm -r "$home"
  # On a pipe targetcli goes on after an error and exits 0.
  [[ $errors == *'Error: '* ]] || return 0
  errors=${errors#*Error: }
  error=${errors%%$'\n'*}
  return 1
}
