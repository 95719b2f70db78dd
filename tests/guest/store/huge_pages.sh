# shellcheck shell=bash disable=SC2154 # the assertions set $output
# Huge pages make first writes cheap, and must cost no memory and no safety.

THP=/sys/kernel/mm/transparent_hugepage

# Changes a setting until the test ends.
set_thp() { # FILE VALUE
  restore+="echo $(sed 's/.*\[\(.*\)\].*/\1/' "$THP/$1") >$THP/$1;"
  # shellcheck disable=SC2064 # the values are those of now
  trap "$restore" EXIT
  echo "$2" >"$THP/$1"
}

store_kib() { du -sk --exclude=control "$store/" | cut -f1; }
io() { qemu-io -f raw -c "$1" "$url"; }      # COMMAND

# Returns when khugepaged has been through every process, and has filled the holes of a file that lets it.
await_khugepaged() {
  set_thp khugepaged/scan_sleep_millisecs 10
  python3 -S - "$store/control" "$THP/khugepaged/full_scans" <<'PYTHON'
import mmap, os, sys, time
file = os.open(sys.argv[1], os.O_RDWR)
memory = mmap.mmap(file, 0)
scans = lambda: int(open(sys.argv[2]).read())
first, deadline = scans(), time.monotonic() + 60
while scans() < first + 3 or os.fstat(file).st_blocks < 4096:
    assert time.monotonic() < deadline, "khugepaged fills no holes"
    time.sleep(0.05)
os.unlink(sys.argv[1])
PYTHON
}

# The instance's store is $store, on the tmpfs at $tmpfs.
check_guards() { # TCMU-MEM...
  local url sum pid restore=''
  url=$("$@" create d --size 1T --via nbd --listen 0)
  assert_le "$(store_kib)" 64 'KiB of an empty disk'
  io 'write -P 7 0 2M'
  assert_le "$(store_kib)" $((2048 + 128)) 'KiB of a small disk'
  io 'write -P 7 2M 22M'
  assert_ge "$(meminfo_kib ShmemHugePages)" $((18 * 1024)) 'KiB in huge pages'
  assert_le "$(store_kib)" $((26 * 1024 + 128)) 'KiB of a large disk'

  fio --name=trim --ioengine=nbd --uri="$url" --rw=trim:4k --bs=4k --size=24M --io_size=12M --iodepth=32 >/dev/null
  wait_until 10 store_is_under $((12 * 1024 + 128))
  echo data >"$store/control"
  truncate --size 4M "$store/control"
  mount -o remount,huge=always "$tmpfs"
  await_khugepaged
  mount -o remount,huge=never "$tmpfs"
  assert_le "$(store_kib)" $((12 * 1024 + 128)) 'KiB after a pass of khugepaged'

  # The holes fill first, then some huge pages, and the room that is left is too small for another.
  mount -o remount,size=31M "$tmpfs"
  pid=$(<"$store/../lock")
  assert_fails io 'write -P 9 1G 24M'
  assert_contains "$output" 'No space left on device'
  assert_eq "$(df --output=avail "$tmpfs" | tail -n 1 | xargs)" 0 'KiB left'
  assert_eq "$(<"$store/../lock")" "$pid"
  io 'discard 1G 24M'
  io 'write -P 9 2G 16M'
  mount -o remount,size=100% "$tmpfs"

  kill -KILL "$pid"
  wait_until 30 process_is_gone "$pid"
  wait_until 30 "$@" list
  io 'read -P 9 2G 16M'
  sum=$(python3 -Sc 'import sys; sys.stdout.buffer.write((bytes(4096) + b"\7" * 4096) * 3072)' | cksum)
  qemu-img dd -f raw -O raw bs=1M count=24 if="$url" of=copy
  assert_eq "$(cksum <copy)" "$sum"
  "$@" delete d
}

test_huge_pages_keep_their_guards() {
  local store=/run/tcmu-mem/store tmpfs=/run/tcmu-mem/store
  check_guards tcmu-mem
}

# marks: long one-cpu
test_huge_pages_keep_their_guards_on_a_tmpfs_that_is_not_ours() {
  local tmpfs=/tmp/theirs store=/tmp/theirs/instance/store
  mkdir -p "$tmpfs"
  mount -t tmpfs -o mode=1777 theirs "$tmpfs"
  check_guards setpriv --reuid=65534 --regid=65534 --clear-groups env TCMU_MEM_DIR="$tmpfs/instance" tcmu-mem
}

# marks: one-cpu
test_a_kernel_without_huge_pages_serves_small_ones() {
  local disk restore=''
  set_thp shmem_enabled deny
  disk=$(tcmu-mem create d --size 16M)
  fio_verify "$disk" 16M
  assert_eq "$(meminfo_kib ShmemHugePages)" 0
  assert_ge "$(disk_field d used)" $((15 << 20))
}

# A split takes a huge page out of the daemon's page tables, while other requests are using the rest of it.
# marks: long
test_io_goes_on_while_discards_split_its_huge_pages() {
  local disk before
  disk=$(tcmu-mem create d --size 32M) before=$(shmem_kib)
  # Written in turn, the two halves share every huge page.
  fio --filename="$disk" --direct=1 --bs=64k --rw=write --ioengine=libaio --iodepth=1 --size=16M \
    --rate_iops=200 --name=first --name=second --offset=16M >/dev/null
  fio --name=trim --filename="$disk" --rw=randtrim --bs=64k --offset=16M --size=16M --rate_iops=100 >/dev/null &
  fio_verify "$disk" 16M
  wait $!
  wait_until 10 shmem_is_under $((before + 17 * 1024))
  assert_eq "$(dd if="$disk" bs=1M skip=16 iflag=direct status=none | cksum)" "$(zeros_sum 16)"
}
