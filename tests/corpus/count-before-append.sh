# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# The count of records is synced, and the record that it counts is not.
class=order call='write(log, 2 bytes at 2)'
setup='echo a >$MNT/log && echo 1 >$MNT/count'
count='echo 2 >draft && sync draft && mv draft count && sync .'
wrong="cd \$MNT && echo b >>log && $count"
mended="cd \$MNT && echo b >>log && sync log && $count"
check='read -r count <$MNT/count && [ $(wc -l <$MNT/log) -ge $count ]'
