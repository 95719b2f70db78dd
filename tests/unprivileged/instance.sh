# shellcheck shell=bash disable=SC2154 # the assertions set $status and $output
# A user's own instance.

test_an_instance_is_its_users_alone_and_leaves_with_its_last_disk() {
  local store
  tcmu-mem create d --size 1M --via nbd --listen d.sock
  assert_eq "$(stat -Lc %a tcmu-mem{,/store,/control.sock} d.sock | xargs)" '700 700 600 600'
  [[ $(stat -f -c %T tcmu-mem/store/) == tmpfs ]]
  store=$(realpath tcmu-mem/store)
  TCMU_MEM_DIR=other tcmu-mem create d --size 2M --paths 0 --json | grep '"size": 2097152'
  tcmu-mem list --json | grep '"size": 1048576'
  tcmu-mem delete d
  assert_refused 'no daemon' tcmu-mem list
  [[ -z $(ls -A "$store" 2>/dev/null) ]]
}

test_what_needs_root_or_another_folder_is_refused_with_its_remedy() {
  assert_refused '--via nbd --listen' tcmu-mem create d --size 1M
  assert_refused 'needs root' tcmu-mem prune
  XDG_RUNTIME_DIR='' assert_refused TCMU_MEM_DIR tcmu-mem list
  TCMU_MEM_DIR=/tmp assert_refused "another user's" tcmu-mem create d --size 1M --paths 0
  TCMU_MEM_DIR=$(printf %0200d 0) assert_refused 'too long' tcmu-mem list
  mkdir -p open private/store/precious && chmod 755 open && chmod 700 private && touch open/file
  TCMU_MEM_DIR=open assert_refused 'other files' tcmu-mem create d --size 1M --paths 0
  TCMU_MEM_DIR=private assert_refused 'other files' tcmu-mem create d --size 1M --paths 0
  [[ $(stat -c %a open) == 755 && -d private/store/precious ]]
}
