# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# The bytes are still in stdio's buffer when the file is synced.
class=data-durability call='write(journal, 6 bytes at 0)' function=fsync_before_fflush marks=stdout
setup=': >$MNT/journal'
wrong='$CORPUS/dynamic fsync-before-fflush'
mended="$wrong mended"
check='[ ! -s $MARKS ] || grep -qx entry $MNT/journal'
