# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# ext4 and btrfs start the writeback of a file that replaces another, but do not wait for it.
# A file of up to 2 KiB would be safe on btrfs, which keeps it in its metadata.
class=order call='write(draft, 3001 bytes at 0)'
setup='echo old >$MNT/config'
wrong='cd $MNT && printf "%3000s\n" new >draft && mv draft config'
mended='cd $MNT && printf "%3000s\n" new >draft && sync draft && mv draft config'
check='grep -qw -e old -e new $MNT/config'
