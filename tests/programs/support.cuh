#pragma once

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

#define CHECK(call)                                                  \
  do {                                                               \
    if (const int result = (call)) {                                 \
      std::fprintf(stderr, "line %d: error %d\n", __LINE__, result); \
      std::exit(1);                                                  \
    }                                                                \
  } while (false)

__global__ void scale(float* output, const float* input, int count) {
  if (threadIdx.x < count) output[threadIdx.x] = 2 * input[threadIdx.x];
}

inline float* floats_on(int device) {
  float* memory = nullptr;
  CHECK(cudaSetDevice(device));
  CHECK(cudaMalloc(&memory, 4096));
  return memory;
}
