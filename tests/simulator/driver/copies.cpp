// Copies and memsets, with CUDA's rules for when the host has to wait.
#include <optional>

#include "driver/memory.h"
#include "driver/streams.h"

namespace sim {
namespace {

// One end of a copy.
struct Side {
  CUdeviceptr address = 0;
  bool must_be_known = false;  // The call names it as device memory.
  size_t pitch = 0;
  bool pageable = false;
  bool on_host = false;
};

struct Extent {
  size_t width;
  size_t height = 1;
};

// Empty for the synchronous calls.
using AsyncStream = std::optional<CUstream>;

Side device_side(CUdeviceptr address) { return {address, true}; }
Side any_side(CUdeviceptr address) { return {address, false}; }
Side any_side(const void* pointer) { return any_side(to_address(pointer)); }

// Looked up again when the work runs: a graph can outlive the memory that it was captured with.
char* locate(const Side& side, Extent extent) {
  if (side.pageable) return to_pointer(side.address);
  return bytes_of(side.address, side.pitch * (extent.height - 1) + extent.width);
}

CUresult classify(Side& side, Extent extent) {
  const Region* region = find_region(side.address);
  side.pageable = !region;
  side.on_host = !region || region->on_host() || region->kind == MemoryKind::kManaged;
  REQUIRE(extent.height == 1 || side.pitch >= extent.width, INVALID_VALUE);
  REQUIRE(locate(side, extent) && (region || !side.must_be_known), INVALID_VALUE);
  return CUDA_SUCCESS;
}

CUresult copy_rows(const Side& to, const Side& from, Extent extent) {
  char* target = locate(to, extent);
  const char* source = locate(from, extent);
  if (!target || !source) return CUDA_ERROR_ILLEGAL_ADDRESS;
  for (size_t row = 0; row < extent.height; ++row) {
    copy_bytes(target + row * to.pitch, source + row * from.pitch, extent.width);
  }
  return CUDA_SUCCESS;
}

CUresult copy(Side to, Side from, Extent extent, AsyncStream async = {}) {
  CUstream stream = async.value_or(nullptr);
  TRY(resolve_stream(stream));
  if (extent.width == 0 || extent.height == 0) return CUDA_SUCCESS;
  TRY(classify(to, extent));
  TRY(classify(from, extent));
  if (!async) TRY(refuse_if_capturing(stream));
  if (!async) TRY(refuse_unsafe_call_during_capture());
  if (stream->capture) return submit(stream, [=] { return copy_rows(to, from, extent); });

  const bool host_waits = to.pageable || (!async && (to.on_host || from.on_host));
  // CUDA may wait for the stream before it reads pageable memory. That usually saves the staging below.
  if (from.pageable) catch_up();
  std::shared_ptr<std::vector<char>> staged;
  if (from.pageable && !host_waits && !predecessors(stream).empty()) {
    // The caller may reuse pageable memory as soon as the call returns.
    const char* source = to_pointer(from.address);
    staged = std::make_shared<std::vector<char>>(source, source + from.pitch * (extent.height - 1) + extent.width);
    from.address = to_address(staged->data());
  }
  TRY(submit(stream, [to, from, extent, staged] { return copy_rows(to, from, extent); }));
  return host_waits ? wait_for_stream(stream) : CUDA_SUCCESS;
}

Side side_of(CUmemorytype type, const void* host, CUdeviceptr device, size_t x, size_t y, size_t pitch) {
  return {(type == CU_MEMORYTYPE_HOST ? to_address(host) : device) + y * pitch + x, type == CU_MEMORYTYPE_DEVICE,
          pitch};
}

CUresult copy_2d(const CUDA_MEMCPY2D* plan, AsyncStream async = {}) {
  REQUIRE(plan, INVALID_VALUE);
  REQUIRE(plan->srcMemoryType != CU_MEMORYTYPE_ARRAY && plan->dstMemoryType != CU_MEMORYTYPE_ARRAY, NOT_SUPPORTED);
  const CUDA_MEMCPY2D& p = *plan;
  return copy(side_of(p.dstMemoryType, p.dstHost, p.dstDevice, p.dstXInBytes, p.dstY, p.dstPitch),
              side_of(p.srcMemoryType, p.srcHost, p.srcDevice, p.srcXInBytes, p.srcY, p.srcPitch),
              {p.WidthInBytes, p.Height}, async);
}

template <class Value>
CUresult fill(CUdeviceptr address, size_t pitch, Value value, Extent elements, AsyncStream async = {}) {
  CUstream stream = async.value_or(nullptr);
  TRY(resolve_stream(stream));
  const Extent extent{elements.width * sizeof value, elements.height};
  if (extent.width == 0 || extent.height == 0) return CUDA_SUCCESS;
  Side to{address, true, pitch};
  TRY(classify(to, extent));
  REQUIRE(address % sizeof value == 0, INVALID_VALUE);
  TRY(submit(stream, [=] {
    char* target = locate(to, extent);
    if (!target) return CUDA_ERROR_ILLEGAL_ADDRESS;
    for (size_t row = 0; row < extent.height; ++row)
      fill_bytes(target + row * pitch, value, sizeof value, extent.width);
    return CUDA_SUCCESS;
  }));
  return !async && to.on_host && !stream->capture ? wait_for_stream(stream) : CUDA_SUCCESS;
}

}  // namespace

#define DEFINE_COPY(name, async_name, To, to_side, From, from_side)     \
  CUresult name(To to, From from, size_t size) {                        \
    ENTER(kContext);                                                    \
    return copy(to_side(to), from_side(from), {size});                  \
  }                                                                     \
  CUresult async_name(To to, From from, size_t size, CUstream stream) { \
    ENTER(kInit);                                                       \
    return copy(to_side(to), from_side(from), {size}, stream);          \
  }

#define DEFINE_MEMSETS(bits, Value)                                                                         \
  CUresult cuMemsetD##bits##_v2(CUdeviceptr to, Value value, size_t count) {                                \
    ENTER(kContext);                                                                                        \
    return fill(to, 0, value, {count});                                                                     \
  }                                                                                                         \
  CUresult cuMemsetD##bits##Async(CUdeviceptr to, Value value, size_t count, CUstream stream) {             \
    ENTER(kInit);                                                                                           \
    return fill(to, 0, value, {count}, stream);                                                             \
  }                                                                                                         \
  CUresult cuMemsetD2D##bits##_v2(CUdeviceptr to, size_t pitch, Value value, size_t width, size_t height) { \
    ENTER(kContext);                                                                                        \
    return fill(to, pitch, value, {width, height});                                                         \
  }                                                                                                         \
  CUresult cuMemsetD2D##bits##Async(CUdeviceptr to, size_t pitch, Value value, size_t width, size_t height, \
                                    CUstream stream) {                                                      \
    ENTER(kInit);                                                                                           \
    return fill(to, pitch, value, {width, height}, stream);                                                 \
  }

extern "C" {

DEFINE_COPY(cuMemcpy, cuMemcpyAsync, CUdeviceptr, any_side, CUdeviceptr, any_side)
DEFINE_COPY(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, CUdeviceptr, device_side, const void*, any_side)
DEFINE_COPY(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, void*, any_side, CUdeviceptr, device_side)
DEFINE_COPY(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, CUdeviceptr, device_side, CUdeviceptr, device_side)
DEFINE_MEMSETS(8, unsigned char)
DEFINE_MEMSETS(16, unsigned short)
DEFINE_MEMSETS(32, unsigned)

CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t size) {
  ENTER(kContext);
  return copy(device_side(to), device_side(from), {size});
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext, CUdeviceptr from, CUcontext, size_t size, CUstream stream) {
  ENTER(kInit);
  return copy(device_side(to), device_side(from), {size}, stream);
}

CUresult cuMemcpy2D_v2(const CUDA_MEMCPY2D* plan) {
  ENTER(kContext);
  return copy_2d(plan);
}

CUresult cuMemcpy2DUnaligned_v2(const CUDA_MEMCPY2D* plan) { return cuMemcpy2D_v2(plan); }

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D* plan, CUstream stream) {
  ENTER(kInit);
  return copy_2d(plan, stream);
}

CUresult cuStreamWriteValue32_v2(CUstream stream, CUdeviceptr to, cuuint32_t value, unsigned) {
  return cuMemsetD32Async(to, value, 1, stream);
}

CUresult cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  REQUIRE(bytes_of(address, sizeof value), INVALID_VALUE);
  REQUIRE(flags == CU_STREAM_WAIT_VALUE_GEQ || flags == CU_STREAM_WAIT_VALUE_EQ, NOT_SUPPORTED);
  return submit(stream, [=] {
    const auto* word = reinterpret_cast<const volatile uint32_t*>(bytes_of(address, sizeof value));
    if (!word) return CUDA_ERROR_ILLEGAL_ADDRESS;
    const auto lead = static_cast<int32_t>(*word - value);
    return lead == 0 || (lead > 0 && flags == CU_STREAM_WAIT_VALUE_GEQ) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

}  // extern "C"
}  // namespace sim
