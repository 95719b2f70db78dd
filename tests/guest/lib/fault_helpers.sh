# shellcheck shell=bash
# Single blocks of 512 bytes, fault rules and what `list` says of a disk.

# Prints a second node for the device. udev does not watch it, so no probe of its own follows a write.
unwatched() { # DEVICE
  cp -a "$1" "$PWD/${1##*/}"
  echo "$PWD/${1##*/}"
}

# Through sg_raw. A read leaves its data in the file `reply`.
raw_read() { raw_ask "$1" "28 00 $(printf '%08x 00 %04x' "$2" "${3:-1}") 00" $((${3:-1} * 512)); } # DEVICE LBA [BLOCKS]
raw_write() { raw "$1" "2a 00 $(printf %08x "$2") 00 0001 00" -s 512 -i "$3" "${@:4}"; }           # DEVICE LBA FILE [OPTION...]
raw_flush() { raw "$1" '35 00 00000000 00 0000 00'; }                                              # DEVICE

# Through the block layer, past the page cache.
block_read() { dd if="$1" skip="$2" count="${3:-1}" of=reply iflag=direct status=none; } # DEVICE LBA [BLOCKS]
block_write() { dd of="$1" seek="$2" if="$3" oflag=direct status=none "${@:4}"; }        # DEVICE LBA FILE [OPTION...]

assert_block() { # DEVICE LBA FILE
  block_read "$1" "$2"
  cmp -s reply "$3" || fail "block $2 is not '$3': $(hex_of -l 16 reply)"
}

# Makes files of one block each, full of their own names. `zeros` comes with them.
make_blocks() { # NAME...
  local name
  for name; do printf '%-511s\n' "$name" >"$name"; done
  head -c 512 /dev/zero >zeros
}

hits_of() { tcmu-mem fault list "$1" | awk -v id="$2" '$1 == id { print $3 }'; } # NAME ID
has_hits() { [[ $(hits_of "$1" "$2") == "$3" ]]; }                               # NAME ID HITS

listed() { tcmu-mem list --json | jq -r --arg name "$1" ".[] | select(.name == \$name) | $2"; } # NAME JQ-FILTER
is_in_state() { [[ $(listed "$1" .state) == "$2" ]]; }                                          # NAME STATE

# What the kernel says that all disks take.
store_kib() { df --output=used -k /run/tcmu-mem/store | awk 'NR == 2 { print $1 }'; }
store_is_under() { (($(store_kib) <= $1)); } # KIB

assert_fails_in_background() { if wait "$1"; then fail "the command succeeded"; fi; } # PID
