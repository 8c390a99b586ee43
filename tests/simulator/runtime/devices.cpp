// The current device, its properties, and peer access.
#include <atomic>

#include "common/machine.h"
#include "runtime/runtime.h"

namespace sim {
namespace {

std::atomic<CUcontext> retained_contexts[kMaxGpus];

cudaError_t read_properties(cudaDeviceProp& out, int device) {
  out = {};
  TRY(driver().DeviceGetName(out.name, sizeof out.name, device));
  TRY(driver().DeviceGetUuid(&out.uuid, device));
  TRY(driver().DeviceTotalMem(&out.totalGlobalMem, device));
  const auto read = [device](auto& field, CUdevice_attribute attribute) {
    int value = 0;
    driver().DeviceGetAttribute(&value, attribute, device);
    field = value;
  };
#define READ(field, attribute) read(out.field, CU_DEVICE_ATTRIBUTE_##attribute)
  READ(major, COMPUTE_CAPABILITY_MAJOR);
  READ(minor, COMPUTE_CAPABILITY_MINOR);
  READ(pciDomainID, PCI_DOMAIN_ID);
  READ(pciBusID, PCI_BUS_ID);
  READ(pciDeviceID, PCI_DEVICE_ID);
  READ(multiProcessorCount, MULTIPROCESSOR_COUNT);
  READ(warpSize, WARP_SIZE);
  READ(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK);
  READ(maxThreadsDim[0], MAX_BLOCK_DIM_X);
  READ(maxThreadsDim[1], MAX_BLOCK_DIM_Y);
  READ(maxThreadsDim[2], MAX_BLOCK_DIM_Z);
  READ(maxGridSize[0], MAX_GRID_DIM_X);
  READ(maxGridSize[1], MAX_GRID_DIM_Y);
  READ(maxGridSize[2], MAX_GRID_DIM_Z);
  READ(maxThreadsPerMultiProcessor, MAX_THREADS_PER_MULTIPROCESSOR);
  READ(maxBlocksPerMultiProcessor, MAX_BLOCKS_PER_MULTIPROCESSOR);
  READ(regsPerBlock, MAX_REGISTERS_PER_BLOCK);
  READ(regsPerMultiprocessor, MAX_REGISTERS_PER_MULTIPROCESSOR);
  READ(sharedMemPerBlock, MAX_SHARED_MEMORY_PER_BLOCK);
  READ(sharedMemPerBlockOptin, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  READ(sharedMemPerMultiprocessor, MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  READ(totalConstMem, TOTAL_CONSTANT_MEMORY);
  READ(memPitch, MAX_PITCH);
  READ(textureAlignment, TEXTURE_ALIGNMENT);
  READ(l2CacheSize, L2_CACHE_SIZE);
  READ(memoryBusWidth, GLOBAL_MEMORY_BUS_WIDTH);
  READ(asyncEngineCount, ASYNC_ENGINE_COUNT);
  READ(ECCEnabled, ECC_ENABLED);
  READ(canMapHostMemory, CAN_MAP_HOST_MEMORY);
  READ(concurrentKernels, CONCURRENT_KERNELS);
  READ(unifiedAddressing, UNIFIED_ADDRESSING);
  READ(managedMemory, MANAGED_MEMORY);
  READ(concurrentManagedAccess, CONCURRENT_MANAGED_ACCESS);
  READ(pageableMemoryAccess, PAGEABLE_MEMORY_ACCESS);
  READ(cooperativeLaunch, COOPERATIVE_LAUNCH);
  READ(streamPrioritiesSupported, STREAM_PRIORITIES_SUPPORTED);
  READ(memoryPoolsSupported, MEMORY_POOLS_SUPPORTED);
  READ(hostRegisterSupported, HOST_REGISTER_SUPPORTED);
  READ(ipcEventSupported, IPC_EVENT_SUPPORTED);
  READ(clusterLaunch, CLUSTER_LAUNCH);
#undef READ
  return cudaSuccess;
}

}  // namespace

cudaError_t primary_context(int device, CUcontext& context) {
  TRY(initialise());
  REQUIRE(device >= 0 && device < kMaxGpus, InvalidDevice);
  context = retained_contexts[device];
  if (context) return cudaSuccess;
  TRY(driver().DevicePrimaryCtxRetain(&context, device));
  retained_contexts[device] = context;
  return cudaSuccess;
}

cudaError_t use_context() {
  TRY(initialise());
  CUcontext context = nullptr;
  TRY(driver().CtxGetCurrent(&context));
  return context ? cudaSuccess : cudaSetDevice(0);
}

extern "C" {

cudaError_t cudaSetDevice(int device) {
  CUcontext context = nullptr;
  TRY(primary_context(device, context));
  return report(driver().CtxSetCurrent(context));
}

cudaError_t cudaInitDevice(int device, unsigned, unsigned) {
  CUcontext context = nullptr;
  return primary_context(device, context);
}

cudaError_t cudaGetDevice(int* device) {
  TRY(initialise());
  REQUIRE(device, InvalidValue);
  CUcontext context = nullptr;
  TRY(driver().CtxGetCurrent(&context));
  *device = 0;
#if CUDART_VERSION >= 13000
  if (context) TRY(driver().CtxGetDevice(device, context));
#else
  if (context) TRY(driver().CtxGetDevice(device));
#endif
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
#if CUDART_VERSION >= 13000
  IN_CONTEXT(CtxSynchronize(nullptr));
#else
  IN_CONTEXT(CtxSynchronize());
#endif
}

cudaError_t cudaDeviceReset() {
  int device = 0;
  TRY(cudaGetDevice(&device));
  return report(driver().DevicePrimaryCtxReset(device));
}

cudaError_t cudaSetDeviceFlags(unsigned flags) {
  int device = 0;
  TRY(cudaGetDevice(&device));
  return report(driver().DevicePrimaryCtxSetFlags(device, flags));
}

cudaError_t cudaGetDeviceFlags(unsigned* flags) {
  int device = 0;
  int active = 0;
  TRY(cudaGetDevice(&device));
  return report(driver().DevicePrimaryCtxGetState(device, flags, &active));
}

cudaError_t cudaGetDeviceCount(int* count) { AFTER_INIT(DeviceGetCount(count)); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  TRY(initialise());
  REQUIRE(properties, InvalidValue);
  return read_properties(*properties, device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  AFTER_INIT(DeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device));
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  AFTER_INIT(DeviceGetPCIBusId(text, length, device));
}

cudaError_t cudaDeviceGetByPCIBusId(int* device, const char* text) { AFTER_INIT(DeviceGetByPCIBusId(device, text)); }

cudaError_t cudaDeviceGetLimit(size_t* value, cudaLimit limit) {
  IN_CONTEXT(CtxGetLimit(value, static_cast<CUlimit>(limit)));
}

cudaError_t cudaDeviceSetLimit(cudaLimit limit, size_t value) {
  IN_CONTEXT(CtxSetLimit(static_cast<CUlimit>(limit), value));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  IN_CONTEXT(CtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaDeviceCanAccessPeer(int* possible, int device, int peer) {
  AFTER_INIT(DeviceCanAccessPeer(possible, device, peer));
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  CUcontext context = nullptr;
  TRY(primary_context(peer, context));
  IN_CONTEXT(CtxEnablePeerAccess(context, flags));
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
  CUcontext context = nullptr;
  TRY(primary_context(peer, context));
  IN_CONTEXT(CtxDisablePeerAccess(context));
}

}  // extern "C"
}  // namespace sim
