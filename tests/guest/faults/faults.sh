# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Fault rules: what each kind shows, and what Linux makes of it.

flipped_bits() { # FILE FILE
  local left right bits=0 difference
  while read -r _ left right; do
    for ((difference = 0$left ^ 0$right; difference; difference >>= 1)); do bits=$((bits + (difference & 1))); done
  done < <(cmp -l "$1" "$2")
  echo "$bits"
}

# marks: one-cpu
test_kinds_that_fail() {
  local disk id
  disk=$(unwatched "$(tcmu-mem create d --size 4M --fault 'bad-sector --lba 100-101')")
  make_blocks new

  assert_sense 'Unrecovered read error' raw_read "$disk" 96 8
  assert_matches "$output" 'Medium Error.*Info fld=0x64 '
  # The errno of a medium error. The kernel logs only ten such errors in five seconds.
  assert_sense 'No data available' block_read "$disk" 101
  block_write "$disk" 100 new
  assert_block "$disk" 100 new
  assert_sense 'Info fld=0x65 ' raw_read "$disk" 96 8
  raw_write "$disk" 101 new
  raw_read "$disk" 96 8
  assert_matches "$(tcmu-mem fault list d)" '1 +3 +3 +bad-sector --on read --lba 100-101 \(0 still bad\)'

  id=$(tcmu-mem fault add d error --on write)
  assert_sense 'Internal target failure' raw_write "$disk" 5 new
  assert_sense 'Remote I/O error' block_write "$disk" 5 new
  assert_block "$disk" 5 zeros
  tcmu-mem fault clear d "$id"
  tcmu-mem fault add d error --on flush --sense 03/0c/02 --after 1 --count 1
  raw_flush "$disk"
  assert_sense 'Write error - auto reallocation failed' raw_flush "$disk"
  raw_flush "$disk"

  # Linux sends a command again after BUSY, until the command's own time is up.
  id=$(tcmu-mem fault add d busy --lba 6 --count 3)
  block_write "$disk" 6 new
  assert_eq "$(hits_of d "$id")" 3
  assert_block "$disk" 6 new
  tcmu-mem fault add d busy --lba 7
  assert_sense 'Status: Busy' raw_write "$disk" 7 new --timeout=1

  tcmu-mem fault add d offline
  assert_sense 'Logical unit not ready, offline' raw "$disk" '00 00000000 00'
  assert_sense 'Not Ready' raw_read "$disk" 0
  assert_sense 'Input/output error' block_read "$disk" 0
  raw_ask "$disk" '12 00 00 0024 00' 36
  tcmu-mem fault clear d
  assert_eq "$(tcmu-mem fault list d --json)" '[]'
  assert_block "$disk" 7 zeros

  assert_refused 'past the end' tcmu-mem fault add d bad-sector --lba 8192
  assert_refused 'timeout of 30s' tcmu-mem fault add d delay --delay 30s
  assert_refused 'no rule 99' tcmu-mem fault clear d 99
  assert_refused 'no write cache' tcmu-mem power-cut d
}

# marks: one-cpu
test_kinds_that_lie() {
  local disk other
  disk=$(unwatched "$(tcmu-mem create d --size 4M)")
  make_blocks old new

  tcmu-mem fault add d corrupt --lba 9 --count 2
  raw_read "$disk" 9
  assert_eq "$(flipped_bits reply zeros)" 1
  block_read "$disk" 9
  assert_eq "$(flipped_bits reply zeros)" 1
  assert_block "$disk" 9 zeros

  # The comparison of COMPARE AND WRITE sees true bytes.
  tcmu-mem fault add d corrupt --on write --lba 10
  cat zeros new >pair
  raw_send "$disk" '89 00 000000000000000a 000000 01 00 00' pair
  block_read "$disk" 10
  assert_eq "$(flipped_bits reply new)" 1

  block_write "$disk" 11 old
  tcmu-mem fault add d lost-write --lba 11
  raw_write "$disk" 11 new
  block_write "$disk" 11 new
  assert_block "$disk" 11 old

  # The read that collects the rollback's unit attention spends no hit.
  tcmu-mem snapshot d now
  tcmu-mem rollback d now
  tcmu-mem fault add d corrupt --lba 12 --count 1
  block_read "$disk" 12
  assert_eq "$(flipped_bits reply zeros)" 1

  # Rules stay with their own disk.
  # shellcheck disable=SC2016 # the inner shell expands it
  other=$(tcmu-mem run --clone d --fault 'error --lba 900' -- sh -c \
    'dd if=new of=$DISK seek=11 oflag=direct && dd if=$DISK skip=11 count=1 iflag=direct && ! dd if=$DISK skip=900 count=1 iflag=direct')
  assert_eq "$other" "$(<new)"
  block_read "$disk" 900
}

# Sums up which of the blocks fail to read, which leaves zeros, and which bits of the others are flipped.
symptoms() { # DEVICE FIRST-LBA BLOCKS
  dd if="$1" skip="$2" count="$3" of=reply iflag=direct conv=noerror,sync status=none
  cksum reply
}

# marks: long one-cpu
test_a_seed_repeats_its_faults_and_a_kill_loses_no_rule() {
  local disk first rules
  start_daemon
  disk=$(unwatched "$(tcmu-mem create d --size 4M)")
  make_blocks new
  repeat_byte 55 32K | dd of="$disk" bs=32K iflag=fullblock oflag=direct status=none
  seed_rules() {
    tcmu-mem fault clear d
    tcmu-mem fault add d error --chance 0.3 --seed "$1"
    tcmu-mem fault add d corrupt --chance 50% --seed $(($1 + 100))
  }

  seed_rules 7
  first=$(symptoms "$disk" 0 32 && symptoms "$disk" 32 32)
  assert_ge "$(hits_of d 1)" 8
  assert_ge "$(hits_of d 2)" 8
  seed_rules 8
  assert_ne "$(symptoms "$disk" 0 32 && symptoms "$disk" 32 32)" "$first"
  seed_rules 7
  symptoms "$disk" 0 32 >again
  tcmu-mem fault add d bad-sector --lba 100-102
  tcmu-mem fault add d busy --on flush
  rules=$(tcmu-mem fault list d)
  kill_daemon
  start_daemon
  assert_eq "$(tcmu-mem fault list d)" "$rules"
  symptoms "$disk" 32 32 >>again
  assert_eq "$(<again)" "$first"

  tcmu-mem fault clear d 5
  tcmu-mem fault clear d 6
  block_write "$disk" 100 new
  kill_daemon
  start_daemon
  assert_block "$disk" 100 new
  assert_sense 'Info fld=0x65 ' raw_read "$disk" 100 3
}

test_a_held_command_holds_no_other_and_never_lands_after_failing() {
  local device disk id writer
  start_daemon
  device=$(tcmu-mem create d --size 4M --timeout 60s)
  disk=$(unwatched "$device")
  make_blocks late new

  # Others pass a long delay and a hang, and clearing the rules lets both go on.
  tcmu-mem fault add d delay --delay 50s --lba 1
  tcmu-mem fault add d hang --lba 2 --on write
  raw_write "$disk" 1 late --timeout=60 &
  writer=$!
  block_write "$disk" 2 late &
  wait_until 20 has_hits d 1 1
  wait_until 20 has_hits d 2 1
  block_write "$disk" 3 new
  assert_block "$disk" 3 new
  assert_block "$disk" 2 zeros
  kill -0 "$writer"
  tcmu-mem fault clear d
  wait "$writer"
  wait $!
  assert_block "$disk" 1 late
  assert_block "$disk" 2 late

  # A delay ends by itself, and not early.
  tcmu-mem fault add d delay --delay 1s --count 1
  local began=${EPOCHREALTIME/./}
  block_write "$disk" 4 late
  assert_ge $((${EPOCHREALTIME/./} - began)) 1000000 microseconds
  assert_block "$disk" 4 late

  # The initiator aborts it.
  tcmu-mem fault add d hang --on write --lba 5
  assert_sense DID_TIME_OUT raw_write "$disk" 5 late --timeout=1
  tcmu-mem fault clear d
  assert_block "$disk" 5 zeros

  # Linux's error handler aborts it and sends it again.
  id=$(tcmu-mem fault add d hang --on write --count 1)
  echo 1 >"/sys/block/${device#/dev/}/device/timeout"
  block_write "$disk" 6 new
  assert_matches "$(tcmu-mem fault list d)" "$id +2 +1 +hang"
  assert_block "$disk" 6 new
  assert_eq "$(<"/sys/block/${device#/dev/}/device/state")" running

  # A restart sends it back. The rule holds it again, and it fails when its path goes.
  id=$(tcmu-mem fault add d hang --on write --lba 7)
  raw_write "$disk" 7 late --timeout=60 &
  writer=$!
  wait_until 20 has_hits d "$id" 1
  kill_daemon
  start_daemon
  wait_until 20 has_hits d "$id" 2
  tcmu-mem detach d
  assert_fails_in_background "$writer"
  tcmu-mem fault clear d
  tcmu-mem save d image
  cmp -n 512 -i $((7 * 512)):0 image zeros
}

# marks: long
test_a_held_write_is_dropped_at_the_timeout_and_at_delete() {
  local disk id
  start_daemon
  disk=$(unwatched "$(tcmu-mem create d --size 4M --timeout 3s)")
  make_blocks late
  assert_refused 'timeout of 3s' tcmu-mem fault add d delay --delay 3s

  tcmu-mem fault add d hang --on write --lba 1
  assert_sense 'Command timeout during processing' raw_write "$disk" 1 late

  # The kernel fails this one while the daemon is stopped, and its delay is over when the daemon goes on.
  id=$(tcmu-mem fault add d delay --delay 2500ms --on write --lba 2)
  raw_write "$disk" 2 late &
  wait_until 20 has_hits d "$id" 1
  kill -STOP "$(daemon_pid)"
  assert_fails_in_background $!
  kill -CONT "$(daemon_pid)"
  tcmu-mem fault clear d
  assert_block "$disk" 1 zeros
  assert_block "$disk" 2 zeros

  disk=$(unwatched "$(tcmu-mem create held --size 4M --timeout 600s --fault 'hang --on write')")
  raw_write "$disk" 1 late --timeout=600 &
  wait_until 20 has_hits held 1 1
  tcmu-mem delete --force held
  assert_fails_in_background $!
  assert_fails backstore_path held
}

# marks: long one-cpu
test_raid_1_repairs_a_bad_sector() {
  local one two offset
  one=$(tcmu-mem create one --size 8M)
  two=$(tcmu-mem create two --size 8M)
  # Reads go to the first disk, since the second is write-mostly.
  mdadm --create /dev/md0 --quiet --metadata=1.2 --level=1 --raid-devices=2 --assume-clean "$one" --write-mostly "$two"
  head -c 1M /dev/urandom >data
  dd if=data of="$(unwatched /dev/md0)" bs=1M seek=2 oflag=direct status=none
  offset=$(<"/sys/block/md0/md/dev-${one#/dev/}/offset")
  tcmu-mem fault add one bad-sector --lba $((offset + 5000))
  cmp data <(dd if=/dev/md0 bs=1M skip=2 count=1 iflag=direct status=none)
  assert_eq "$(tcmu-mem fault list one --json | jq -c '.[] | [.hits > 0, .bad_blocks]')" '[true,0]'
  assert_contains "$(dmesg)" 'read error corrected'
  assert_contains "$(</proc/mdstat)" '[UU]'
}

# marks: one-cpu long
test_btrfs_scrub_catches_corruption() {
  local disk offset
  disk=$(tcmu-mem create d --size 32M)
  mkfs.btrfs --quiet --mixed --data single --metadata single "$disk"
  mkdir mnt
  mount "$disk" mnt
  printf '%-65536s' 'a needle' >mnt/file
  sync --file-system mnt
  btrfs scrub start -B mnt
  tcmu-mem save d image
  offset=$(grep --byte-offset --only-matching --text 'a needle' image)
  tcmu-mem fault add d corrupt --lba $((${offset%%:*} / 512))
  assert_fails btrfs scrub start -B mnt
  assert_matches "$output" 'csum=1.*Uncorrectable: +1'
}
