# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# A Go program publishes a file that it has not synced.
class=order call='write(draft, 5 bytes at 0)' function=main.publish
wrong='$CORPUS/publish'
mended="$wrong mended"
check='[ ! -e $MNT/report ] || grep -qx done $MNT/report'
