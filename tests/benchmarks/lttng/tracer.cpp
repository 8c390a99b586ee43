// A preloaded wrapper that records each launch with LTTng-UST. It copies the arguments and the return address, and
// leaves out what the shim also does: placing operands, checking the stack, and watching the driver's layer.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <iterator>

#include "tests/benchmarks/null/kernel.hpp"

#define LTTNG_UST_TRACEPOINT_CREATE_PROBES
#define LTTNG_UST_TRACEPOINT_DEFINE
#include "tests/benchmarks/lttng/events.h"

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared,
                             cudaStream_t stream) {
  static const auto real = reinterpret_cast<decltype(&cudaLaunchKernel)>(dlsym(RTLD_NEXT, "cudaLaunchKernel"));
  const unsigned geometry[] = {grid.x, grid.y, grid.z, block.x, block.y, block.z, static_cast<unsigned>(shared)};
  lttng_ust_tracepoint(launches, enter, __builtin_return_address(0), stub, stream, 0, geometry);
  const cudaError_t result = real(stub, grid, block, arguments, shared, stream);

  const null_cuda::Function& function = static_cast<const null_cuda::Stub*>(stub)->function;
  void* pointers[8];
  const size_t count = std::min(function.parameter_count, std::size(pointers));
  for (size_t index = 0; index < count; ++index) pointers[index] = *static_cast<void**>(arguments[index]);
  lttng_ust_tracepoint(launches, leave, result, count == 1 ? arguments[0] : pointers, count * function.parameter_size);
  return result;
}
