# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# A script is in its place before it can be run.
class=atomicity call='(draft, hook)'
wrong='cd $MNT && echo : >draft && sync draft && mv draft hook && chmod +x hook'
mended='cd $MNT && echo : >draft && chmod +x draft && sync draft && mv draft hook'
check='[ ! -e $MNT/hook ] || [ -x $MNT/hook ]'
