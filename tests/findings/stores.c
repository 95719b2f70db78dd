// Writes numbered keys to LevelDB or LMDB and prints each that is acknowledged, or checks what a crash has left.
//
//   stores leveldb|lmdb write|check FOLDER

#include <leveldb/c.h>
#include <lmdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char value[4000];

static void must(int holds, const char *what) {
  if (!holds) {
    fprintf(stderr, "%s\n", what);
    exit(1);
  }
}

static int acknowledged(void) {
  // The set-up only makes the store.
  if (!getenv("MARKS")) return 0;
  FILE *marks = fopen(getenv("MARKS"), "r");
  int count = 0;
  must(marks != NULL, "cannot read $MARKS");
  for (int letter; (letter = getc(marks)) != EOF;) count += letter == '\n';
  return count;
}

// LevelDB promises nothing of a write without sync, except that a crash loses only the latest ones.
static void leveldb(int writes, const char *folder) {
  enum { KEYS = 60 };
  char *error = NULL, key[16];
  leveldb_options_t *options = leveldb_options_create();
  leveldb_options_set_create_if_missing(options, 1);
  leveldb_options_set_write_buffer_size(options, 64 << 10);
  leveldb_t *store = leveldb_open(options, folder, &error);
  must(!error, error);
  for (int number = 0, is_past_end = 0; number < KEYS; number++) {
    size_t key_len = sprintf(key, "%04d", number), len = 0;
    if (writes) {
      leveldb_put(store, leveldb_writeoptions_create(), key, key_len, value, sizeof value, &error);
      must(!error, error);
      continue;
    }
    char *found = leveldb_get(store, leveldb_readoptions_create(), key, key_len, &len, &error);
    must(!error, error);
    must(!found || (len == sizeof value && memcmp(found, value, len) == 0), "a value has other bytes");
    must(!found || !is_past_end, "a key is missing, and a later one is there");
    is_past_end |= !found;
  }
  leveldb_close(store);
}

static void succeeds(int status) { must(status == 0, mdb_strerror(status)); }

static void lmdb(int writes, const char *folder) {
  MDB_env *store;
  succeeds(mdb_env_create(&store));
  succeeds(mdb_env_open(store, folder, 0, 0644));
  for (int number = 0, count = writes ? 5 : acknowledged(); number < count; number++) {
    MDB_txn *transaction;
    MDB_dbi table;
    MDB_val key = {sizeof number, &number}, data = {sizeof value, value};
    succeeds(mdb_txn_begin(store, NULL, writes ? 0 : MDB_RDONLY, &transaction));
    succeeds(mdb_dbi_open(transaction, NULL, 0, &table));
    succeeds(writes ? mdb_put(transaction, table, &key, &data, 0) : mdb_get(transaction, table, &key, &data));
    must(data.mv_size == sizeof value && memcmp(data.mv_data, value, sizeof value) == 0, "a value has other bytes");
    succeeds(mdb_txn_commit(transaction));
    if (writes) printf("%d\n", number);
  }
  mdb_env_close(store);
}

int main(int count, char **words) {
  must(count == 4, "usage: stores leveldb|lmdb write|check FOLDER");
  setlinebuf(stdout);
  for (size_t index = 0; index < sizeof value; index++) value[index] = rand();
  (strcmp(words[1], "lmdb") == 0 ? lmdb : leveldb)(strcmp(words[2], "write") == 0, words[3]);
}
