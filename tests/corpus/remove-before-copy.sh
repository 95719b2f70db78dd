# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# It needs no check: the file or its archive must be whole.
class=order call='(file.gz, '
setup='seq 9000 >$MNT/file'
wrong='gzip $MNT/file'
mended='gzip --synchronous $MNT/file'
