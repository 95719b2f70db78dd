# shellcheck shell=bash disable=SC2154 # the assertions set $output
# The usual SCSI tools decode the disk, and what they change takes effect.

# The tool succeeds, writes nothing to standard error, reports no trouble, and shows each TEXT.
assert_decodes() { # 'COMMAND' TEXT...
  local report text
  report=$($1 2>complaints) || fail "$1: $(<complaints) $report"
  echo "$report"
  assert_eq "$(<complaints)" '' "standard error of $1"
  assert_eq "$(grep -Ei '^ *warning|malformed|unexpected|too short|truncated|failed|invalid|unable|>>' <<<"$report" || true)" '' "$1"
  for text in "${@:2}"; do assert_contains "$report" "$text"; done
}

# marks: one-cpu
test_tools_decode_the_disk() {
  local disk
  disk=$(tcmu-mem create d --size 64M --physical 4096 --serial S123 --vendor ACME --product 'My Disk')
  dd if=/dev/urandom of="$disk" bs=512K count=7 oflag=direct status=none
  assert_decodes "sg_inq -d $disk" 'Vendor identification: ACME' 'My Disk' 'Unit serial number: S123' SPC-4 SBC-3
  assert_decodes "sg_vpd -a $disk" 0x6001405 'Maximum compare and write length: 255' 'Non-rotating' 'Extended copy'
  assert_decodes "sg_readcap -l $disk" 'lbpme=1, lbprz=1' 'physical block length=4096'
  assert_decodes "sg_opcodes $disk" 'Compare and write' 'Write atomic(16)' 'Persistent reserve out'
  assert_decodes "sg_logs -a $disk" 'Total bytes processed = 3670016' 'Used LBA mapping threshold resource count: 4' \
    'number of logical blocks received = 7168'
  assert_decodes "sg_rtpg -d $disk" 'active/optimized'
  assert_decodes "sg_senddiag -t $disk" 'Default self-test returned GOOD'
  assert_decodes "sg_copy_results -p $disk" 'Maximum segment length: 4194304'
  assert_decodes "sdparm -a $disk" WCE D_SENSE SWP
  assert_decodes "smartctl -i $disk" ACME S123 'Solid State Device' 'LU is thin provisioned'
  # sg_modes starts the name of each page with ">>".
  sg_modes -a "$disk" >modes 2>complaints
  assert_eq "$(<complaints)" ''
  assert_eq "$(sed -n 's/^>> *\(.*\), page_control.*/\1/p' modes | paste -sd,)" \
    'Read-Write error recovery,Caching,Control,Informational exceptions control'
}

# marks: one-cpu
test_rotational_and_read_only_reach_the_kernel() {
  local disk
  disk=$(tcmu-mem create plain --size 16M)
  assert_eq "$(lsblk -ndo ROTA,RO "$disk" | xargs)" '0 0'
  disk=$(tcmu-mem create other --size 16M --rotational --read-only)
  assert_eq "$(lsblk -ndo ROTA,RO "$disk" | xargs)" '1 1'
  repeat_byte 11 512 >block
  assert_sense 'Write protected' raw_send "$disk" '2a 00 00000000 00 0001 00' block
}

# marks: long one-cpu
test_mode_settings_survive_a_kill_and_end_at_a_reset() {
  local disk
  start_daemon
  disk=$(tcmu-mem create d --size 16M)
  repeat_byte 11 512 >block
  sdparm --set SWP=1,D_SENSE=1 "$disk"
  kill_daemon
  start_daemon
  assert_sense 'Logical unit software write protected' raw_send "$disk" '2a 00 00000000 00 0001 00' block
  assert_contains "$output" 'Descriptor format'
  # The kernel has seen SWP, and no longer opens the block device for writing.
  sg_reset --device --no-esc "/dev/$(ls "/sys/block/${disk#/dev/}/device/scsi_generic")"
  clear_attentions "$disk"
  raw_send "$disk" '2a 00 00000000 00 0001 00' block
}

# marks: one-cpu
test_tools_compare_copy_and_erase() {
  local disk
  disk=$(tcmu-mem create d --size 16M --allow-erase)
  repeat_byte 11 512 >old
  repeat_byte 22 512 >new
  sg_write_same --in old --lba 0 --num 16 "$disk"
  cat old new >swap
  sg_compare_and_write --in swap --lba 3 "$disk"
  assert_sense 'at byte offset: 0' sg_compare_and_write --in swap --lba 3 "$disk"
  sg_write_x --atomic=0 --16 --in new --lba 4 --num 1 "$disk"
  sg_xcopy if="$disk" of="$disk" bs=512 skip=2 seek=3 count=4
  cmp <(cat old old new new old) <(dd if="$disk" bs=512 skip=2 count=5 iflag=direct status=none)

  sg_sanitize --quick --wait --overwrite --pattern new --ipl 512 "$disk"
  assert_eq "$(disk_sum "$disk")" "$(repeat_byte 22 16M | cksum)"
  sg_format --quick --wait --format "$disk"
  assert_eq "$(disk_sum "$disk")" "$(head -c 16M /dev/zero | cksum)"
  assert_contains "$(sg_get_lba_status --maxlen 64 "$disk")" deallocated
}

# marks: one-cpu
test_qemu_img_sees_the_holes_over_iscsi() {
  local url
  url=$(tcmu-mem create d --size 1G --via iscsi)
  qemu-io -f raw -c 'write 1M 3M' -c 'discard 2M 1M' -c 'write 512M 64k' "$url"
  assert_eq "$(qemu-img map -f raw --output=json "$url" | jq -c '[.[] | select(.data) | [.start, .length]]')" \
    "[[$((1 << 20)),$((1 << 20))],[$((3 << 20)),$((1 << 20))],[$((512 << 20)),65536]]"
}
