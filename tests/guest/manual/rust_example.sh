# shellcheck shell=bash
# The library's example, in a project of its own that depends on the last commit by its git URL.

prepare_on_host() {
  local built program
  mkdir -p "$PREPARED"/project/{src,tests}
  cd "$PREPARED/project" || return
  : >src/lib.rs
  cp "$PROJECT/docs/examples/bad-sector.rs" "$PROJECT/docs/examples/power-cycle.rs" tests/
  {
    printf '[package]\nname = "newcomer"\nedition = "2024"\n'
    sed -n "/^\/\/! \[dev-dependencies\]/,+1 { s|^//! ||; s|<URL>|file://$PROJECT|; p }" "$PROJECT/src/lib.rs"
  } >Cargo.toml
  built=$(RUSTFLAGS="${RUSTFLAGS:-} -C target-feature=+crt-static" cargo test --no-run --test bad-sector --test power-cycle --message-format json \
    --target x86_64-unknown-linux-gnu --target-dir "$PROJECT/target/newcomer" | jq -r '.executable // empty')
  while read -r program; do
    cp "$program" "$PREPARED/$(basename "${program%-*}")"
  done <<<"$built"

  cargo doc --manifest-path "$PROJECT/Cargo.toml" --package tcmu-mem --no-default-features --no-deps --target-dir "$PROJECT/target/newcomer"
  cp "$PROJECT/target/newcomer/doc/tcmu_mem/index.html" "$PREPARED/"
}

# marks: ci 6.12
test_the_example_passes_and_opens_the_documentation() {
  assert_contains "$("$PREPARED/bad_sector")" '1 passed'
  assert_contains "$(dmesg)" 'critical medium error'
  assert_contains "$("$PREPARED/power_cycle")" '1 passed'
  assert_nothing_left
  assert_contains "$(grep -m 1 -A 12 '<pre' "$PREPARED/index.html")" 'Rule::bad_sector'
}
