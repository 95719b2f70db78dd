# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# Stores make no call, so the mapping is what the report can name.
class='' call='mmap(table, 12288 bytes at 0)' function=mapped_header
setup='head -c 12K /dev/zero >$MNT/table'
wrong='$CORPUS/dynamic mapped-header'
mended="$wrong mended"
check='! grep -q H $MNT/table || grep -q B $MNT/table'
