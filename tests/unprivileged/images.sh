# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Loading and saving images.

test_images_load_from_files_pipes_and_archives() {
  local packer
  make_image
  tcmu-mem create d --paths 0 --from image
  assert_le "$(listed d .used)" $((100 << 10)) 'bytes for 65 KiB of data'

  assert_loads padded --from image
  assert_loads padded --from - < <(cat image)
  for packer in gzip bzip2 xz zstd; do
    # Two joined archives, under a name that says nothing.
    { head -c 5000 image | "$packer" -1 && tail -c +5001 image | "$packer" -1; } >packed
    assert_loads padded --from packed
  done
  truncate -s 8M padded
  assert_loads padded --size 8M --from - < <(cat packed)

  # Only a terminal gets the bar.
  assert_eq "$(tcmu-mem create quiet --paths 0 --from image 2>&1)" ''
  assert_contains "$(TERM=xterm script -qec 'tcmu-mem create shown --paths 0 --from image' /dev/null </dev/null)" loading
}

test_a_bad_image_leaves_no_disk() {
  local packer create=(tcmu-mem create d --paths 0)
  start_daemon --limit 2M
  make_image
  for packer in gzip bzip2 xz zstd; do
    "$packer" -1 <image >packed
    head -c 30000 packed >short
    assert_refused 'cut short or damaged' "${create[@]}" --from short
    head -c -1 packed >short
    assert_refused 'cut short or damaged' "${create[@]}" --from short
    printf 'rot' | dd of=packed bs=1 seek=20000 conv=notrunc status=none
    assert_refused 'cut short or damaged' "${create[@]}" --from packed
  done

  assert_refused 'larger than' "${create[@]}" --size 1M --from image
  assert_refused 'larger than' "${create[@]}" --size 1M --from <(cat /dev/zero)
  repeat_byte 01 3M >full
  assert_refused 'memory limit' "${create[@]}" --from full
  assert_refused 'memory limit' "${create[@]}" --limit 64K --from image
  assert_refused 'cannot open' "${create[@]}" --from absent

  # A load that is killed half-way.
  mkfifo pipe
  "${create[@]}" --from pipe &
  exec 4>pipe
  head -c 1500K full >&4
  wait_until 20 is_in_state d loading
  kill -KILL $!
  wait_until 20 is_in_state d ''

  assert_no_disk
}

assert_no_disk() {
  assert_eq "$(tcmu-mem list --json)" '[]'
  assert_eq "$(ls -A tcmu-mem/store/)" ''
}

test_what_qemu_img_writes_loads_from_a_file_a_pipe_and_an_archive() {
  local format words
  start_daemon
  make_image
  for format in qcow2 'qcow2 -c' vmdk 'vmdk -o subformat=streamOptimized' vhdx vdi qed \
    'vpc -o force_size=on' 'vpc -o force_size=on,subformat=fixed'; do
    read -ra words <<<"$format"
    qemu-img convert -O "${words[@]}" padded converted
    # Neither a URL nor an option.
    mv converted $'nbd:a,b=\xFF'
    assert_loads padded --from $'nbd:a,b=\xFF'
    assert_loads padded --from - <$'nbd:a,b=\xFF'
    assert_loads padded --from <(zstd <$'nbd:a,b=\xFF')
  done
  assert_no_disk

  qemu-img convert -O vmdk -o subformat=streamOptimized padded vm-disk1.vmdk
  echo '<?xml version="1.0"?><Envelope/>' >vm.ovf
  sha256sum vm-disk1.vmdk >vm.mf
  tar --format=ustar -cf vm.ova vm.ovf vm-disk1.vmdk vm.mf
  assert_loads padded --from vm.ova
  cp padded disk.raw
  tar --sparse -czf cloud.tar.gz disk.raw
  assert_loads padded --from cloud.tar.gz
  tar --format=v7 -cf old.tar disk.raw
  assert_loads padded --from old.tar
  for format in 0.0 0.1 1.0; do
    tar --sparse --format=pax --sparse-version=$format -cf pax.tar --hole-detection=raw disk.raw vm.mf
    assert_loads padded --from pax.tar
    assert_loads padded --from pax.tar --member disk.raw
    assert_refused 'cut short' tcmu-mem create d --paths 0 --from <(head -c 30K pax.tar)
  done

  truncate -s %512 cloud.tar.gz
  assert_loads cloud.tar.gz --from cloud.tar.gz --format RAW
  assert_loads vm.ova --from - --format raw < <(cat vm.ova)

  qemu-img convert -f raw -O vpc -o force_size=on,subformat=fixed vm.ova nested.vhd
  assert_loads vm.ova --from nested.vhd

  # Neither qemu-img's writes nor its reads are the disk's own.
  tcmu-mem create d --paths 0 --from vm.ova --read-only --cache volatile --fault offline
  tcmu-mem power-cut d
  tcmu-mem save d saved.qcow2
  qemu-img compare -q saved.qcow2 padded
}

test_xz_loads_from_a_slow_pipe() {
  local size left
  for size in 1001 1002 1003; do
    head -c "$size" /dev/urandom >image
    truncate -s 64K image
    xz -kf image
    assert_loads image --from - < <(head -c -40 image.xz && for left in {40..1}; do
      sleep 0.01 && dd if=image.xz bs=1 skip=$(($(stat -c %s image.xz) - left)) count=1 status=none
    done)
  done
}

test_save_writes_what_the_name_says_and_that_loads() {
  local name
  start_daemon
  make_image
  tcmu-mem create d --paths 0 --from image
  tcmu-mem snapshot d@first
  for name in qcow2:qcow2 vmdk:vmdk vhd:vpc vhdx:vhdx vdi:vdi qed:qed; do
    tcmu-mem save d@first "out.${name%:*}"
    qemu-img compare -q -f "${name#*:}" -F raw "out.${name%:*}" padded
    assert_loads padded --from "out.${name%:*}"
  done
  grep -q 'SPARSE "out.vmdk"' out.vmdk
  for name in gz:gzip bz2:bzip2 xz:xz zst:zstd; do
    tcmu-mem save d "out.img.${name%:*}"
    "${name#*:}" -dc "out.img.${name%:*}" | cmp - padded
    assert_loads padded --from "out.img.${name%:*}"
  done
  tcmu-mem save d out.qcow2.xz
  xz -dc out.qcow2.xz >unpacked
  qemu-img compare -q -f qcow2 -F raw unpacked padded
  tcmu-mem save d - | cmp - padded
  tcmu-mem save d - --format zstd | zstd -d | cmp - padded
  tcmu-mem save d - --format qcow2 | assert_loads padded --from -
  tcmu-mem save d out.qcow2 --format raw
  cmp out.qcow2 padded
  assert_refused 'cannot write .ova' tcmu-mem save d out.ova
  assert_contains "$(script -qec 'tcmu-mem save d -' /dev/null </dev/null || true)" 'is a terminal'
  tcmu-mem delete d
  assert_no_disk
}

test_save_leaves_written_zeros_as_holes() {
  local url size=$((16 * 1024 * 1024 + 512)) target
  start_daemon
  url=$(tcmu-mem create d --size "$size" --via nbd --listen d.sock)
  truncate --size "$size" expected
  # One page begins with zeros and ends with data, and the last is partial.
  for target in "$url" expected; do
    qemu-io -f raw -c 'write -q -P 0 0 8M' -c 'write -q -P 7 7680 512' -c 'write -q -P 8 1M 600k' \
      -c 'write -q -P 9 16M 512' "$target"
  done
  tcmu-mem save d out.raw
  cmp out.raw expected
  assert_eq "$(qemu-img map -f raw --output=json out.raw | jq '[.[] | select(.data).length] | add')" $((604 * 1024 + 512))
  tcmu-mem save d - | cmp - expected
}

test_an_image_reads_another_file_only_when_asked() {
  local file create=(tcmu-mem create d --paths 0)
  start_daemon
  make_image
  qemu-img create -q -f qcow2 -b padded -F raw overlay.qcow2
  qemu-img convert -O qcow2 -o data_file=clusters padded external.qcow2
  qemu-img convert -O vmdk -o subformat=monolithicFlat padded flat.vmdk
  for file in overlay.qcow2 external.qcow2 flat.vmdk; do
    assert_refused --allow-backing "${create[@]}" --from "$file"
    assert_loads padded --from "$file" --allow-backing
  done
  assert_refused --allow-backing "${create[@]}" --from flat.vmdk --format vmdk
  assert_refused --allow-backing "${create[@]}" --from <(gzip <overlay.qcow2)
  assert_refused 'give its path' "${create[@]}" --allow-backing --from <(gzip <overlay.qcow2)
  mkfifo commands
  qemu-io overlay.qcow2 <commands >answers &
  exec 4>commands
  wait_until 20 test -s answers
  assert_refused 'open for writing' "${create[@]}" --allow-backing --from overlay.qcow2
  exec 4>&-
  wait $!
  assert_refused 'install qemu-utils' env PATH="$PWD/bin" "${create[@]}" --from overlay.qcow2
  assert_no_disk
}

test_a_damaged_or_interrupted_conversion_leaves_no_disk_and_no_file() {
  local format cut create=(tcmu-mem create d --paths 0)
  start_daemon --limit 8M
  head -c 3M /dev/urandom >raw
  # qemu-img itself would make up zeros for what is missing.
  for format in qcow2 vmdk vpc vhdx vdi qed; do
    qemu-img convert -O "$format" raw whole
    # A VHD or a VHDX ends in room that holds no data.
    for cut in 300000 "$([[ $format == v[ph]* ]] && echo 3000000 || echo -1000)"; do
      head -c "$cut" whole >short
      assert_refused 'cut short or damaged' "${create[@]}" --from short
      assert_refused 'cut short or damaged' "${create[@]}" --from <(zstd -1 <short)
    done
  done

  qemu-img convert -O qcow2 raw whole
  assert_refused 'larger than' "${create[@]}" --size 1M --from whole
  assert_refused 'larger than' "${create[@]}" --size 1M --from <(cat whole)
  assert_refused 'memory limit' "${create[@]}" --limit 1M --from whole
  # The unpacked file and the disk are in memory together.
  tcmu-mem create other --paths 0 --from raw
  assert_refused 'memory limit' "${create[@]}" --from <(cat whole)
  assert_loads raw --from whole

  # This qemu-img does its work and then waits to be interrupted.
  mkdir slow out
  # shellcheck disable=SC2016 # the script expands it
  printf '#!/bin/sh\n%s "$@" || exit\n[ $1 != convert ] || { : >converted; exec sleep 100; }\n' "$(type -P qemu-img)" >slow/qemu-img
  chmod +x slow/qemu-img
  PATH=$PWD/slow:$PATH "${create[@]}" --from whole &
  wait_until 20 rm converted
  kill -KILL $!
  wait_until 20 is_in_state d ''
  PATH=$PWD/slow:$PATH tcmu-mem save other out/file.qcow2 &
  wait_until 20 rm converted
  kill -KILL $!
  assert_fails_in_background $!
  assert_eq "$(ls -A out)" ''

  PATH=$PWD/slow:$PATH "${create[@]}" --from whole &
  wait_until 20 rm converted
  kill -KILL "$(<tcmu-mem/lock)" $!
  wait || true
  start_daemon
  tcmu-mem delete other
  assert_no_disk
}

test_a_large_sparse_qcow2_takes_the_memory_of_its_data() {
  qemu-img create -q -f qcow2 large.qcow2 10G
  qemu-io -c 'write -P 1 0 4M' -c 'write -P 0 1G 4M' -c 'write -P 2 5G 4K' -c 'write -P 3 10236M 4M' large.qcow2
  assert_contains "$(TERM=xterm script -qec 'tcmu-mem create d --paths 0 --from large.qcow2' /dev/null </dev/null)" loading
  assert_eq "$(listed d .size)" $((10 << 30))
  assert_le "$(listed d .used)" $(((8 << 20) + (100 << 10))) 'bytes for 8 MiB of data'
  tcmu-mem save d again.qcow2
  qemu-img compare -q again.qcow2 large.qcow2
  assert_le "$(stat -c %s again.qcow2)" $((9 << 20))
}

test_an_image_is_called_what_it_is() {
  local create=(tcmu-mem create d --paths 0)
  make_image
  { bzip2 <image && printf '<key>blkx</key>koly\0\0\0\4\0\0\2\0' && head -c 500 /dev/zero; } >image.dmg
  assert_refused dmg2img "${create[@]}" --from image.dmg
  assert_refused dmg2img "${create[@]}" --from - < <(cat image.dmg)

  split -d -a 9 -b 40K image disk.vmdk.
  tar -cf image.ova disk.vmdk.*
  assert_refused 'numbered chunks' "${create[@]}" --from image.ova

  qemu-img create -q -f qcow2 -o lazy_refcounts=on killed.qcow2 8M
  assert_fails qemu-io -t writeback -f qcow2 -c 'write -q -P 7 0 1M' -c flush -c 'sigraise 9' killed.qcow2
  qemu-img convert -O raw killed.qcow2 killed.raw
  assert_loads killed.raw --from killed.qcow2

  # 32 blocks of 2048 bytes.
  { head -c 32K /dev/zero && printf '\1CD001%74s\40\0\0\0%44s\0\10' '' ''; } >disc.iso
  truncate -s 62K disc.iso
  assert_contains "$(tcmu-mem create file --paths 0 --from disc.iso 2>&1)" 'ISO of 65536 bytes that is cut short'
  assert_contains "$(gzip <disc.iso | tcmu-mem create pipe --paths 0 --from - 2>&1)" 'cut short'
  truncate -s 64K disc.iso
  assert_eq "$(tcmu-mem create whole --paths 0 --from disc.iso 2>&1)" ''
}

test_member_chooses_among_the_images_of_an_archive() {
  local archive create=(tcmu-mem create d --paths 0)
  start_daemon
  make_image
  mkdir boot && cp image boot/a.img && repeat_byte 07 64K >'b ü.img' && echo 'Write it to a card.' >README
  zip -q one.zip README boot/a.img
  assert_loads padded --from one.zip
  assert_loads padded --from - < <(zip -q - boot/a.img | cat)
  zip -qZ bzip2 two.zip README boot/a.img 'b ü.img'
  tar -czf two.tgz ./README ./boot './b ü.img'
  for archive in two.zip two.tgz; do
    assert_refused 'choose one with --member' "${create[@]}" --from "$archive"
    assert_refused 'no file "c.img"' "${create[@]}" --from "$archive" --member c.img
    assert_loads padded --from "$archive" --member a.img
    assert_loads padded --from "$archive" --member ./boot/a.img
    assert_loads 'b ü.img' --from "$archive" --member 'b ü.img'
  done
  cp 'b ü.img' a.img && tar -cf twice.tar boot/a.img a.img
  assert_loads a.img --from twice.tar --member ./a.img
  assert_refused 'leave --member out' "${create[@]}" --from image --member a.img

  assert_refused 'cut short' "${create[@]}" --from <(head -c -100 one.zip)
  zip -qP secret locked.zip boot/a.img
  assert_refused 'Password' "${create[@]}" --from locked.zip
  zip -q0 stored.zip boot/a.img
  printf rot | dd of=stored.zip bs=1 seek=20000 conv=notrunc status=none
  assert_refused damaged "${create[@]}" --from stored.zip
  assert_no_disk
}

test_write_pointers_go_beside_the_image() {
  local name zoned=(--paths 0 --zoned 1M --zone-capacity 512K)
  pointers() { jq -c .zones.written "$1.zones"; }
  start_daemon
  repeat_byte 07 4K >first && truncate -s 4M first
  assert_contains "$(tcmu-mem create guessed "${zoned[@]}" --from first 2>&1)" 'pointers are guessed'
  tcmu-mem save guessed first
  assert_eq "$(pointers first)" '[[0,4096,false,4096]]'

  # Zones that end in zeros, and one that was finished.
  jq '.zones.written = [[0,8192,false,4096],[1,524288,false,0],[3,512,true,0]]' first.zones >edited && mv edited first.zones
  assert_eq "$(tcmu-mem create d "${zoned[@]}" --from first 2>&1)" ''
  for name in again.raw again.qcow2.gz; do
    assert_eq "$(tcmu-mem save d $name 2>&1 && tcmu-mem create $name "${zoned[@]}" --from $name 2>&1)" ''
    tcmu-mem save $name last
    assert_eq "$(pointers last)" "$(pointers first)"
  done
  assert_contains "$(tcmu-mem save d - 2>&1 >/dev/null)" 'will be guessed'
  assert_contains "$(tcmu-mem create other --paths 0 --zoned 2M --from last 2>&1)" 'saved with --zoned 1M --zone-capacity 512K'
  assert_contains "$(tcmu-mem create plain --paths 0 --from last 2>&1)" 'this disk has no zones'
  truncate -s 4M emptied && cp last.zones emptied.zones
  assert_contains "$(tcmu-mem create emptied "${zoned[@]}" --from emptied 2>&1)" 'zone 0 has changed'
  assert_refused 'whole zones' tcmu-mem create short "${zoned[@]}" --size 3584K
  printf new | dd of=last bs=1M seek=2 conv=notrunc status=none
  assert_contains "$(tcmu-mem create changed "${zoned[@]}" --from last 2>&1)" 'zone 2 has changed'
  printf new | dd of=last bs=1K seek=600 conv=notrunc status=none
  assert_refused 'past the capacity of zone 0' tcmu-mem create gap "${zoned[@]}" --from last
  tcmu-mem save plain last
  [[ ! -e last.zones ]] || fail 'the pointers of the earlier image are still there'

  tcmu-mem create large --size 1M --block-size 4096 --paths 0
  assert_contains "$(tcmu-mem save large last 2>&1)" 'load it with --block-size 4096'
  gzip <first | tcmu-mem create packed --paths 0 --format raw --from -
  assert_contains "$(tcmu-mem save packed last 2>&1)" 'load the raw file with --format raw'
}
