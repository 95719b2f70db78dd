# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# The old bytes are gone before the new ones come.
class=atomicity call='openat(config, O_TRUNC)'
setup='echo old >$MNT/config'
wrong='cd $MNT && echo new >config && sync config'
mended='cd $MNT && echo new >draft && sync draft && mv draft config'
check='grep -qx -e old -e new $MNT/config'
