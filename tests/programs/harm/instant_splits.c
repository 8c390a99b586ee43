// Makes communicators of one rank in no time, where the simulated NCCL takes milliseconds for each.
#include <stdint.h>

// No address is used twice, which is the worst case for the shim's tables.
int ncclCommSplit(void* parent, int colour, int key, uintptr_t* child, void* config) {
  static uintptr_t last = 0x1000;
  (void)parent, (void)colour, (void)key, (void)config;
  *child = last += 64;
  return 0;
}

int ncclCommDestroy(void* communicator) { return communicator != 0 ? 0 : 4; }
