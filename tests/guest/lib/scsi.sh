# shellcheck shell=bash
# Raw SCSI commands. A CDB or a parameter list is hexadecimal, with spaces anywhere.

unhex() { xxd -r -p <<<"$*"; }
hex_of() { xxd -p -c 0 "$@"; } # [XXD-OPTION...] FILE

# Prints COUNT copies of one byte.

# Fails unless the command ends GOOD. `-r LENGTH -o FILE` receives data and `-s LENGTH -i FILE` sends it.
raw() { # DEVICE CDB [SG_RAW-OPTION...]
  local digits=${2// /} bytes=() i
  for ((i = 0; i < ${#digits}; i += 2)); do bytes+=("${digits:i:2}"); done
  # Opened read-only, the device takes any command from root, and udev does not probe it afterwards.
  sg_raw --readonly --cmdset=1 "${@:3}" "$1" "${bytes[@]}"
}

raw_send() { raw "$1" "$2" -s "$(stat -c %s "$3")" -i "$3"; } # DEVICE CDB FILE

# Leaves the reply in the file `reply`.
raw_ask() { # DEVICE CDB BUFFER-LENGTH
  : >reply
  raw "$1" "$2" -r "$3" -o reply
}

# The command fails, and sg3_utils describes the failure with TEXT.
assert_sense() { # TEXT COMMAND...
  assert_fails "${@:2}"
  # shellcheck disable=SC2154 # assert_fails sets it
  assert_contains "$output" "$1"
}

# Takes whatever unit attentions wait on the path.
clear_attentions() { wait_until 10 sg_turs "$1"; } # DEVICE

# Prints the parameter list, 76 bytes long, of an EXTENDED COPY within the disk.
copy_list() { # DEVICE FROM TO BLOCKS
  local naa
  naa=$(sg_inq --export --page=0x83 "$1" | sed -n 's/^SCSI_IDENT_LUN_NAA_REGEXT=//p')
  unhex "00 18 0020 00000000 0000001c 00000000  e4 00 0000 01 03 00 10 $naa 00000000 00000200" \
    "02 00 0018 0000 0000 0000 $(printf '%04x %016x %016x' "$4" "$2" "$3")"
}
raw_copy() { raw_send "$1" '83 00 0000000000000000 0000004c 00 00' "$2"; } # DEVICE LIST-FILE
