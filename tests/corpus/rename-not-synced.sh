# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
class=folder-durability call='(draft, config)'
setup='echo old >$MNT/config'
wrong='cd $MNT && echo new >draft && sync draft && mv draft config && tcmu-mem mark saved'
mended='cd $MNT && echo new >draft && sync draft && mv draft config && sync . && tcmu-mem mark saved'
check='[ ! -s $MARKS ] || grep -qx new $MNT/config'
