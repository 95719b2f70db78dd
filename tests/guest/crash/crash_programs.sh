# shellcheck shell=bash disable=SC2154,SC2016 # the assertions set $status and $output; commands expand $MNT
# `crash` on real databases.

prepare_on_host() { tests/findings/prepare "$PREPARED"; }

sqlite_exits_with() { # STATUS SYNCHRONOUS
  crash_exits_with "$1" --states 60 \
    --setup 'sqlite3 $MNT/db "create table t(k primary key, v); insert into t select value, randomblob(99) from generate_series(1, 200)"' \
    --run 'for round in 1 2; do sqlite3 $MNT/db "pragma synchronous='"$2"';
      insert into t select value + 200 * $round, randomblob(99) from generate_series(1, 200)" && tcmu-mem mark $round || exit; done' \
    --check 'said=$(sqlite3 $MNT/db "pragma integrity_check; select count(*) % 200, count(*) > 200 * $(wc -l <$MARKS) from t" 2>&1)
      echo "$said"; [ "$(echo $said)" = "ok 0|1" ]'
}

# marks: long 6.12 one-cpu timeout=240
test_sqlite_is_corrupted_only_without_its_syncs() {
  sqlite_exits_with 1 OFF
  assert_matches "$(reported '[.failures[].output]')" 'malformed|in database main'
  sqlite_exits_with 0 EXTRA
}

# marks: long 6.12 one-cpu timeout=240
test_leveldb_does_not_sync_its_old_log() {
  "$PREPARED/install"
  crash_exits_with 1 --states 60 --run 'stores leveldb write $MNT/db' --check 'stores leveldb check $MNT/db'
  assert_cause order '.log, '
}

# marks: long 6.12 one-cpu timeout=240
test_lmdb_passes() {
  "$PREPARED/install"
  crash_exits_with 0 --states 100 --setup 'stores lmdb check $MNT' --marks stdout \
    --run 'stores lmdb write $MNT' --check 'stores lmdb check $MNT'
}

# marks: long 6.12 one-cpu timeout=240
test_redis_does_not_sync_its_acl_file() {
  "$PREPARED/install"
  crash_exits_with 1 --states 20 --setup 'echo "user default on nopass ~* +@all" >$MNT/users.acl' \
    --server 'redis-server --dir $MNT --aclfile $MNT/users.acl' --ready 'redis-cli -e ping' --marks stdout \
    --run 'redis-cli -e acl setuser alice on >/dev/null && redis-cli -e acl save' \
    --check '[ ! -s $MARKS ] || redis-cli acl users | grep -qx alice'
  assert_cause data-durability 'write(users.acl.tmp'
}

# Runs the manual's command for a server, with fewer states.
server_exits_with() { # STATUS HEADING [SED-SCRIPT]
  "$PREPARED/install"
  chmod 755 .
  capture sh -c "$(doc_block docs/crash-systems.md "$2" | sed "s/tcmu-mem crash/& --states 16 --check-timeout 300s/; ${3:-}")"
  echo "$output"
  assert_eq "$status" "$1"
  assert_lacks "$output" 'no crash is needed'
}

# marks: long 6.12 one-cpu timeout=240
test_redis_with_appendfsync_always() {
  server_exits_with 0 Redis
  server_exits_with 1 Redis 's/always/no/'
}

# marks: long 6.12 one-cpu timeout=240
test_etcd() { server_exits_with 0 etcd; }

# marks: long 6.12 one-cpu timeout=400
test_postgresql_passes_with_its_defaults() { server_exits_with 0 PostgreSQL; }

# marks: long 6.12 one-cpu timeout=400
test_postgresql_fails_without_fsync() {
  server_exits_with 1 PostgreSQL 's/postgres -D/postgres -c fsync=off -D/'
  assert_contains "$output" FAILED
}
