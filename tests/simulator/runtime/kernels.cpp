// Launches, and questions about kernels.
#include "common/launch_shape.h"
#include "runtime/registry.h"

namespace sim {
namespace {

constexpr int kMaxNestedLaunches = 16;

// A launch's arguments may themselves launch kernels, so <<<...>>> needs a stack.
thread_local CUlaunchConfig configurations[kMaxNestedLaunches];
thread_local int configuration_count = 0;

CUlaunchConfig shape_of(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  return {grid.x, grid.y, grid.z, block.x, block.y, block.z, static_cast<unsigned>(shared_bytes), stream};
}

cudaError_t find_function(const void* stub, CUfunction& function) {
  TRY(use_context());
  CUkernel kernel = nullptr;
  TRY(find_kernel(stub, kernel));
  const CUresult result = driver().KernelGetFunction(&function, kernel);
  REQUIRE(result != CUDA_ERROR_INVALID_HANDLE, InvalidDeviceFunction);
  return report(result);
}

// The driver takes both kinds of handle, and an interposer should meet both. A CUkernel would follow a stream to
// another device, which the runtime must refuse, so it is used on the default stream only.
cudaError_t find_launchable(const void* stub, [[maybe_unused]] cudaStream_t stream, CUfunction& function) {
#if CUDART_VERSION >= 13000
  if (!stream) {
    TRY(use_context());
    CUkernel kernel = nullptr;
    TRY(find_kernel(stub, kernel));
    function = as<CUfunc_st>(kernel);
    return cudaSuccess;
  }
#endif
  return find_function(stub, function);
}

// The driver has one error for a bad grid or block and for too much shared memory. The runtime tells them apart.
cudaError_t report_launch(const CUlaunchConfig& shape, CUresult result) {
  REQUIRE(result != CUDA_ERROR_INVALID_VALUE || has_valid_dimensions(shape), InvalidConfiguration);
  return report(result);
}

}  // namespace

extern "C" {

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  REQUIRE(configuration_count < kMaxNestedLaunches, InvalidConfiguration);
  configurations[configuration_count++] = shape_of(grid, block, shared_bytes, stream);
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void* stream) {
  REQUIRE(configuration_count > 0, MissingConfiguration);
  const CUlaunchConfig& shape = configurations[--configuration_count];
  *grid = {shape.gridDimX, shape.gridDimY, shape.gridDimZ};
  *block = {shape.blockDimX, shape.blockDimY, shape.blockDimZ};
  *shared_bytes = shape.sharedMemBytes;
  *static_cast<cudaStream_t*>(stream) = shape.hStream;
  return cudaSuccess;
}

cudaError_t cudaGetKernel(cudaKernel_t* kernel, const void* stub) {
  REQUIRE(kernel, InvalidValue);
  return find_kernel(stub, *kernel);
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* stub) { return cudaGetKernel(kernel, stub); }

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  CUfunction function = nullptr;
  TRY(find_launchable(stub, stream, function));
  return report_launch(shape_of(grid, block, shared_bytes, stream),
                       driver().LaunchKernel(function, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes,
                                             stream, arguments, nullptr));
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                                        cudaStream_t stream) {
  CUfunction function = nullptr;
  TRY(find_launchable(stub, stream, function));
  return report_launch(shape_of(grid, block, shared_bytes, stream),
                       driver().LaunchCooperativeKernel(function, grid.x, grid.y, grid.z, block.x, block.y, block.z,
                                                        shared_bytes, stream, arguments));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  REQUIRE(config, InvalidValue);
  CUfunction function = nullptr;
  TRY(find_launchable(stub, config->stream, function));
  CUlaunchConfig shape = shape_of(config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream);
  shape.attrs = as<CUlaunchAttribute>(config->attrs);
  shape.numAttrs = config->numAttrs;
  return report_launch(shape, driver().LaunchKernelEx(&shape, function, arguments, nullptr));
}

cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* dependencies,
                                   size_t count, const cudaKernelNodeParams* kernel) {
  REQUIRE(kernel, InvalidValue);
  CUfunction function = nullptr;
  TRY(find_function(kernel->func, function));
  const dim3 grid = kernel->gridDim;
  const dim3 block = kernel->blockDim;
  CUDA_KERNEL_NODE_PARAMS converted{function, grid.x, grid.y, grid.z, block.x, block.y, block.z};
  converted.sharedMemBytes = kernel->sharedMemBytes;
  converted.kernelParams = kernel->kernelParams;
  converted.extra = kernel->extra;
  return report(driver().GraphAddKernelNode(node, graph, dependencies, count, &converted));
}

cudaError_t cudaGetFuncBySymbol(cudaFunction_t* function, const void* stub) {
  REQUIRE(function, InvalidValue);
  return find_function(stub, *function);
}

cudaError_t cudaFuncGetName(const char** name, const void* stub) {
  CUkernel kernel = nullptr;
  TRY(find_kernel(stub, kernel));
  return report(driver().KernelGetName(name, kernel));
}

cudaError_t cudaFuncGetParamInfo(const void* stub, size_t index, size_t* offset, size_t* size) {
  CUkernel kernel = nullptr;
  TRY(find_kernel(stub, kernel));
  return report(driver().KernelGetParamInfo(kernel, index, offset, size));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void* stub) {
  REQUIRE(out, InvalidValue);
  CUfunction function = nullptr;
  TRY(find_function(stub, function));
  *out = {};
  TRY(driver().FuncGetAttribute(&out->maxThreadsPerBlock, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function));
  TRY(driver().FuncGetAttribute(&out->numRegs, CU_FUNC_ATTRIBUTE_NUM_REGS, function));
  int shared_bytes = 0;
  TRY(driver().FuncGetAttribute(&shared_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function));
  out->sharedSizeBytes = shared_bytes;
  TRY(driver().FuncGetAttribute(&out->ptxVersion, CU_FUNC_ATTRIBUTE_PTX_VERSION, function));
  TRY(driver().FuncGetAttribute(&out->binaryVersion, CU_FUNC_ATTRIBUTE_BINARY_VERSION, function));
  return report(driver().FuncGetAttribute(&out->maxDynamicSharedSizeBytes,
                                          CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, function));
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  CUfunction function = nullptr;
  TRY(find_function(stub, function));
  return report(driver().FuncSetAttribute(function, static_cast<CUfunction_attribute>(attribute), value));
}

cudaError_t cudaFuncSetCacheConfig(const void* stub, cudaFuncCache config) {
  CUfunction function = nullptr;
  TRY(find_function(stub, function));
  return report(driver().FuncSetCacheConfig(function, static_cast<CUfunc_cache>(config)));
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* stub, int block_size,
                                                                   size_t shared, unsigned flags) {
  CUfunction function = nullptr;
  TRY(find_function(stub, function));
  return report(
      driver().OccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, function, block_size, shared, flags));
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* stub, int block_size,
                                                          size_t shared) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, stub, block_size, shared, 0);
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* image, cudaJitOption* jit_options,
                                void** jit_values, unsigned jit_count, cudaLibraryOption* options, void** values,
                                unsigned count) {
  AFTER_INIT(LibraryLoadData(library, image, as<CUjit_option>(jit_options), jit_values, jit_count,
                             as<CUlibraryOption>(options), values, count));
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  AFTER_INIT(LibraryGetKernel(kernel, library, name));
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) { AFTER_INIT(LibraryUnload(library)); }

}  // extern "C"
}  // namespace sim
