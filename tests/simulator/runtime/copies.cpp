// Copies and memsets.
#include "runtime/registry.h"

namespace sim {
namespace {

CUDA_MEMCPY2D plan_2d(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height) {
  return {.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
          .srcDevice = to_address(from),
          .srcPitch = from_pitch,
          .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
          .dstDevice = to_address(to),
          .dstPitch = to_pitch,
          .WidthInBytes = width,
          .Height = height};
}

cudaError_t find_part_of_variable(const void* variable, size_t offset, size_t size, void*& pointer) {
  CUdeviceptr address = 0;
  size_t whole = 0;
  TRY(find_variable(variable, address, whole));
  REQUIRE(offset <= whole && size <= whole - offset, InvalidValue);
  pointer = reinterpret_cast<void*>(address + offset);
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  TRY(use_context());
  REQUIRE(kind <= cudaMemcpyDefault, InvalidMemcpyDirection);
  if (kind == cudaMemcpyHostToDevice) return report(driver().MemcpyHtoD(to_address(to), from, size));
  if (kind == cudaMemcpyDeviceToHost) return report(driver().MemcpyDtoH(to, to_address(from), size));
  if (kind == cudaMemcpyDeviceToDevice) return report(driver().MemcpyDtoD(to_address(to), to_address(from), size));
  return report(driver().Memcpy(to_address(to), to_address(from), size));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  TRY(use_context());
  REQUIRE(kind <= cudaMemcpyDefault, InvalidMemcpyDirection);
  const CUdeviceptr target = to_address(to);
  const CUdeviceptr source = to_address(from);
  if (kind == cudaMemcpyHostToDevice) return report(driver().MemcpyHtoDAsync(target, from, size, stream));
  if (kind == cudaMemcpyDeviceToHost) return report(driver().MemcpyDtoHAsync(to, source, size, stream));
  if (kind == cudaMemcpyDeviceToDevice) return report(driver().MemcpyDtoDAsync(target, source, size, stream));
  return report(driver().MemcpyAsync(target, source, size, stream));
}

cudaError_t cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device, size_t size) {
  CUcontext target = nullptr;
  CUcontext source = nullptr;
  TRY(primary_context(to_device, target));
  TRY(primary_context(from_device, source));
  IN_CONTEXT(MemcpyPeer(to_address(to), target, to_address(from), source, size));
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                                cudaStream_t stream) {
  CUcontext target = nullptr;
  CUcontext source = nullptr;
  TRY(primary_context(to_device, target));
  TRY(primary_context(from_device, source));
  IN_CONTEXT(MemcpyPeerAsync(to_address(to), target, to_address(from), source, size, stream));
}

cudaError_t cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                         cudaMemcpyKind) {
  REQUIRE(width <= to_pitch && width <= from_pitch, InvalidPitchValue);
  const CUDA_MEMCPY2D plan = plan_2d(to, to_pitch, from, from_pitch, width, height);
  IN_CONTEXT(Memcpy2DUnaligned(&plan));
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind, cudaStream_t stream) {
  REQUIRE(width <= to_pitch && width <= from_pitch, InvalidPitchValue);
  const CUDA_MEMCPY2D plan = plan_2d(to, to_pitch, from, from_pitch, width, height);
  IN_CONTEXT(Memcpy2DAsync(&plan, stream));
}

cudaError_t cudaMemcpyToSymbol(const void* variable, const void* from, size_t size, size_t offset,
                               cudaMemcpyKind kind) {
  void* to = nullptr;
  TRY(find_part_of_variable(variable, offset, size, to));
  return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemcpyToSymbolAsync(const void* variable, const void* from, size_t size, size_t offset,
                                    cudaMemcpyKind kind, cudaStream_t stream) {
  void* to = nullptr;
  TRY(find_part_of_variable(variable, offset, size, to));
  return cudaMemcpyAsync(to, from, size, kind, stream);
}

cudaError_t cudaMemcpyFromSymbol(void* to, const void* variable, size_t size, size_t offset, cudaMemcpyKind kind) {
  void* from = nullptr;
  TRY(find_part_of_variable(variable, offset, size, from));
  return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemcpyFromSymbolAsync(void* to, const void* variable, size_t size, size_t offset, cudaMemcpyKind kind,
                                      cudaStream_t stream) {
  void* from = nullptr;
  TRY(find_part_of_variable(variable, offset, size, from));
  return cudaMemcpyAsync(to, from, size, kind, stream);
}

cudaError_t cudaMemset(void* to, int value, size_t size) { IN_CONTEXT(MemsetD8(to_address(to), value, size)); }

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  IN_CONTEXT(MemsetD8Async(to_address(to), value, size, stream));
}

cudaError_t cudaMemset2D(void* to, size_t pitch, int value, size_t width, size_t height) {
  IN_CONTEXT(MemsetD2D8(to_address(to), pitch, value, width, height));
}

cudaError_t cudaMemset2DAsync(void* to, size_t pitch, int value, size_t width, size_t height, cudaStream_t stream) {
  IN_CONTEXT(MemsetD2D8Async(to_address(to), pitch, value, width, height, stream));
}

}  // extern "C"
}  // namespace sim
