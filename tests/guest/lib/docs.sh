# shellcheck shell=bash
# Blocks of the manual, as they are written.

doc_block() { # PAGE HEADING [NUMBER]
  local block
  block=$(awk -v heading="$2" -v wanted="${3:-1}" '
    /^```/ { inside = !inside; number += inside && under; next }
    !inside && sub(/^#+ /, "") { under = $0 == heading }
    under && inside && number == wanted' "$PROJECT/$1")
  assert_ne "$block" '' "the block '$2' of $1"
  printf '%s\n' "$block"
}

# A command must fail if its comment says that it does, and succeed otherwise.
run_as_documented() { # SCRIPT
  sh -ec "$(sed -E 's/ +# fails.*/ \&\& exit 1 || [ $? = 1 ]/' <<<"$1")"
}

run_doc_block() { # PAGE HEADING [NUMBER]
  local block
  block=$(doc_block "$@")
  run_as_documented "$block"
}

# Runs all of a page's commands in one shell, and then SCRIPT.
run_page() { # PAGE [SCRIPT]
  local blocks
  # shellcheck disable=SC2016 # fences
  blocks=$(sed -n '/^```sh$/,/^```$/{/^```/!p}' "$PROJECT/$1")
  assert_ne "$blocks" '' "the commands of $1"
  run_as_documented "$blocks"$'\n'"${2:-}"
}

write_my_tests() { # SCRIPT
  printf '#!/bin/sh -e\n%s\n' "$1" >my-tests
  chmod +x my-tests
}

# The guest has none, and tests run as root.
write_sudo() {
  mkdir bin
  ln -s "$(type -P env)" bin/sudo
  PATH=$PWD/bin:$PATH
}
