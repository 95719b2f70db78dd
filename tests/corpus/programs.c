// The corpus's programs in C. Usage: programs NAME [mended], with $MNT set.

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MUST(condition) do { if (!(condition)) { perror(#condition); exit(1); } } while (0)

enum { PAGE = 4096 };

static int mended;

static int open_file(const char *name) {
  int file = open(name, O_RDWR);
  MUST(file >= 0);
  return file;
}

static void data_before_log(void) {
  int log = open_file("log"), data = open_file("data");
  MUST(pwrite(log, "1", 1, 0) == 1);
  if (mended) MUST(fsync(log) == 0);
  MUST(pwrite(data, "1", 1, 0) == 1);
  MUST(fsync(log) == 0 && fsync(data) == 0);
}

static void header_before_body(void) {
  int table = open_file("table");
  MUST(pwrite(table, "B", 1, 2 * PAGE) == 1);
  if (mended) MUST(fdatasync(table) == 0);
  MUST(pwrite(table, "H", 1, 0) == 1);
  MUST(fdatasync(table) == 0);
}

static void *write_log(void *file) {
  MUST(pwrite(*(int *)file, "1", 1, 0) == 1);
  if (mended) MUST(fsync(*(int *)file) == 0);
  return NULL;
}

static void two_threads(void) {
  int log = open_file("log"), data = open_file("data");
  pthread_t logger;
  MUST(pthread_create(&logger, NULL, write_log, &log) == 0 && pthread_join(logger, NULL) == 0);
  MUST(pwrite(data, "1", 1, 0) == 1);
  MUST(fsync(log) == 0 && fsync(data) == 0);
}

static void mapped_header(void) {
  char *table = mmap(NULL, 3 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, open_file("table"), 0);
  MUST(table != MAP_FAILED);
  table[2 * PAGE] = 'B';
  if (mended) MUST(msync(table, 3 * PAGE, MS_SYNC) == 0);
  table[0] = 'H';
  MUST(msync(table, 3 * PAGE, MS_SYNC) == 0);
}

static void fsync_before_fflush(void) {
  FILE *journal = fopen("journal", "a");
  MUST(journal && fputs("entry\n", journal) >= 0);
  if (mended) MUST(fflush(journal) == 0);
  MUST(fsync(fileno(journal)) == 0 && fclose(journal) == 0);
  puts("saved");
}

int main(int count, char **words) {
  static const struct { const char *name; void (*run)(void); } programs[] = {
      {"data-before-log", data_before_log},
      {"header-before-body", header_before_body},
      {"two-threads", two_threads},
      {"mapped-header", mapped_header},
      {"fsync-before-fflush", fsync_before_fflush},
  };
  MUST(count > 1 && getenv("MNT") && chdir(getenv("MNT")) == 0);
  mended = count > 2;
  for (size_t index = 0; index < sizeof programs / sizeof *programs; index++) {
    if (strcmp(words[1], programs[index].name) == 0) {
      programs[index].run();
      return 0;
    }
  }
  fprintf(stderr, "there is no program %s\n", words[1]);
  return 2;
}
