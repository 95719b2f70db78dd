# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# The faults after which an initiator has to ask again.

check_short_reads() { # DEVICE HITS
  local rule
  rule=$(tcmu-mem fault add d short --lba 2048-4095)
  dd if="$1" of=reply bs=64K skip=16 count=1 iflag=direct status=none
  cmp -n 64K -i 1M:0 data reply
  assert_eq "$(hits_of d "$rule")" "$2"
  blockdev --flushbufs "$1"
  cmp data "$1"
}

# marks: one-cpu
test_a_short_read_has_a_residual() {
  local disk
  head -c 4M /dev/urandom >data
  disk=$(tcmu-mem create d --from data)
  tcmu-mem fault add d short --lba 5000 --count 1
  raw_read "$disk" 5000 8
  cmp reply <(tail -c +$((5000 * 512 + 1)) data | head -c 2048)
  # Linux asks for the rest each time: 128 blocks, 64, and so on down to one, which cannot be halved.
  check_short_reads "$disk" 7
  assert_refused 'only reads' tcmu-mem fault add d short --on write
}

# marks: new one-cpu
test_a_short_read_through_ublk() {
  head -c 4M /dev/urandom >data
  # A newer kernel takes the reply as whole, which it is.
  check_short_reads "$(tcmu-mem create d --from data --via ublk)" "$([[ $KERNEL == 6.12 ]] && echo 7 || echo 1)"
}

queue_depth() { cat "/sys/block/${1##*/}/device/queue_depth"; } # DEVICE
queue_is_under() { (($(queue_depth "$1") < $2)); }              # DEVICE DEPTH

# marks: one-cpu
test_a_full_queue_is_told_and_outlasted() {
  local disk depth rule
  make_blocks data
  disk=$(unwatched "$(tcmu-mem create d --size 4M)")
  rule=$(tcmu-mem fault add d queue-full --on write --count 3)
  block_write "$disk" 1 data
  has_hits d "$rule" 3
  assert_block "$disk" 1 data

  # Linux shortens its queue for TASK SET FULL, and not for BUSY.
  depth=$(queue_depth "$disk")
  rule=$(tcmu-mem fault add d queue-full --lba 1)
  assert_block "$disk" 1 data &
  wait_until 20 queue_is_under "$disk" "$depth"
  tcmu-mem fault clear d "$rule"
  wait $!

  rule=$(tcmu-mem fault add d queue-full --lba 6000 --count 2)
  qemu-io -f raw -c 'read 3072000 512' "$(tcmu-mem attach d --via nbd --listen ./d.sock)"
  has_hits d "$rule" 2
}
