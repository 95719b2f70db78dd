# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# An overwrite needs no commit, so it can pass a rename. On btrfs it needs one.
class=order call='(draft, 2)' hidden_on=btrfs
setup='cd $MNT && echo 1 >pointer && echo one >1 && echo two >draft'
wrong='cd $MNT && mv draft 2 && echo 2 1<>pointer && sync pointer .'
mended='cd $MNT && mv draft 2 && sync . && echo 2 1<>pointer && sync pointer'
check='read -r name <$MNT/pointer && [ -s $MNT/$name ]'
