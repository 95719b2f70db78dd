# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
class=atomicity call='unlinkat(config)'
setup='echo old >$MNT/config'
wrong='cd $MNT && echo new >draft && sync draft && rm config && mv draft config && sync .'
mended='cd $MNT && echo new >draft && sync draft && mv draft config && sync .'
check='grep -qx -e old -e new $MNT/config'
