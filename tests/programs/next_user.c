// Another interposer, which finds the function that it hides with RTLD_NEXT.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int cudaDeviceSynchronize(void) {
  int (*next)(void) = (int (*)(void))dlsym(RTLD_NEXT, "cudaDeviceSynchronize");
  puts("interposed");
  return next == NULL ? 999 : next();
}
