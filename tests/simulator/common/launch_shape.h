#pragma once

#include <cuda.h>

#include <cstdint>

namespace sim {

inline uint64_t threads_per_block(const CUlaunchConfig& shape) {
  return uint64_t{shape.blockDimX} * shape.blockDimY * shape.blockDimZ;
}

// The limits on grids and blocks that all GPUs and kernels share.
inline bool has_valid_dimensions(const CUlaunchConfig& shape) {
  const auto within = [](uint64_t value, uint64_t most) { return value >= 1 && value <= most; };
  const bool valid_block = within(shape.blockDimX, 1024) && within(shape.blockDimY, 1024) &&
                           within(shape.blockDimZ, 64) && within(threads_per_block(shape), 1024);
  return valid_block && within(shape.gridDimX, INT32_MAX) && within(shape.gridDimY, 65535) &&
         within(shape.gridDimZ, 65535);
}

}  // namespace sim
