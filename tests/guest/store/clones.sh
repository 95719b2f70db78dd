# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Snapshots, clones and rollback.

# marks: long timeout=300
test_eight_clones_share_their_memory_and_nothing_else() {
  local parent before number clones=()
  start_daemon
  # 128 MiB in which each page names itself, with a hole of 8 MiB after it.
  perl -e 'print pack("N", $_) x 1024 for 1 .. 32768' >image
  truncate -s 136M image
  parent=$(tcmu-mem create parent --from image)
  before=$(($(store_kib) + $(meminfo_kib VmallocUsed) + $(daemon_heap_kib)))
  for number in 0 1 2 3 4 5 6 7; do clones+=("$(tcmu-mem clone parent "c$number")"); done
  # The kernel's ring for each disk counts too.
  assert_le $(($(store_kib) + $(meminfo_kib VmallocUsed) + $(daemon_heap_kib) - before)) $((16 << 10)) 'KiB for the clones'
  assert_eq "$(tcmu-mem list --json | jq -c '[(map(.wwid), map(.serial)) | unique | length]')" '[9,9]'
  assert_matches "$(tcmu-mem list)" 'c7 +136M +0B +128'

  make_blocks new
  block_write "${clones[0]}" 1 new
  blkdiscard --force "$parent"
  assert_block "$parent" 0 zeros
  assert_block "${clones[0]}" 1 new
  assert_eq "$(listed c0 .own)" $((5 * 4096)) 'one page and the index above it'
  tcmu-mem delete parent
  for number in 1 2 3 4 5 6 7; do cmp -n 8192 "${clones[number]}" image; done

  tcmu-mem save c1 saved
  cmp saved image
  assert_le "$(stat -c %b saved)" $((128 << 11)) 'sectors of the saved file'
  kill_daemon
  start_daemon
  tcmu-mem save c7 saved
  cmp saved image
  assert_block "${clones[0]}" 1 new

  for number in 0 1 2 3 4 5 6; do tcmu-mem delete "c$number"; done
  assert_eq "$(listed c7 .shared)" 0
  blkdiscard --force "${clones[7]}"
  wait_until 10 store_is_under 1024
}

daemon_heap_kib() { awk '$1 == "RssAnon:" { print $2 }' "/proc/$(daemon_pid)/status"; }

# marks: one-cpu
test_rollback_leaves_no_stale_cache_on_any_path() {
  local paths path
  mapfile -t paths < <(tcmu-mem create d --size 4M --paths 2)
  make_blocks old new
  block_write "${paths[0]}" 2048 old
  tcmu-mem snapshot d before
  assert_refused 'already exists' tcmu-mem snapshot d before
  block_write "${paths[0]}" 2048 new
  tcmu-mem snapshot d after
  assert_eq "$(listed d '.snapshots | map([.name, .used, .own]) | tojson')" '[["d@before",20480,20480],["d@after",20480,0]]'
  assert_contains "$(tcmu-mem list)" d@before

  # Open devices keep their page caches, here with clean pages and a dirty one.
  exec 4<"${paths[0]}" 5<"${paths[1]}"
  for path in "${paths[@]}"; do cmp -n 512 -i 1M:0 "$path" new; done
  dd if=new of="$(unwatched "${paths[1]}")" seek=4096 status=none
  udevadm settle
  tcmu-mem rollback d before
  assert_sense 'medium may have changed' raw "${paths[0]}" '00 00000000 00'
  for path in "${paths[@]}"; do cmp -n 512 -i 1M:0 "$path" old; done
  exec 4<&- 5<&-
  assert_block "${paths[1]}" 4096 zeros

  tcmu-mem rollback d after
  assert_block "${paths[0]}" 2048 new
  tcmu-mem delete d@after
  assert_refused 'no snapshot' tcmu-mem rollback d after
}

test_a_snapshot_of_a_busy_ext4_passes_fsck() {
  local disk round
  disk=$(tcmu-mem create d --size 32M)
  mkfs.ext4 -q "$disk"
  mkdir mnt
  mount "$disk" mnt
  perl -MIO::Handle -e 'until (-e "stop") { $n++; mkdir $d = "mnt/" . $n % 7; open F, ">", "$d/new" or die $!;
    print F "x" x ($n * 997 % 50000); F->flush; F->sync if $n % 3 == 0; rename "$d/new", "$d/" . $n % 31 or die $! }' &
  wait_until 20 test -e mnt/0/7
  for ((round = 0; round < $(rounds 2 20); round++)); do
    tcmu-mem snapshot d "s$round"
    sleep 0.2
  done
  touch stop
  wait $!
  assert_refused 'unmount it first' tcmu-mem rollback d s0
  for ((round = 0; round < $(rounds 2 20); round++)); do
    tcmu-mem save "d@s$round" image
    assert_contains "$(e2fsck -p -E journal_only image 2>&1)" 'recovering journal'
    e2fsck -fn image
  done
}

# Every step may be cut short. Whichever are, `d` holds `one` or `two`, and all else is a whole copy of `two`.
churn() {
  local number=0
  until [[ -e stop ]]; do
    number=$((number + 1))
    tcmu-mem rollback d two && tcmu-mem snapshot d "s$number" && echo "d@s$number" >>made
    tcmu-mem clone d@two "c$number" --paths 0 && echo "c$number" >>made
    tcmu-mem rollback d one
    if ((number % 2)); then
      echo "d@s$number"$'\n'"c$number" >>doomed
      tcmu-mem delete "d@s$number" && echo "d@s$number" >>deleted
      tcmu-mem delete "c$number" && echo "c$number" >>deleted
    fi
    until daemon_is_ready; do sleep 0.1; done
  done
}

# marks: long
test_kills_during_snapshot_clone_rollback_and_delete_harm_nothing() {
  local disk round name before churner
  start_daemon
  head -c 256K /dev/urandom >one
  { head -c 100K one && head -c 156K /dev/urandom; } >two
  disk=$(tcmu-mem create d --from one)
  tcmu-mem snapshot d one
  dd if=two of="$disk" bs=4K skip=25 seek=25 oflag=direct status=none
  tcmu-mem snapshot d two
  tcmu-mem detach d
  before=$(store_kib)

  touch made doomed deleted
  (set +e && churn) &
  churner=$!
  for ((round = 0; round < $(rounds 6 40); round++)); do
    sleep "0.$((RANDOM % 8 + 1))$((RANDOM % 10))"
    kill_daemon
    start_daemon
  done
  touch stop
  wait "$churner"

  tcmu-mem list --json | jq -r '.[] | .name, .snapshots[].name' >present
  assert_ge "$(wc -l <made)" 2 'operations that succeeded'
  assert_eq "$(sort -u present doomed | comm -13 - <(sort made))" '' 'made and lost'
  assert_eq "$(sort present deleted | uniq -d)" '' 'deleted and back'
  while read -r name; do
    tcmu-mem save "$name" saved
    case $name in
      d) cmp -s saved one || cmp saved two ;;
      d@one) cmp saved one ;;
      d@two) cmp saved two ;;
      *) cmp saved two && tcmu-mem delete "$name" ;;
    esac || fail "$name is damaged"
  done <present
  assert_le "$(store_kib)" "$before" 'KiB in the store'
}

# Sends a command with one file's data, then the other's, until one fails. Starting sg_raw for each would
# leave the daemon idle at nearly every kill.
send_in_turns() { # DEVICE CDB FILE FILE
  perl -e 'open D, "<", shift or die $!; $cdb = pack "H*", shift =~ s/ //gr; undef $/; @data = <>;
    for ($n = 0; ; $n++) {
      $sg_io = pack "a4 i C x3 I P P x8 I x44", "S", -2, 16, length $data[$n % 2], $data[$n % 2], $cdb, 60000;
      ioctl D, 0x2285, $sg_io or die $!;
      exit if unpack "x80 I", $sg_io;
      syswrite STDOUT, "sent\n" if $n == 1 }' "$@"
}

# Each command turns all of its blocks from one letter into the other, so a torn one leaves a mixture.
# marks: long
test_a_kill_never_tears_an_atomic_command() {
  local disk round senders sender
  start_daemon
  disk=$(unwatched "$(tcmu-mem create d --size 2M)")
  repeat_byte 61 512K >as
  repeat_byte 62 512K >bs
  cat <(head -c 64K as) <(head -c 64K bs) >up
  cat <(head -c 64K bs) <(head -c 64K as) >down
  for ((round = 0; round < $(rounds 4 40); round++)); do
    block_write "$disk" 2 as bs=512K
    send_in_turns "$disk" '9c 00 0000000000000000 0000 0400 00 00' as bs >"written$round" &
    senders=($!)
    send_in_turns "$disk" '89 00 0000000000000800 000000 80 00 00' up down >"swapped$round" &
    senders+=($!)
    wait_until 20 test -s "written$round" -a -s "swapped$round"
    kill_daemon
    # The commands fail, since a retry would cover a tear.
    for sender in "${senders[@]}"; do wait_until 20 fail_commands_of "$sender"; done
    start_daemon
    tcmu-mem save d saved
    cmp -s -n 512K saved as || cmp -n 512K saved bs
    cmp -s -n 64K -i 1M:0 saved as || cmp -n 64K -i 1M:0 saved bs
  done
}

fail_commands_of() { echo 2 >"$(backstore_path d)/action/reset_ring" && process_is_gone "$1"; } # PID

# marks: long one-cpu
test_rollback_is_refused_under_an_active_logical_volume() {
  local disk
  disk=$(tcmu-mem create d --size 16M)
  tcmu-mem snapshot d empty
  vgcreate --quiet group "$disk"
  lvcreate --quiet --size 4M --zero n --wipesignatures n --name volume group
  assert_refused 'is part of' tcmu-mem rollback d empty
  assert_eq "$status" 1
  udevadm settle
  dmsetup remove --retry group-volume
  tcmu-mem rollback d empty
  assert_eq "$(disk_sum "$disk" 1)" "$(zeros_sum 1)"
}
