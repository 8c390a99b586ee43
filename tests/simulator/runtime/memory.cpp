// Allocation, pools, IPC and pointer attributes.
#include <bit>

#include "runtime/registry.h"

namespace sim {
extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { IN_CONTEXT(MemGetInfo(free, total)); }

cudaError_t cudaMalloc(void** pointer, size_t size) {
  TRY(use_context());
  REQUIRE(pointer, InvalidValue);
  *pointer = nullptr;
  return size ? report(driver().MemAlloc(as<CUdeviceptr>(pointer), size)) : cudaSuccess;
}

cudaError_t cudaMallocPitch(void** pointer, size_t* pitch, size_t width, size_t height) {
  IN_CONTEXT(MemAllocPitch(as<CUdeviceptr>(pointer), pitch, width, height, 4));
}

cudaError_t cudaMallocManaged(void** pointer, size_t size, unsigned flags) {
  IN_CONTEXT(MemAllocManaged(as<CUdeviceptr>(pointer), size, flags));
}

cudaError_t cudaFree(void* pointer) {
  TRY(use_context());
  return pointer ? report(driver().MemFree(to_address(pointer))) : cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  IN_CONTEXT(MemHostAlloc(pointer, size, flags));
}

cudaError_t cudaMallocHost(void** pointer, size_t size) { IN_CONTEXT(MemHostAlloc(pointer, size, 0)); }

cudaError_t cudaFreeHost(void* pointer) { IN_CONTEXT(MemFreeHost(pointer)); }

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned flags) {
  IN_CONTEXT(MemHostRegister(pointer, size, flags));
}

cudaError_t cudaHostUnregister(void* pointer) { IN_CONTEXT(MemHostUnregister(pointer)); }

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, unsigned flags) {
  IN_CONTEXT(MemHostGetDevicePointer(as<CUdeviceptr>(on_device), on_host, flags));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  TRY(initialise());
  REQUIRE(out, InvalidValue);
  unsigned type = 0;
  unsigned managed = 0;
  CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                                  CU_POINTER_ATTRIBUTE_HOST_POINTER};
  void* answers[] = {&type, &managed, &out->device, &out->devicePointer, &out->hostPointer};
  TRY(driver().PointerGetAttributes(sizeof wanted / sizeof *wanted, wanted, answers, to_address(pointer)));
  out->type = managed ? cudaMemoryTypeManaged : static_cast<cudaMemoryType>(type);
  return cudaSuccess;
}

cudaError_t cudaGetSymbolAddress(void** pointer, const void* variable) {
  REQUIRE(pointer, InvalidValue);
  size_t size = 0;
  return find_variable(variable, *as<CUdeviceptr>(pointer), size);
}

cudaError_t cudaGetSymbolSize(size_t* size, const void* variable) {
  REQUIRE(size, InvalidValue);
  CUdeviceptr address = 0;
  return find_variable(variable, address, *size);
}

#if CUDART_VERSION >= 13000
cudaError_t cudaMemAdvise(const void* pointer, size_t size, cudaMemoryAdvise advice, cudaMemLocation where) {
  IN_CONTEXT(
      MemAdvise(to_address(pointer), size, static_cast<CUmem_advise>(advice), std::bit_cast<CUmemLocation>(where)));
}

cudaError_t cudaMemPrefetchAsync(const void* pointer, size_t size, cudaMemLocation where, unsigned flags,
                                 cudaStream_t stream) {
  IN_CONTEXT(MemPrefetchAsync(to_address(pointer), size, std::bit_cast<CUmemLocation>(where), flags, stream));
}
#else
cudaError_t cudaMemAdvise(const void* pointer, size_t size, cudaMemoryAdvise advice, int device) {
  IN_CONTEXT(MemAdvise(to_address(pointer), size, static_cast<CUmem_advise>(advice), device));
}

cudaError_t cudaMemPrefetchAsync(const void* pointer, size_t size, int device, cudaStream_t stream) {
  IN_CONTEXT(MemPrefetchAsync(to_address(pointer), size, device, stream));
}
#endif

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  IN_CONTEXT(MemAllocAsync(as<CUdeviceptr>(pointer), size, stream));
}

cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t size, cudaMemPool_t pool, cudaStream_t stream) {
  IN_CONTEXT(MemAllocFromPoolAsync(as<CUdeviceptr>(pointer), size, pool, stream));
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) { IN_CONTEXT(MemFreeAsync(to_address(pointer), stream)); }

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  AFTER_INIT(DeviceGetDefaultMemPool(pool, device));
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int device) { AFTER_INIT(DeviceGetMemPool(pool, device)); }

cudaError_t cudaDeviceSetMemPool(int device, cudaMemPool_t pool) { AFTER_INIT(DeviceSetMemPool(device, pool)); }

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  AFTER_INIT(MemPoolCreate(pool, as<const CUmemPoolProps>(properties)));
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) { AFTER_INIT(MemPoolDestroy(pool)); }

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep) { AFTER_INIT(MemPoolTrimTo(pool, keep)); }

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc* changes, size_t count) {
  AFTER_INIT(MemPoolSetAccess(pool, as<const CUmemAccessDesc>(changes), count));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  AFTER_INIT(MemPoolSetAttribute(pool, static_cast<CUmemPool_attribute>(attribute), value));
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  AFTER_INIT(MemPoolGetAttribute(pool, static_cast<CUmemPool_attribute>(attribute), value));
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  IN_CONTEXT(IpcGetMemHandle(as<CUipcMemHandle>(handle), to_address(pointer)));
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  IN_CONTEXT(IpcOpenMemHandle(as<CUdeviceptr>(pointer), std::bit_cast<CUipcMemHandle>(handle), flags));
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) { IN_CONTEXT(IpcCloseMemHandle(to_address(pointer))); }

}  // extern "C"
}  // namespace sim
