# shellcheck shell=bash disable=SC2154,SC2164 # the assertions set $status and $output; set -e
# The Python package and the Go module as their users meet them: outside the checkout, with no Rust and no root.

# It runs first, as whoever runs the tests, and fetches all that they need.
prepare_on_host() {
  need_tools go git
  "$PROJECT/dist/build" --binary "$PROGRAM" --out "$PREPARED"
  python3 -m venv "$PREPARED/tools"
  "$PREPARED/tools/bin/pip" --quiet --disable-pip-version-check download --dest "$PREPARED/wheels" pip pytest pytest-xdist
  cp -r "$PROJECT/clients" "$PREPARED/"
  go -C "$PREPARED/clients/go/example" mod vendor
  ln -s "$(go env GOROOT)/bin/go" "$PREPARED/go"
  ((LONG)) || return 0
  mkdir -p "$PREPARED"/{target/dist,module}
  cp "$PREPARED"/*.whl "$PREPARED/target/dist/"
  (cd "$PREPARED" && PATH=$PREPARED/tools/bin:$PATH sh -ec "$(doc_block docs/folders.md Python)" && tools/bin/tcmu-mem --version)
  cp "$PROJECT/clients/go/example/bbolt_test.go" "$PREPARED/module/"
  sed '/tcmumem/d' "$PROJECT/clients/go/example/go.mod" >"$PREPARED/module/go.mod"
  (cd "$PREPARED/module" && checkout=$PREPARED sh -ec "$(doc_block docs/folders.md Go | sed '$d'); go mod vendor")
  # pip would not install a version that it has.
  "$PREPARED/tools/bin/pip" --quiet uninstall --yes tcmu-mem
  # It builds the last commit, in the quickest way.
  CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_TARGET_DIR=$PROJECT/target/from-git \
    url=file://$PROJECT PATH=$PREPARED/tools/bin:$PATH \
    sh -ec "$(doc_block docs/folders.md Python 2) --no-deps --prefix \"\$PREPARED/from-git\""
}

install_wheel() { # PACKAGE...
  python3 -m venv --without-pip venv
  # Only the wheel's own program can be found.
  PATH=$PWD/venv/bin:/usr/bin:/bin
  assert_fails bash -c 'command -v tcmu-mem'
  python "$(echo "$PREPARED"/wheels/pip-*.whl)/pip" --quiet --disable-pip-version-check \
    install --no-index --find-links "$PREPARED/wheels" "$PREPARED"/tcmu_mem-*.whl "$@"
}

write_readme_test() {
  doc_block README.md tcmu-mem 3 >test_readme.py
  cat >>test_readme.py <<'END'
import os
def write_and_commit(folder):
    (folder / "committed").write_text("data")
    os.sync()
    (folder / "lost").write_text("data")
def check(folder):
    assert (folder / "committed").read_text() == "data" and not any(file.read_text() for file in folder.glob("lost"))
END
}

test_the_wheel_runs_the_readmes_test() {
  install_wheel pytest
  write_readme_test
  assert_fails pytest -q
  assert_matches "$output" 'root.*1 failed'
  assert_contains "$(pytest -q --tcmu-mem-skip-unavailable)" '1 skipped'
  assert_contains "$(tcmu-mem vm -- pytest -q)" '1 passed'
}

# marks: long
test_pip_installs_from_a_git_url() {
  install_wheel pytest
  rm -r venv/bin/tcmu-mem venv/lib/*/site-packages/tcmu_mem*
  cp -r "$PREPARED"/from-git/{bin,lib} venv/
  write_readme_test
  assert_contains "$(tcmu-mem vm -- pytest -q)" '1 passed'
}

# marks: long
test_the_python_package_under_xdist() {
  install_wheel pytest-xdist
  cp "$PREPARED"/clients/python/tests/*.py .
  tcmu-mem vm --cpus 2 -- pytest -q -n 2
}

# marks: long
test_sqlite_loses_commits_only_without_its_syncs() {
  install_wheel pytest
  doc_block docs/folders.md 'SQLite under power cuts' >test_sqlite.py
  assert_contains "$(tcmu-mem vm -- pytest -q)" '1 passed'
  SYNCHRONOUS=OFF assert_fails tcmu-mem vm -- pytest -q
  assert_matches "$output" 'E +(AssertionError: a commit is lost|sqlite3.DatabaseError)'
}

go_test() { CGO_ENABLED=0 "$PREPARED/go" test -timeout 20m -exec 'tcmu-mem vm --' "$@"; }

# marks: long
test_the_go_module() {
  cd "$PREPARED/clients/go"
  assert_fails env CGO_ENABLED=0 "$PREPARED/go" test -run Faults
  assert_contains "$output" root
  go_test -parallel 2
}

# marks: long
test_bbolt_loses_commits_only_without_its_syncs() {
  cd "$PREPARED/module"
  doc_block docs/folders.md 'bbolt under power cuts' | cmp - bbolt_test.go
  CGO_ENABLED=0 PATH=$PREPARED:$PATH sh -ec "$(doc_block docs/folders.md Go | tail -n 1)"
  NOSYNC=1 assert_fails go_test
  assert_matches "$output" 'is lost|invalid database|panic:|fatal error|file size too small'
}

test_the_static_program_needs_no_libc() {
  mkdir root
  tar --extract --strip-components 1 --directory root --file "$PREPARED"/tcmu-mem-*.tar.gz
  assert_matches "$(unshare --map-root-user --root root /tcmu-mem --version)" '^tcmu-mem [0-9]'
}

# marks: long
test_the_guides_power_cut() {
  local heading='Cut the power under a Python program'
  install_wheel pytest
  doc_block docs/guide.md "$heading" >test_save.py
  assert_contains "$(run_doc_block docs/guide.md "$heading" 2)" '1 passed'
  sed -i /fsync/d test_save.py
  assert_fails run_doc_block docs/guide.md "$heading" 2
  assert_contains "$output" '1 failed'
}
