# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# A page of 16 KiB is not written in one piece.
class=torn-overwrite call='write(page, 16384 bytes at 0)'
setup='yes old | head -c 16K >$MNT/page'
write='yes new | dd bs=16K count=1 iflag=fullblock conv=notrunc,fsync status=none'
wrong="$write of=\$MNT/page"
mended="cd \$MNT && $write of=draft && mv draft page"
