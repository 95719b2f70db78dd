# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# A transaction that commits by removing its journal.
class=folder-durability call='unlinkat(db/journal)' marks=stdout
setup='mkdir $MNT/db && echo undo >$MNT/db/journal'
wrong='rm $MNT/db/journal && echo committed'
mended='rm $MNT/db/journal && sync $MNT/db && echo committed'
check='[ ! -s $MARKS ] || [ ! -e $MNT/db/journal ]'
