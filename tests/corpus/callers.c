// Two callers reach one write with the same stack pointer, and the frames of the first stay intact in the second's.

#include <alloca.h>
#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

static int file;
static uintptr_t bottom;
static char *volatile escaped;

static void put(void) {
  escaped = alloca((uintptr_t)__builtin_frame_address(0) - bottom);
  if (write(file, "x", 1) != 1) _exit(1);
}

static void synced(void) {
  escaped = alloca(4096);
  put();
  if (fsync(file) != 0) _exit(1);
}

static void unsynced(void) { put(); }

int main(int count, char **words) {
  void (*volatile callers[])(void) = {synced, unsynced};
  file = open(words[count - 1], O_WRONLY);
  bottom = (uintptr_t)__builtin_frame_address(0) - 8192;
  for (int index = 0; index < 2; index++) callers[index]();
  return 0;
}
