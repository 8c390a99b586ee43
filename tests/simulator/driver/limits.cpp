// What a kernel needs of a GPU, and the launches that ask for too much.
#include <algorithm>

#include "common/launch_shape.h"
#include "driver/launch.h"

namespace sim {
namespace {

constexpr int kWarpSize = 32;

int limit_of(CUfunction function, CUdevice_attribute attribute) {
  return attribute_of(gpu_of(function->context->device), attribute);
}

int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

// Registers are handed to whole warps, in units of 256.
int threads_that_registers_allow(CUfunction function) {
  const int per_warp = round_up(std::max(function->kernel.registers, 1) * kWarpSize, 256);
  return limit_of(function, CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK) / per_warp * kWarpSize;
}

int shared_bytes_left(CUfunction function, CUdevice_attribute limit) {
  return std::max(limit_of(function, limit) - function->kernel.static_shared_bytes, 0);
}

int function_attribute(CUfunction function, CUfunction_attribute attribute) {
  if (const auto set = function->attributes.find(attribute); set != function->attributes.end()) return set->second;
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return std::min(function->kernel.most_threads, threads_that_registers_allow(function));
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      return function->kernel.registers;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES:
      return function->kernel.static_shared_bytes;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION:
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION:
      return function->sm;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES:
      return shared_bytes_left(function, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK);
    default:
      return 0;
  }
}

int blocks_per_multiprocessor(CUfunction function, int block_size, size_t dynamic_shared_bytes) {
  const int threads = std::min(limit_of(function, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR),
                               threads_that_registers_allow(function));
  const size_t shared_bytes = std::max<size_t>(function->kernel.static_shared_bytes + dynamic_shared_bytes, 1);
  const size_t by_memory = limit_of(function, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) / shared_bytes;
  return std::min({threads / round_up(block_size, kWarpSize), static_cast<int>(by_memory),
                   limit_of(function, CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR)});
}

}  // namespace

CUresult check_launch_limits(CUfunction function, const CUlaunchConfig& shape) {
  REQUIRE(has_valid_dimensions(shape), INVALID_VALUE);
  const auto threads = static_cast<int>(threads_per_block(shape));
  const int64_t most_shared_bytes = function_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  REQUIRE(threads <= function->kernel.most_threads && shape.sharedMemBytes <= most_shared_bytes, INVALID_VALUE);
  REQUIRE(threads <= threads_that_registers_allow(function), LAUNCH_OUT_OF_RESOURCES);
  return CUDA_SUCCESS;
}

CUresult check_cooperative_limit(CUfunction function, const CUlaunchConfig& shape) {
  TRY(check_launch_limits(function, shape));
  const uint64_t each =
      blocks_per_multiprocessor(function, static_cast<int>(threads_per_block(shape)), shape.sharedMemBytes);
  const uint64_t blocks = uint64_t{shape.gridDimX} * shape.gridDimY * shape.gridDimZ;
  REQUIRE(blocks <= each * limit_of(function, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), COOPERATIVE_LAUNCH_TOO_LARGE);
  return CUDA_SUCCESS;
}

extern "C" {

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  ENTER(kInit);
  TRY(resolve_function(function, current_context()));
  return answer(value, function_attribute(function, attribute));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  ENTER(kInit);
  TRY(resolve_function(function, current_context()));
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    const int most = shared_bytes_left(function, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    REQUIRE(value >= 0 && value <= most, INVALID_VALUE);
  }
  function->attributes[attribute] = value;
  return CUDA_SUCCESS;
}

CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel kernel, CUdevice) {
  return cuFuncGetAttribute(value, attribute, reinterpret_cast<CUfunction>(kernel));
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice) {
  return cuFuncSetAttribute(reinterpret_cast<CUfunction>(kernel), attribute, value);
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache) {
  ENTER(kInit);
  return resolve_function(function, current_context());
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction function, int block_size,
                                                              size_t shared, unsigned) {
  ENTER(kInit);
  TRY(resolve_function(function, current_context()));
  REQUIRE(block_size > 0, INVALID_VALUE);
  return answer(blocks, blocks_per_multiprocessor(function, block_size, shared));
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int block_size, size_t shared) {
  return cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, block_size, shared, 0);
}

}  // extern "C"
}  // namespace sim
