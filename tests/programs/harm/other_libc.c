// Uses each function that the shim hooks. The tests build it for musl and for 32 bits.
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
  setenv("CUDA_VISIBLE_DEVICES", "1", 1);
  printf("%s ", getenv("CUDA_VISIBLE_DEVICES"));
  unsetenv("CUDA_VISIBLE_DEVICES");
  void* library = dlopen(NULL, RTLD_NOW);
  printf("%d %d ", dlsym(library, "puts") != NULL, dlsym(library, "cuInit") != NULL);
  dlclose(library);
  fflush(stdout);

  const pid_t child = fork();
  if (child == 0) pause();
  int status = 0;
  kill(child, SIGKILL);
  waitpid(child, &status, 0);
  printf("%d\n", WTERMSIG(status));
  fflush(stdout);
  _exit(3);
}
