# shellcheck shell=bash
# What becomes of a command that a rule holds, and of everything else meanwhile.

# The rule strikes once, so a retry by the kernel would pass it. Sets $writer.
hold_a_write() { # DEVICE
  local id
  id=$(tcmu-mem fault add d hang --on write --count 1)
  block_write "$1" 0 late conv=fsync &
  writer=$!
  wait_until 20 has_hits d "$id" 1
}

assert_it_never_lands() { # DEVICE
  tcmu-mem fault clear d
  assert_fails_in_background "$writer"
  assert_block "$1" 0 zeros
}

# marks: one-cpu
test_a_write_held_at_a_rollback_or_a_power_cut_never_lands() {
  local via vias=(loop nbd) disk writer
  [[ $KERNEL == 6.1 ]] || vias+=(ublk)
  make_blocks late
  tcmu-mem create d --size 1M --cache volatile --paths 0
  tcmu-mem snapshot d empty
  for via in "${vias[@]}"; do
    disk=$(unwatched "$(tcmu-mem attach d --via "$via")")
    hold_a_write "$disk"
    tcmu-mem rollback d empty
    assert_it_never_lands "$disk"
    hold_a_write "$disk"
    tcmu-mem power-cut d
    tcmu-mem power-on d
    assert_it_never_lands "$disk"
  done
}

assert_a_delayed_read_outlasts_the_detach_of() { # DEVICE READ-COMMAND...
  local id reader
  id=$(tcmu-mem fault add d delay --on read --lba 900 --delay 25s)
  "${@:2}" 900 &
  reader=$!
  wait_until 20 has_hits d "$id" 1
  tcmu-mem detach d "$1"
  ! process_is_gone "$reader" || fail "'${*:2}' ended when $1 was detached"
  tcmu-mem fault clear d
  wait "$reader"
  cmp -n 512 -i 0:$((900 * 512)) reply old
}

# sg_raw does not send a failed command again, as the block layer might.
# marks: long one-cpu new
test_detaching_one_path_fails_nothing_on_another() {
  local scsi ublk
  head -c 1M /dev/urandom >old
  mapfile -t scsi < <(tcmu-mem create d --from old --paths 3)
  ublk=$(tcmu-mem attach d --via ublk)
  assert_a_delayed_read_outlasts_the_detach_of "${scsi[2]}" block_read "$ublk"
  assert_a_delayed_read_outlasts_the_detach_of "$ublk" raw_read "${scsi[0]}"
  assert_a_delayed_read_outlasts_the_detach_of "${scsi[1]}" raw_read "${scsi[0]}"
}

has_held_a_read() { [[ $(timeout 10 tcmu-mem fault list hung --json) =~ \"hits\":\ *[1-9] ]]; }

# The attach waits for the kernel's scan of the partition table, which the rule holds.
# marks: one-cpu new
test_a_hung_disk_holds_up_no_other_and_clearing_frees_it() {
  local attach
  tcmu-mem create hung --size 1M --timeout 90s --paths 0
  tcmu-mem fault add hung hang --on read
  tcmu-mem attach hung --via ublk >device &
  attach=$!
  wait_until 15 has_held_a_read
  timeout 15 tcmu-mem list
  timeout 15 tcmu-mem run --size 1M -- true
  ! process_is_gone "$attach" || fail 'the attach did not wait for the disk'
  timeout 15 tcmu-mem fault clear hung
  wait_until 15 process_is_gone "$attach"
  wait "$attach"
  block_read "$(<device)" 0
}
