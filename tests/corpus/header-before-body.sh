# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# Within one file, the header says that a page is valid before that page is synced.
class=order call='pwrite(table, 1 byte at 8192)' function=header_before_body
setup='head -c 12K /dev/zero >$MNT/table'
wrong='$CORPUS/dynamic header-before-body'
mended="$wrong mended"
check='! grep -q H $MNT/table || grep -q B $MNT/table'
