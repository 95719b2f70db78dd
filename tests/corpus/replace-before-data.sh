# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# ext4 starts the writeback of a file that replaces another, but does not wait for it.
class=order call='write(draft, 4 bytes at 0)'
setup='echo old >$MNT/config'
wrong='cd $MNT && echo new >draft && mv draft config'
mended='cd $MNT && echo new >draft && sync draft && mv draft config'
check='grep -qx -e old -e new $MNT/config'
