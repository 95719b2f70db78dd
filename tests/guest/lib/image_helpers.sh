# shellcheck shell=bash
# Making and loading images. The tests that need no guest use these too.

repeat_byte() { head -c "$2" /dev/zero | tr '\0' "\\$(printf %03o "0x$1")"; } # HEX COUNT

# Data, a hole, written zeros, and data that ends within a block. `padded` is the disk that it makes.
make_image() {
  head -c 64K /dev/urandom >image
  dd if=/dev/zero of=image bs=1M seek=2 count=1 status=none
  head -c 1000 /dev/urandom >>image
  cp image padded
  truncate -s %512 padded
}

# Without a path a disk is quick to make.
assert_loads() { # EXPECTED-FILE CREATE-OPTION...
  tcmu-mem create loaded --paths 0 "${@:2}"
  tcmu-mem save loaded saved
  tcmu-mem delete loaded
  cmp saved "$1"
}
