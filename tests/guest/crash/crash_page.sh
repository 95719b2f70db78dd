# shellcheck shell=bash disable=SC2016 # commands expand $DISK
# The page of `crash --html`, in Chromium. The browser would take minutes in the guest, so the host opens the page.

HOSTILE='</pre></td><img src=picture.png><script>document.title = "owned"</script> &amp; "'"'"

prepare_on_host() {
  # shellcheck source=tests/harness/host.sh
  source tests/harness/host.sh
  need_tools chromium qemu-io
  local scratch
  scratch=$(mktemp -d)
  TEXT=$HOSTILE TCMU_MEM_DIR=$scratch/instance "$PROGRAMS/tcmu-mem" crash --fs none --size 1M --via nbd \
    --listen "$scratch/socket" --marks stdout --html "$scratch/page.html" \
    --run 'qemu-io -f raw -t writeback -c "write -P 1 0 4k" -c "sigraise 9" "$DISK" >&2; echo "$TEXT"' \
    --check '[ ! -s $MARKS ] || qemu-io -rf raw -c "read -P 1 0 4k" "$DISK" || ! echo "$TEXT" "<b>"' || (($? == 1))
  chromium --headless --no-sandbox --user-data-dir="$scratch/browser" --disable-background-networking \
    --host-resolver-rules='MAP * ~NOTFOUND' --dump-dom "file://$scratch/page.html" >"$PREPARED/dom.html"
  rm -r "$scratch"
}

in_page() { xmllint --html --xpath "$1" "$PREPARED/dom.html" 2>/dev/null; } # XPATH

# marks: long 6.12 one-cpu
test_a_browser_shows_the_time_line_and_keeps_text_as_text() {
  assert_eq "$(in_page 'string(//title)')" 'Crash test'
  assert_eq "$(in_page 'count(//script | //img | //b | //link | //*[@src or @href])')" 0
  assert_eq "$(in_page 'concat(//tr[2]/@class, " ", //tr[3]/@class, " ", //tr[4]/@class)')" 'lost mark crash'
  assert_contains "$(in_page 'string(//tr[@class = "lost"])')" 'write 1, 4096 bytes at 0'
  assert_contains "$(in_page 'string(//tr[@class = "mark"])')" '<img src=picture.png>'
  assert_contains "$(in_page 'string(//pre[1])')" "$HOSTILE <b>"
}
