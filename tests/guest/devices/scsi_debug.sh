# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; commands expand $DISK
# --scsi-debug and its stand-ins, beside the real module.

ATTRIBUTES=(
  size ro removable alignment_offset discard_alignment device/{type,vendor,model,rev}
  device/scsi_disk/*/{provisioning_mode,thin_provisioning,zeroing_mode,max_write_same_blocks,zoned_cap}
  queue/{logical_block_size,physical_block_size,minimum_io_size,optimal_io_size,max_sectors_kb,rotational,write_cache,fua}
  queue/{discard_granularity,discard_max_bytes,discard_max_hw_bytes,write_zeroes_max_bytes}
  queue/{zoned,nr_zones,chunk_sectors,max_open_zones,max_active_zones,zone_write_granularity}
  's[dr]*[0-9]/'{start,size,alignment_offset}
)

scsi_devices() { compgen -G '/sys/block/s[dr]*' || true; }

# Prints the attributes, the first block and the zones of the machine's one SCSI device.
describe_device() {
  local folder pattern file
  udevadm settle
  folder=$(scsi_devices)
  assert_matches "$folder" '^/sys/block/[a-z0-9]+$'
  for pattern in "${ATTRIBUTES[@]}"; do
    # shellcheck disable=SC2231 # it is a pattern
    for file in "$folder"/$pattern; do [[ ! -e $file ]] || echo "$pattern $(<"$file")"; done
  done
  head -c 512 "/dev/${folder##*/}" | cksum
  [[ $(<"$folder/queue/zoned") == none ]] || blkzone report "/dev/${folder##*/}"
}

unload() { modprobe -r scsi_debug 2>/dev/null; }

assert_same_device() { # PARAMETERS...
  local parameters differences=''
  start_daemon
  modprobe -a sd_mod sr_mod
  for parameters; do
    # shellcheck disable=SC2086 # modprobe takes them apart
    modprobe scsi_debug $parameters
    wait_until 30 compgen -G '/sys/block/s[dr]*' >/dev/null
    describe_device >theirs
    wait_until 30 unload
    tcmu-mem create d --scsi-debug "$parameters" >/dev/null
    describe_device >ours
    tcmu-mem delete d
    assert_ge "$(wc -l <theirs)" 25 'attributes'
    cmp -s theirs ours || differences+=$'\n'"'$parameters':"$'\n'$(diff theirs ours || true)
  done
  [[ -z $differences ]] || fail "< is scsi_debug's, and > ours:$differences"
}

# marks: one-cpu
test_the_device_is_scsi_debugs() {
  assert_same_device 'dev_size_mb=50 physblk_exp=3 lowest_aligned=7' 'lbpws=1 unmap_granularity=8' removable=1 \
    'ptype=5 sector_size=2048' 'zbc=managed zone_size_mb=8 zone_nr_conv=2'
}

# marks: long one-cpu
test_more_devices_are_scsi_debugs() {
  assert_same_device '' 'sector_size=4096 delay=0' 'sector_size=1024 physblk_exp=2 dev_size_mb=1' \
    'physblk_exp=3 lowest_aligned=7 num_parts=4 opt_blks=64' 'dev_size_mb=257 num_parts=3' \
    'virtual_gb=3 num_parts=2 sector_size=2048' 'opt_xferlen_exp=6 opt_blks=0' 'opt_blks=4096 dev_size_mb=16' \
    lbpu=1 'lbpws10=1 write_same_length=1024' 'lbpu=1 lbpws=1 lbprz=0' \
    'lbpu=1 unmap_granularity=16 unmap_alignment=4 unmap_max_blocks=2048' 'lbpws=1 physblk_exp=4 sector_size=4096' \
    'wp=1 opts=0x1000' 'inq_vendor=ACME inq_product=Thing inq_rev=42' ptype=5 \
    'zbc=managed zone_size_mb=32 zone_cap_mb=24 zone_max_open=5' zbc=host-managed 'ptype=0x14 dev_size_mb=50 zone_size_mb=4 zone_max_open=3 zone_nr_conv=0 sector_size=4096'
}

# Prints what the machine's SCSI devices are: how many, and all about the first.
describe_first() {
  local folders=(/sys/block/s[dr]*) pattern file value
  [[ -e ${folders[0]} ]] || return 0
  echo "${#folders[@]} devices"
  for pattern in "${ATTRIBUTES[@]}"; do
    # shellcheck disable=SC2231 # it is a pattern
    for file in "${folders[0]}"/$pattern; do [[ ! -e $file ]] || { read -r value <"$file" && echo "$pattern $value"; }; done
  done
  [[ $(<"${folders[0]}/queue/zoned") == none ]] || blkzone report --count 3 "/dev/${folders[0]##*/}"
}

# Each value is refused by name, or gives what the module gives.
assert_edges() { # OTHER-PARAMETERS NAME=LARGEST...
  local edge value parameters differences='' compared=0
  start_daemon
  modprobe -a sd_mod sr_mod
  # udev would take most of the time.
  udevadm control --exit
  for edge in "${@:2}"; do
    for value in 0 1 2 "${edge#*=}"; do
      parameters="$1 ${edge%=*}=$value"
      if ! tcmu-mem create d --scsi-debug "$parameters" >/dev/null 2>said; then
        [[ $(<said) == *"${edge%=*}"* ]] || differences+=$'\n'"'$parameters': $(<said)"
        continue
      fi
      describe_first >ours
      tcmu-mem delete d
      # shellcheck disable=SC2086 # modprobe takes them apart
      modprobe scsi_debug $parameters delay=0
      describe_first >theirs
      wait_until 30 unload
      compared=$((compared + 1))
      [[ $(<theirs) == "$(<ours)" ]] || differences+=$'\n'"'$parameters':"$'\n'$(diff theirs ours || true)
    done
  done
  [[ -z $differences ]] || fail "< is scsi_debug's, and > ours:$differences"
  assert_ge "$compared" "$#" 'values that were compared'
}

MOST=2147483647
# The largest sizes and counts are those that the guest has room for.
GEOMETRY=(dev_size_mb=300 "virtual_gb=2047" physblk_exp=15 lowest_aligned=16383 opt_xferlen_exp=15 "opt_blks=$MOST" sector_size=4096
  "write_same_length=$MOST" "num_parts=$MOST" "lbpu=$MOST" "lbpws=$MOST" "lbpws10=$MOST" removable=y wp=y ptype=20)

# marks: long 6.12 one-cpu spoils timeout=300
test_edge_values_give_what_the_module_gives() { assert_edges '' "${GEOMETRY[@]}" add_host=3 num_tgts=3 max_luns=3 "no_lun_0=$MOST"; }

# marks: long 6.12 one-cpu spoils timeout=300
test_edge_values_beside_lbpu() {
  assert_edges lbpu=1 {unmap_{granularity,alignment,max_blocks,max_desc},lbprz,fake_rw}="$MOST"
}

# marks: long 6.12 one-cpu spoils timeout=300
test_edge_values_beside_zbc() {
  assert_edges 'zbc=managed dev_size_mb=16' "${GEOMETRY[@]/virtual_gb=*/virtual_gb=3}" zone_{size_mb=16,cap_mb=4,nr_conv=3,max_open="$MOST"}
}

addresses() { printf '%s\n' /sys/class/scsi_disk/* | cut -d: -f2- | xargs; }
count_distinct() { sort -u | wc -l; }
wwids() { cat /sys/block/sd*/device/wwid; }

# marks: long one-cpu
test_hosts_targets_and_luns_share_a_store_and_outlive_a_kill() {
  local disks disk sum
  start_daemon
  mapfile -t disks < <(tcmu-mem create d --scsi-debug 'add_host=2 num_tgts=2 max_luns=2')
  assert_eq "$(addresses)" '0:1:0 0:1:1 0:2:0 0:2:1 0:1:0 0:1:1 0:2:0 0:2:1'
  assert_eq "$(lsscsi --hosts | wc -l) $(wwids | count_distinct) ${#disks[@]}" '2 8 8'
  sum=$(scribble "${disks[5]}" 1)
  kill_daemon
  start_daemon
  for disk in "${disks[@]}"; do assert_eq "$(disk_sum "$disk" 1)" "$sum" "$disk"; done
  tcmu-mem delete d

  tcmu-mem run --scsi-debug 'add_host=2 vpd_use_hostno=0' -- cat /sys/block/sd{a,b}/device/wwid >wwids
  assert_eq "$(count_distinct <wwids)" 1

  mapfile -t disks < <(tcmu-mem create d --scsi-debug 'add_host=2 per_host_store=1 num_parts=1 opts=2')
  assert_eq "$(disk_names)" 'd-1 d-2'
  scribble "${disks[0]}1" 1
  assert_eq "$(disk_sum "${disks[1]}1" 1)" "$(zeros_sum 1)"
  assert_sense 'Medium Error' raw_read "${disks[1]}" $((0x1234 + 9))
  raw_read "${disks[1]}" $((0x1234 + 10))
}

# marks: long one-cpu
test_a_host_takes_as_many_targets_as_the_limit_says() {
  local disks sum
  start_daemon
  assert_refused 'at most 32 targets' tcmu-mem create d --scsi-debug num_tgts=33
  tcmu-mem create d --scsi-debug num_tgts=32 >devices
  mapfile -t disks <devices
  assert_eq "$(lsscsi --hosts | wc -l) $(wwids | count_distinct) ${#disks[@]}" '1 32 32'
  sum=$(scribble "${disks[31]}" 1)
  assert_eq "$(disk_sum "${disks[0]}" 1)" "$sum"
  assert_contains "$(targetcli ls /loopback)" user/d
  tcmu-mem delete d
  assert_eq "$(lsscsi --hosts)" ''
}

# marks: long one-cpu
test_targetcli_works_beside_such_a_disk_and_restores_it() {
  local targets name
  start_daemon
  for targets in 1 2; do
    tcmu-mem create d --scsi-debug "num_tgts=$targets"
    targetcli saveconfig "$PWD/saved.json"
    tcmu-mem delete d
    if ((targets == 1)); then
      targetcli restoreconfig "$PWD/saved.json"
      assert_contains "$(targetcli ls /loopback)" user/d
    else
      assert_refused 'multiple TPGs' targetcli restoreconfig "$PWD/saved.json"
    fi
    tcmu-mem list
    for name in $(disk_names); do tcmu-mem delete "$name"; done
    assert_contains "$(targetcli ls /loopback)" 'Targets: 0'
  done
}

# marks: one-cpu
test_the_stand_ins_load_list_and_unload() {
  PATH=$(tcmu-mem stand-ins "$PWD/stand ins"):$PATH
  modprobe --dry-run --quiet scsi_debug
  modprobe -r scsi_debug
  assert_fails rmmod scsi_debug
  assert_refused 'dif=1' modprobe scsi_debug dif=1
  assert_refused stand-in modprobe -C /dev/null scsi_debug
  assert_lacks "$(lsmod)" scsi_debug

  modprobe scsi-debug dev_size_mb=1 vpd_use_hostno=0
  assert_matches "$(sg_inq /dev/sda)" 'serial number: 2000$'
  assert_refused 'dif=1' modprobe scsi_debug dif=1
  assert_refused 'in use' modprobe scsi_debug dev_size_mb=2 3</dev/sda
  modprobe -b scsi_debug dev_size_mb=9 'inq_vendor=a $b'
  modprobe -b scsi_debug dev_size_mb=9 'inq_vendor=a $b' 3</dev/sda
  assert_fails modprobe --first-time scsi_debug
  assert_matches "$(lsmod)" $'\ntcm_loop .*\nscsi_debug '
  assert_eq "$(</sys/block/sda/size) $(</sys/block/sda/device/vendor)" "$((9 << 11)) a \$b    "
  [[ ! -e /sys/module/scsi_debug ]] || fail 'the real module is loaded'
  eject --force /dev/sda
  head -c 1 /dev/sda >/dev/null
  modprobe -rn scsi_debug
  assert_refused 'in use' rmmod scsi_debug 3</dev/sda
  modprobe brd rd_nr=1
  modprobe -r brd scsi_debug
  [[ ! -e /sys/module/brd ]] || fail 'brd is still loaded'
  assert_nothing_left
  assert_refused 'another program' tcmu-mem stand-ins /usr/sbin
}

test_the_reference_has_every_parameter() {
  local name listed
  listed=$(tcmu-mem stand-ins --help | grep -Ex ' +[a-z0-9_, ]+' | tr -d '\n' | tr , ' ')
  for name in $(modinfo --field parm scsi_debug | cut -d: -f1); do assert_contains "$listed " " $name "; done
  assert_ne "$name" ''
}
