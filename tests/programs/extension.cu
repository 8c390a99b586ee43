// An extension as people write them: it launches on the current device, wherever its operands are.
#include "support.cuh"

extern "C" int scale_into(float* output, const float* input) {
  scale<<<1, 32>>>(output, input, 32);  // at: extension
  return cudaGetLastError();
}

extern "C" int scale_on_stream(float* values, cudaStream_t stream) {
  scale<<<1, 32, 0, stream>>>(values, values, 32);
  return cudaGetLastError();
}

// Names the kernel by its host stub, as every launch does before CUDA 13.
extern "C" int scale_by_stub(float* output, const float* input) {
  int count = 32;
  void* arguments[] = {&output, &input, &count};
  return cudaLaunchKernel(reinterpret_cast<const void*>(scale), 1, 32, arguments);
}
