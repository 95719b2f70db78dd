# shellcheck shell=bash disable=SC2016 # the guest's shell expands
# The commands of the guide and of the page on virtual machines, with no root. The task in Python is in clients.sh.

# marks: long
test_find_a_crash_bug() {
  assert_matches "$(run_doc_block docs/guide.md 'Find a crash bug')" 'call: +openat\(config, O_TRUNC\).*remedy'
  run_doc_block docs/guide.md 'Find a crash bug' 2
}

# marks: long
test_a_slow_member() {
  assert_matches "$(run_doc_block docs/guide.md 'Give a RAID 1 a slow member' 2>&1)" 'copied, [4-9]\.[0-9]* s'
}

# marks: long
test_the_page_on_virtual_machines() {
  write_my_tests 'grep MemTotal /proc/meminfo'
  assert_matches "$(run_page docs/vm.md)" 'TYPE="ext4".*MemTotal: +[34][0-9]{6} kB'
}
