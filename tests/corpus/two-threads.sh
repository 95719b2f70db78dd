# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# Joining a thread does not wait for the disk.
class=order call='pwrite(log, 1 byte at 0)' function=write_log
setup='echo 0 >$MNT/log && echo 0 >$MNT/data'
wrong='$CORPUS/dynamic two-threads'
mended="$wrong mended"
check='read -r log <$MNT/log && read -r data <$MNT/data && [ $log -ge $data ]'
