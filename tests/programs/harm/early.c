// A library that calls CUDA before the shim's constructor has run, and after its exit handler.
#include <cuda_runtime_api.h>
#include <stdio.h>

static void* memory;

__attribute__((constructor)) static void start(void) { printf("constructor %d\n", cudaMalloc(&memory, 11)); }
__attribute__((destructor)) static void end(void) { printf("destructor %d\n", cudaMalloc(&memory, 12)); }
