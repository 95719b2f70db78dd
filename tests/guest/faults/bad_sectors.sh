# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Linux takes the blocks before a bad sector as transferred, so they must be, whatever is stacked on the disk.

merged_io() { "$PROJECT/tests/guest/lib/merged-io" "$@"; } # read|write DEVICE FIRST-LBA COUNT FILE

# Block 26 lies in the last of four requests.
check_blocks_before_the_bad_one() { # DEVICE
  local disk
  disk=$(unwatched "$1")
  tcmu-mem fault add d bad-sector --on any --lba 26
  assert_eq "$(merged_io read "$disk" 0 4 got)" ooox
  cmp -n 12K got old
  assert_eq "$(merged_io write "$disk" 0 4 new)" ooox
  tcmu-mem fault clear d
  block_read "$disk" 0 32
  cmp -n $((26 * 512)) reply new
  cmp -n $((6 * 512)) -i $((26 * 512)) reply old
  assert_eq "$(awk '{ print ($2 >= 3 && $6 >= 3) }' "/sys/block/${1#/dev/}/stat")" 1 'requests were merged'
}

make_old_and_new() { # SIZE
  head -c "$1" /dev/urandom >old
  head -c "$1" /dev/urandom >new
}

# marks: one-cpu
test_the_blocks_before_a_bad_sector_are_read_and_written() {
  make_old_and_new 1M
  check_blocks_before_the_bad_one "$(tcmu-mem create d --from old)"
}

# marks: long one-cpu
test_the_blocks_before_a_bad_sector_cross_iscsi() {
  make_old_and_new 1M
  check_blocks_before_the_bad_one "$(iscsi_login "$(tcmu-mem create d --from old --via iscsi)")"
}

assert_struck_and_clear() {
  assert_ge "$(tcmu-mem fault list one --json | jq '.[0].hits')" 1 hits
  tcmu-mem fault clear one
}

# The array has redundancy, so no read may fail. Its first 64 KiB lie on the disk `one`.
check_array() { # FIRST-DEVICE
  local array offset state
  udevadm settle
  array=$(unwatched /dev/md0)
  offset=$(<"/sys/block/md0/md/dev-${1#/dev/}/offset")
  make_old_and_new 1M
  dd if=old of="$array" bs=1M oflag=direct status=none

  tcmu-mem fault add one bad-sector --lba $((offset + 60))
  assert_eq "$(merged_io read "$array" 0 8 got)" oooooooo
  cmp -n 32K got old
  assert_struck_and_clear
  tcmu-mem fault add one bad-sector --lba $((offset + 100))
  cmp -n 1M "$array" old
  assert_struck_and_clear

  # Beside a write-mostly mirror, Linux 6.1's read_balance() reads across a block that md has recorded as bad.
  for state in /sys/block/md0/md/dev-*/state; do echo -writemostly >"$state"; done
  tcmu-mem fault add one bad-sector --on write --lba $((offset + 60))
  assert_eq "$(merged_io write "$array" 0 32 new)" "$(printf 'o%.0s' {1..32})"
  assert_struck_and_clear
  blockdev --flushbufs "$array"
  cmp -n 128K "$array" new
}

# marks: long one-cpu
test_raid_1_returns_the_right_bytes() {
  local one two
  one=$(tcmu-mem create one --size 8M) two=$(tcmu-mem create two --size 8M)
  mdadm --create /dev/md0 --quiet --metadata=1.2 --level=1 --raid-devices=2 --assume-clean "$one" --write-mostly "$two"
  check_array "$one"
}

# marks: long one-cpu
test_raid_5_returns_the_right_bytes() {
  local one two three
  one=$(tcmu-mem create one --size 8M) two=$(tcmu-mem create two --size 8M) three=$(tcmu-mem create three --size 8M)
  mdadm --create /dev/md0 --quiet --level=5 --chunk=64 --raid-devices=3 --assume-clean "$one" "$two" "$three"
  # Otherwise the cache would still hold all that was written, and answer for the disk.
  echo 32 >/sys/block/md0/md/stripe_cache_size
  check_array "$one"
}

# Prints the number of each file that fails to read. A file with the wrong bytes is fatal.
unreadable_files() {
  perl -e 'undef $/; open D, "<", "data"; $data = <D>;
    for (0 .. 199) {
      $got = "";
      sysread F, $got, 8192 if open F, "<", sprintf "mnt/%03d", $_;
      $got eq substr $data, 8192 * $_, length $got or die "file $_ has the wrong bytes\n";
      print "$_\n" if length $got < 8192;
    }'
}

# ext4 reads ahead in its inode table with a request for each block, and these are merged.
# marks: one-cpu
test_ext4_loses_only_the_files_on_bad_blocks() {
  local disk inode_block data_block
  head -c $((200 * 8192)) /dev/urandom >data
  mkdir files mnt
  split --bytes=8K --numeric-suffixes --suffix-length=3 data files/
  mkfs.ext4 -q -b 4096 -I 256 -d files image 16M
  { printf 'imap %03d\n' {0..199} && echo 'bmap 020 1'; } | debugfs -f - image >places
  awk '/located at block/ { print $4 + 0 }' places >inode-blocks
  inode_block=$(sed -n 150p inode-blocks) data_block=$(tail -n 1 places)
  awk -v bad="$inode_block" '$1 == bad || NR == 21 { print NR - 1 }' inode-blocks >expected
  assert_eq "$(wc -l <expected)" 17 'files on bad blocks'

  disk=$(tcmu-mem create d --from image --fault "bad-sector --lba $((inode_block * 8 + 3))" \
    --fault "bad-sector --lba $((data_block * 8))")
  mount -o ro,errors=continue "$disk" mnt
  unreadable_files >failed
  assert_eq "$(xargs <failed)" "$(xargs <expected)" 'unreadable files'
}
