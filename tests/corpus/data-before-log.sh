# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# A static program overwrites its data before its log is synced.
class=order call='pwrite(log, 1 byte at 0)' function=data_before_log
setup='echo 0 >$MNT/log && echo 0 >$MNT/data'
wrong='$CORPUS/static data-before-log'
mended="$wrong mended"
check='read -r log <$MNT/log && read -r data <$MNT/data && [ $log -ge $data ]'
