# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
class=atomicity call='write(log, 4 bytes at 10)'
setup='echo old=value >$MNT/log'
wrong='cd $MNT && printf new= >>log && echo value >>log && sync log'
mended='cd $MNT && cp log draft && printf new= >>draft && echo value >>draft && sync draft && mv draft log'
check='! grep -qv =value $MNT/log'
