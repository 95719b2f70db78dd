# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# A reader that takes the file's size for the length of its records.
class=torn-append call='write(log, 12288 bytes at 4096)'
setup='yes old | head -c 4K >$MNT/log'
append='yes new | dd bs=12K count=1 iflag=fullblock oflag=append conv=notrunc,fsync status=none'
wrong="$append of=\$MNT/log"
mended="cd \$MNT && cp log draft && $append of=draft && mv draft log"
check='case $(grep -cx new $MNT/log) in 0 | 3072) ;; *) false ;; esac'
