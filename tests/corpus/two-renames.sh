# shellcheck shell=sh disable=SC2016,SC2034 # tests/guest/crash/corpus.sh reads these, and commands expand $MNT
# A key and its certificate must change together.
class=atomicity call='(new/key, old/key)'
setup='cd $MNT && mkdir old && echo 1 >old/key && echo 1 >old/cert && ln -s old current'
prepare='cd $MNT && mkdir new && echo 2 >new/key && echo 2 >new/cert && sync new/key new/cert new .'
wrong="$prepare && mv new/key old/key && mv new/cert old/cert"
mended="$prepare && ln -s new next && sync -f . && mv -T next current"
check='cmp $MNT/current/key $MNT/current/cert'
