// Preloaded, it makes the files under $NO_SHARED_MAPPINGS refuse shared mappings, as some file systems do.
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

void* mmap(void* address, size_t size, int rights, int flags, int file, off_t offset) {
  const char* folder = (flags & MAP_SHARED) != 0 ? getenv("NO_SHARED_MAPPINGS") : NULL;
  if (folder != NULL && file >= 0) {
    char link[32], path[1024] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0 && strncmp(path, folder, strlen(folder)) == 0) {
      errno = ENODEV;
      return MAP_FAILED;
    }
  }
  return (void*)syscall(SYS_mmap, address, size, rights, flags, file, offset);
}
