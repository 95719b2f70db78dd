# shellcheck shell=bash
# `cargo install --git` of the last commit, run with no checkout present.

prepare_on_host() {
  # shellcheck source=tests/guest/lib/assert.sh
  source tests/guest/lib/assert.sh
  # shellcheck source=tests/guest/lib/docs.sh
  source tests/guest/lib/docs.sh
  # With the flags and the folder of tests/harness/build, it runs in the guest and reuses the dependencies.
  # Optimising our own code would only take minutes.
  url=file://$PROJECT RUSTFLAGS="${RUSTFLAGS:-} -C target-feature=+crt-static" sh -ec "$(doc_block README.md Install 2) \"\$@\"" sh \
    --root "$PREPARED" --profile "$PROFILE" --target x86_64-unknown-linux-gnu --target-dir "$PROJECT/target" \
    --config "profile.$PROFILE.package.tcmu-mem.opt-level=0"
}

# marks: ci 6.12
test_the_installed_program_runs_a_disk() {
  # shellcheck disable=SC2016 # the inner shells expand these
  assert_eq "$(unshare --mount sh -ec 'mount -t tmpfs none /project; mount -t tmpfs none /usr/local/bin
    "$PREPARED/bin/tcmu-mem" run --size 8M -- sh -c "blockdev --getsize64 \$DISK"')" $((8 << 20))
  assert_nothing_left
}
