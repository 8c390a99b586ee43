#include "../support.cuh"

// Three fields follow from the number, so a torn event shows.
extern "C" void launch_numbered(unsigned thread, unsigned number, float* values, cudaStream_t stream) {
  scale<<<number, thread, number % 4096, stream>>>(values, values + number % 1024, 1);
}
