# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# The NBD server, with the clients that people use.

test_nbd_clients_agree_with_the_disk() {
  local url tcp
  truncate -s 64M image
  head -c 1M /dev/urandom | dd of=image bs=1M seek=3 conv=notrunc iflag=fullblock status=none
  url=$(tcmu-mem create d --size 64M --via nbd --listen 'a b.sock')
  assert_eq "$(stat -c %a 'a b.sock')" 600
  assert_refused --allow-remote tcmu-mem attach d --via nbd --listen 0.0.0.0:10809
  tcp=$(tcmu-mem attach d --via nbd --listen 0)
  assert_matches "$tcp" '^nbd://127.0.0.1:[0-9]+$'
  qemu-img convert -n -f raw -O raw image "$url"

  crash_daemon
  # One client stops in the middle of its handshake, and another asks for 256 MiB and reads none of it.
  exec 3<>"/dev/tcp/127.0.0.1/${tcp##*:}" 4<>"/dev/tcp/127.0.0.1/${tcp##*:}"
  printf '\0\0\0\3IHAVEOPT\0\0\0\1\0\0\0\0' >&4
  printf '\x25\x60\x95\x13\0\0\0\0cookie%02d\0\0\0\0\0\0\0\0\2\0\0\0' {1..8} >&4
  nbdinfo --json "$tcp" | jq -e '.structured and (.exports[0] | ."export-size" == 67108864 and .can_multi_conn and .can_fua and .can_trim and .can_zero)'
  assert_eq "$(qemu-img map --output=json -f raw "$url" | jq -c 'map(select(.data) | [.start, .length])')" '[[3145728,1048576]]'
  assert_eq "$(nbdinfo --map --totals --json "$url" | jq -c 'map(.size)')" '[1048576,66060288]'
  nbdcopy "$tcp" copy
  cmp image copy
  tcmu-mem snapshot d s
  head -c 1M /dev/urandom | dd of=image bs=1M seek=9 conv=notrunc iflag=fullblock status=none
  nbdcopy --connections=4 image "$url"
  tcmu-mem save d saved
  cmp image saved
  assert_refused 'a client is connected' tcmu-mem delete d
  tcmu-mem delete d --force
  [[ ! -e 'a b.sock' ]] || fail 'the socket is still there'
}

test_snapshots_faults_and_power_cuts_work_and_outlive_a_kill() {
  local url
  url=$(tcmu-mem create d --size 8M --cache volatile --via nbd --listen d.sock)
  io "$url" 'write -P 1 0 64k' flush
  tcmu-mem snapshot d one
  tcmu-mem fault add d bad-sector --on write --lba 16
  assert_refused 'Input/output error' io "$url" 'write -P 2 0 64k'
  crash_daemon
  io "$url" 'read -P 2 0 8k' 'read -P 1 8k 56k'
  tcmu-mem fault clear d
  tcmu-mem power-cut d
  assert_refused 'Input/output error' io "$url" 'read 0 512'
  tcmu-mem power-on d
  tcmu-mem rollback d one
  io "$url" 'read -P 1 0 64k'
  tcmu-mem save d image
  io "$(tcmu-mem create e --from image --via nbd --listen 0)" 'read -P 1 0 64k' 'read -P 0 64k 64k'
  # shellcheck disable=SC2016 # the command expands it
  tcmu-mem run --clone d --via nbd --listen r.sock -- sh -c 'qemu-io -f raw -c "read -P 1 0 64k" "$DISK"'
}
