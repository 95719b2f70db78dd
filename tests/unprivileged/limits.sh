# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# Many disks, and many snapshots.

test_the_disk_after_the_thousandth_is_refused() {
  assert_refused 'there are 1000 disks' tcmu-mem run --size 1M --count 1000 --paths 0 -- tcmu-mem create d --size 1M --paths 0
  assert_refused 'no daemon' tcmu-mem list
}

store_kib() { du --summarize -k tcmu-mem/store/ | cut -f1; }

test_a_thousand_snapshots_come_and_go_without_a_leak() {
  local url round before reply
  repeat_byte 01 1M >image
  url=$(tcmu-mem create d --from image --via nbd --listen d.sock)
  before=$(store_kib)
  coproc qemu-io -f raw "$url"
  for ((round = 0; round < 1000; round++)); do
    tcmu-mem snapshot d s
    echo "write -P 2 $((round * 1024)) 512" >&"${COPROC[1]}"
    read -r -u "${COPROC[0]}" reply
    assert_contains "$reply" 'wrote 512/512'
    read -r -u "${COPROC[0]}" _
    tcmu-mem delete d@s
  done
  echo quit >&"${COPROC[1]}"
  assert_le "$(store_kib)" $((before + 512)) 'KiB in the store, where a pool keeps some pages at hand'
}
