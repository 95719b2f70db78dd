# shellcheck shell=bash
# The README's main job from start to end. It boots a guest of its own, so it runs on the host.

prepare_on_host() {
  targetcli-scripts/demo --guest >"$PREPARED/shown"
}

# marks: long 6.12 one-cpu
test_the_demo_has_shown_its_disk() {
  assert_matches "$(<"$PREPARED/shown")" '/dev/sd[a-z]+ +1G.*write: IOPS=[1-9].*DIRECT_ACCESS'
}
