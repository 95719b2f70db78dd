# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; commands expand $DISK
# Recording, clones of a point in the log, diff, and crash tests of a raw disk.

entries() { tcmu-mem log "$1" --json | jq -r 'map("\(.kind)\(if .fua then "!" else "" end)") | join(" ")'; } # NAME

# A clone of d reads as the commands expect.
assert_state() { # CLONE-OPTIONS COMMAND...
  # shellcheck disable=SC2086 # they are several words
  io "$(tcmu-mem clone d state $1 --via nbd --listen state.sock)" "${@:2}"
  tcmu-mem delete --force state
}

test_a_clone_is_any_point_of_the_log_even_after_a_kill() {
  local url
  repeat_byte 09 1M >image
  url=$(tcmu-mem create d --from image --record --via nbd --listen d.sock)
  qemu-io -f raw -t writeback -c 'write -P 1 0 8k' -c 'write -P 2 512 1k' -c flush -c 'write -f -P 3 64k 4k' "$url"
  tcmu-mem mark 'half <way>' --disk d
  crash_daemon
  qemu-io -f raw -t writeback -c 'discard 4k 60k' -c 'write -P 4 0 512' "$url"
  assert_eq "$(entries d)" 'write write flush write! flush mark discard write flush'

  assert_state '--at 0' 'read -P 9 0 1M'
  assert_state '--at 2' 'read -P 1 0 512' 'read -P 2 512 1k' 'read -P 1 1536 6656' 'read -P 9 8k 8k'
  assert_state '--at 2 --drop 1' 'read -P 9 0 512' 'read -P 2 512 1k' 'read -P 9 1536 8k'
  assert_state '--at 9 --drop 8,7:4096+4096,2' 'read -P 1 0 8k' 'read -P 0 8k 56k' 'read -P 3 64k 4k'
  tcmu-mem clone d half --at 'half <way>' --paths 0
  tcmu-mem clone d end --at 9 --paths 0
  assert_eq "$(tcmu-mem diff d end --json)" '[]'
  assert_eq "$(tcmu-mem diff half d --json | jq -c 'map([.offset, .length])')" '[[0,512],[4096,61440]]'
  tcmu-mem create other --from image --size 2M --paths 0
  assert_eq "$(tcmu-mem diff half other --json | jq -c 'map([.offset, .length])')" '[[0,8192],[65536,4096],[1048576,1048576]]'

  assert_refused '9 entries' tcmu-mem clone d e --at 10 --paths 0
  assert_refused 'not a write' tcmu-mem clone d e --at 9 --drop 3 --paths 0
  assert_refused 'not a write' tcmu-mem clone d e --at 9 --drop 2:0+512 --paths 0
  assert_refused 'no mark' tcmu-mem clone d e --at nowhere --paths 0
  assert_refused --record tcmu-mem log half
  assert_refused recording tcmu-mem power-cut d
  assert_refused 'one line' tcmu-mem mark $'a\nb' --disk d
  tcmu-mem delete d
  crash_daemon
  io "$(tcmu-mem attach half --via nbd --listen d.sock)" 'read -P 2 512 1k' 'read -P 3 64k 4k'
}

test_a_full_log_refuses_writes_and_stays_whole() {
  local url
  url=$(tcmu-mem create d --size 1M --limit 1M --record --via nbd --listen d.sock)
  io "$url" 'write -P 1 0 256k' 'write -P 2 0 256k'
  assert_fails io "$url" 'write -P 3 0 256k'
  assert_contains "$output" 'No space'
  crash_daemon
  assert_contains "$(tcmu-mem log d 2>&1)" 'refused requests'
  tcmu-mem clone d end --at "$(tcmu-mem log d --json | jq length)" --paths 0
  assert_eq "$(tcmu-mem diff d end --json)" '[]'
  io "$url" 'read -P 2 0 256k'
}

crash() { tcmu-mem crash --fs none --size 1M --via nbd --listen c.sock "$@"; }

# A record, and then the block that says that it is there.
commit() { echo "qemu-io -f raw -t writeback -c 'write -P 1 8k 8k' $1 -c 'write -P 2 0 4k' \"\$DISK\" && tcmu-mem mark done"; } # BARRIER
WHOLE='has() { qemu-io -r -f raw -c "read -P $*" "$DISK" >/dev/null; }
  if has 2 0 4k || grep -qx done "$MARKS"; then has 1 8k 8k && has 2 0 4k || { printf "<no> record\33\n"; exit 7; }; fi'

test_crash_finds_a_missing_flush_and_passes_with_it() {
  local again report
  capture crash --run "$(commit '')" --check "$WHOLE" --save failed.img --junit junit.xml --jobs 2
  assert_eq "$status" 1 "$output"
  assert_matches "$output" 'exited with 7.*after entry 2 of 4, before any mark.*lost: +(part of )?write 1, [0-9]+ bytes.*<no> record'
  assert_eq "$(od -An -tx1 -N1 failed.img)" ' 02'
  assert_matches "$(<junit.xml)" 'tests="9".* failures="3".*&lt;no&gt; record'
  assert_lacks "$(<junit.xml)" $'\33'
  report=$output
  assert_refused 'no daemon' tcmu-mem list

  again=$(sed -n 's/^  again: *//; T; :more; /--at [0-9]/! { N; b more }; p' <<<"$report")
  capture sh -c "$again --json 2>/dev/null"
  assert_eq "$status $(jq -c '[.states, .failures[0].at, .failures[0].lost[0].entry]' <<<"$output")" '1 [1,2,1]'
  tcmu-mem save "$(jq -r .kept.name <<<"$output")" kept.img
  cmp failed.img kept.img

  assert_eq "$(crash --run "$(commit '-c flush')" --check "$WHOLE" --json | jq -c '[.states, .left_out, .failures]')" '[6,0,[]]'
  assert_eq "$(crash --run "$(commit '')" --check true --states 2 --json | jq '.states == 2 and .left_out > 0')" true
}

# The commit record is sent with its data, or after it.
test_crash_knows_that_writes_in_flight_have_no_order() {
  local check='! qemu-io -r -f raw -c "read -P 2 0 4k" "$DISK" || qemu-io -r -f raw -c "read -P 1 8k 4k" "$DISK"'
  exits_with 1 'lost:   write 1,' --check "$check" \
    --run 'qemu-io -f raw -t writeback -c "aio_write -f -P 1 8k 4k" -c "aio_write -f -P 2 0 4k" -c aio_flush "$DISK"'
  exits_with 0 passed --check "$check" \
    --run 'qemu-io -f raw -t writeback -c "write -f -P 1 8k 4k" -c "write -f -P 2 0 4k" "$DISK"'
}

test_crash_finds_one_write_among_many_that_change_nothing() {
  exits_with 1 'lost:   write 1,' --states 10 --marks stdout \
    --run 'qemu-io -f raw -t writeback -c "write -P 1 0 4k" -c "sigraise 9" "$DISK" >&2; echo saved &&
      qemu-img bench -f raw -t unsafe -w -d 1 -c 200 -s 4k -o 8k "$DISK" >&2' \
    --check '[ ! -s "$MARKS" ] || qemu-io -r -f raw -c "read -P 1 0 4k" "$DISK"'
  assert_contains "$output" 'other runs and timings'
}

test_a_recording_gives_the_same_states_whole_or_in_shards() {
  local whole shard again
  recorded() { tcmu-mem crash --via nbd --listen c.sock --check "$WHOLE" --recording "$@"; }
  verdicts() { jq -c '.checked[] | [.number, .run, .at, .lost, .failure != null]'; }
  capture crash --setup 'qemu-io -f raw -c "write -P 9 512k 64k" "$DISK"' --run "$(commit '')" --check "$WHOLE" \
    --save-recording r --save first.img
  again=$(sed -n 's/^  again: *//; T; :more; /--at [0-9]/! { N; b more }; p' <<<"$output")
  assert_matches "$again" '--recording r --keep --at 2'
  assert_lacks "$again" --run
  capture sh -c "${again/--keep/--save second.img}"
  assert_eq "$status" 1 "$output"
  cmp first.img second.img

  whole=$(recorded r --json --jobs 2 | verdicts) || true
  assert_eq "$(grep -c true <<<"$whole") $(wc -l <<<"$whole")" '3 9'
  assert_eq "$(for shard in 1 2 3; do recorded r --json --jobs 1 --shard $shard/3 | verdicts || true; done | sort)" "$whole"

  head -c -9 r >short
  { head -c 400 r && printf x && tail -c +402 r; } >changed
  sed '2s/1048576/2097152/' r >resized
  sed '1s/recording 1/recording 2/' r >newer
  for shard in short changed resized; do assert_refused damaged recorded $shard; done
  assert_refused 'format 2' recorded newer
  assert_refused 'not a recording' recorded first.img
  assert_eq "$status" 3
  assert_refused 'no daemon' tcmu-mem list
}

test_an_accepted_write_can_be_flushed_at_the_limit() {
  local url
  url=$(tcmu-mem create d --size 64M --limit 1M --record --via nbd --listen d.sock)
  qemu-io -f raw -t writeback -c 'write -P 1 0 900k' -c flush "$url"
  assert_matches "$(entries d 2>&1)" '^write( flush)+$'
}

exits_with() { # STATUS PART CRASH-OPTION...
  capture crash "${@:3}"
  assert_eq "$status" "$1" "$output"
  assert_contains "$output" "$2"
}

test_crash_tells_a_failure_from_no_test() {
  exits_with 3 'wrote nothing' --run true --check true
  exits_with 3 '--run ended' --run 'exit 1' --check true
  exits_with 3 '--setup ended' --setup false --run true --check true
  exits_with 3 'log is full' --limit 64K --run 'qemu-io -f raw -c "write 0 1M" "$DISK"; true' --check true
  exits_with 3 'cannot write' --junit no/such.xml --run true --check true
  exits_with 3 'no crash of this run' --run "$(commit '-c flush')" --check true --at 3 --drop 1
  exits_with 2 zoned --zoned 64K --run true --check true
  exits_with 2 'one path' --paths 2 --run true --check true
  exits_with 1 'the check hung' --run "$(commit '')" --check 'sleep 100' --check-timeout 200ms --states 1
  assert_refused 'no daemon' tcmu-mem list
}
