// A job's short-lived helper: helper ask|allocate STATUS
#include <stdlib.h>
#include <string.h>

int cudaGetDeviceCount(int* count);
int cudaMalloc(void** memory, size_t size);

int main(int argument_count, char** arguments) {
  int count = 0;
  void* memory = NULL;
  if (argument_count != 3 || cudaGetDeviceCount(&count) != 0) return 99;
  if (strcmp(arguments[1], "allocate") == 0 && cudaMalloc(&memory, 1) != 0) return 99;
  return atoi(arguments[2]);
}
