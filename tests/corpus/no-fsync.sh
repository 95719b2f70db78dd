# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
class=data-durability call='write(balance, 2 bytes at 0)'
setup='echo 0 >$MNT/balance'
wrong='echo 1 1<>$MNT/balance && tcmu-mem mark saved'
mended='echo 1 1<>$MNT/balance && sync $MNT/balance && tcmu-mem mark saved'
check='[ ! -s $MARKS ] || grep -qx 1 $MNT/balance'
