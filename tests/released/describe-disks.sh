# shellcheck shell=bash disable=SC2154 # `capture` sets $status
# Prints how the tcmu-mem on PATH behaves, one fact a line. Sourced in the guest, after tests/guest/lib.
# Each function needs a running daemon, and names its disks apart from the others'.

# Every field with its type, and the values of those that a script would compare with a word.
json_facts() { # LABEL [FIELD...]
  jq -r --arg label "$1" '
    paths as $path | getpath($path) as $value
    | ($path | map(if type == "number" then "[]" else "." + . end) | join("")) as $name
    | "\($ARGS.named["label"]): \($name) is \($value | type)",
      (select($path[-1] | IN($ARGS.positional[])) | "\($ARGS.named["label"]): \($name) may be \($value | tojson)")
  ' --args "${@:2}"
}

describe_json() {
  local disk tracer rule
  make_blocks data
  disk=$(unwatched "$(tcmu-mem create j --size 4M --limit 1M)")
  {
    tcmu-mem create j-off --size 1M --cache volatile --paths 0
    tcmu-mem power-cut j-off
    tcmu-mem create j-ublk --size 1M --via ublk
    tcmu-mem attach j-ublk --via nbd
    tcmu-mem attach j-ublk --via nbd --listen j.sock
    tcmu-mem attach j-ublk --via iscsi
    make_backstore j-bad $((1 << 20)) dev_config=mem/unknown=1
    tcmu-mem snapshot j tag
    for rule in 'bad-sector --lba 100-101' 'error --on flush --count 1' 'corrupt --on write --lba 7000'; do
      # shellcheck disable=SC2086 # a rule is several words
      tcmu-mem fault add j $rule
    done
  } >&2
  tcmu-mem trace j --seconds 3 --json >trace.json &
  tracer=$!
  while ! process_is_gone "$tracer"; do
    block_write "$disk" 0 data
    block_read "$disk" 0
  done
  wait "$tracer"
  json_facts trace kind <trace.json
  tcmu-mem list --json | json_facts list state via cache tag
  tcmu-mem stats j --json | json_facts stats
  tcmu-mem fault list j --json | json_facts 'fault list' rule kind on
  tcmu-mem doctor --json | json_facts doctor check
  { setpriv --reuid=65534 tcmu-mem doctor --json || true; } | json_facts 'doctor without root'
  tcmu-mem stats j --prometheus | sed -n 's/^# TYPE /metric: /p; s/^\([a-z].*}\) .*/metric: \1/p'
}

# Prints each byte of the first COUNT blocks that is not zero, as OFFSET=OCTAL.
set_bytes() { # DEVICE BLOCK-BYTES COUNT
  dd if="$1" bs="$2" count="$3" of=reply iflag=direct status=none
  { cmp -l reply /dev/zero 2>/dev/null || true; } | awk '{ printf " %d=%s", $1 - 1, $2 }'
}

seeded_rules() { # NAME DEVICE
  local rule
  repeat_byte 55 32K | dd of="$2" bs=32K seek=1 iflag=fullblock oflag=direct status=none
  for rule in 'error --chance 0.3 --seed 7' 'error --chance 50% --after 5 --count 9'; do
    # shellcheck disable=SC2086 # a rule is several words
    tcmu-mem fault add "$1" $rule >&2
    # A block that fails to read is left as zeros.
    dd if="$2" skip=64 count=64 of=reply iflag=direct conv=noerror,sync status=none 2>/dev/null
    echo "$rule fails reads:$(xxd -p -c 512 reply | awk '/^00/ { printf " %d", NR }')"
    tcmu-mem fault clear "$1"
  done
  tcmu-mem fault add "$1" corrupt --chance 50% --seed 3 >&2
  echo "corrupt flips in reads of 512:$(set_bytes "$2" 512 16)"
  echo "corrupt flips in reads of 4096:$(set_bytes "$2" 4096 8)"
  tcmu-mem fault clear "$1"
  tcmu-mem fault add "$1" corrupt --on write --lba 10-29 --seed 18446744073709551615 >&2
  dd if=/dev/zero of="$2" bs=4096 count=8 oflag=direct status=none
  echo "corrupt flips in writes:$(set_bytes "$2" 32K 1)"
  tcmu-mem fault clear "$1"
}

seeded_cut() { # NAME DEVICE BLOCK-BYTES POWER-CUT-OPTION...
  dd if=/dev/zero of="$2" bs=256K count=1 oflag=direct conv=fsync status=none
  repeat_byte 55 256K >new
  tcmu-mem power-cut "$1" --keep random --after 5 "${@:4}"
  assert_fails dd if=new of="$2" bs=$((16 * $3)) oflag=direct conv=fsync
  tcmu-mem save "$1" image
  echo "power-cut ${*:4} keeps blocks of $3:$(xxd -p -c "$3" -l $((256 << 10)) image | awk '/^55/ { printf " %d", NR - 1 }')"
  tcmu-mem power-on "$1"
}

describe_seeds() {
  local via disk
  for via in loop ublk nbd; do
    disk=$(unwatched "$(tcmu-mem create "s-$via" --size 1M --via "$via" --cache volatile)")
    seeded_rules "s-$via" "$disk" | sed "s/^/$via: /"
    seeded_cut "s-$via" "$disk" 512 --seed 1 | sed "s/^/$via: /"
  done
  disk=$(unwatched "$(tcmu-mem create s-large --size 1M --block-size 4096 --cache volatile)")
  seeded_cut s-large "$disk" 4096 --seed 2
  repeat_byte aa 32K | dd of="$disk" bs=32K seek=16 iflag=fullblock oflag=direct status=none
  tcmu-mem power-cut s-large --keep random
  tcmu-mem save s-large image
  echo "power-cut without --after keeps:$(xxd -p -c 4096 image | awk '/^aa/ { printf " %d", NR - 1 }')"
}

describe_cfgstrings() {
  local index flags cfgstrings=(
    'physical=4K;limit=64M;serial=a%3Bb;vendor=ACME;product=My%20Disk;cache=volatile'
    'serial=1;read-only;rotational=yes;allow-erase=1;cache=none'
    'serial=2;read-only=no;rotational=off;allow-erase=false'
    'serial=3;read-only=true;rotational=on;allow-erase=0'
    'serial=4;from=/tmp/released.img'
    'serial=5;origin=clone'
    'serial=6;origin=image'
    'serial=7;origin=run'
    'serial=8;size=1M'
  )
  echo image >/tmp/released.img
  for index in "${!cfgstrings[@]}"; do make_backstore "c$index" $((1 << 20)) "dev_config=mem/${cfgstrings[index]}"; done
  make_backstore c-default $((1 << 20))
  wait_until 30 is_in_state c-default ready
  wait_until 30 is_in_state c4 ready
  tcmu-mem list --json | jq -r '.[] | select(.name | test("^c[0-9]+$")) | . as $disk
    | if .state == "ready" then "physical", "serial", "vendor", "product", "wwid", "read_only", "rotational",
        "allow_erase", "cache", (select(.physical > 512) | "limit"), "state" else "state" end
    | "\($ARGS.positional[$disk.name[1:] | tonumber]): \(.) is \($disk[.])"' --args "${cfgstrings[@]}"
  tcmu-mem save c4 image
  echo "from= loads: $(head -n 1 image)"

  # A saved targetcli configuration holds what `create` wrote.
  flags=(--physical 4096 --limit 1M --serial 'a b' --vendor V --product P --read-only --rotational --allow-erase)
  tcmu-mem create c-flags --size 1M "${flags[@]}" --cache volatile --from /tmp/released.img >&2
  tr ';' '\n' <"$(backstore_path c-flags)/attrib/dev_config" | sed 's|^mem/||; s/^/create writes /'
}

describe_statuses() {
  local line words
  while read -r line; do
    eval "words=($line)"
    capture tcmu-mem "${words[@]}" </dev/null
    echo "$line: $status"
  done <<'COMMANDS'
--version
unknown
create e --size 1M --paths 0
create e --size 1M
create e2
create a/b --size 1M
create e2 --size 2P
create e2 --size 1M --block-size 4096 --physical 512
create e2 --from /missing
create e2 --size 1M --via nbd --portal 127.0.0.1
snapshot e tag
snapshot e tag
rollback e missing
clone e@missing e2
resize e 512K
detach e /dev/missing
save e /missing/image
fault add e bad-sector
fault add e delay
fault add e bad-sector --lba 99999
fault add e error --on flush
fault clear e 99
power-cut e
stats missing
run --size 1M --paths 0 -- sh -c 'exit 7'
run --size 1M --paths 0 -- sh -c 'kill $$'
run --size 1M --paths 0 -- /missing
run --size 1M --paths 0 -- /etc/hosts
serve
delete e
delete e
COMMANDS
}
