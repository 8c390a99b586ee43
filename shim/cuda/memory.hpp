// Recorders for allocations and copies.
#pragma once

#include "shim/call/call.hpp"
#include "shim/cuda/allocations.hpp"

namespace gputrace::shim {

struct Allocate {
  const void* out;  // Null for arrays, which have no address.
  size_t size;
  Memory kind;
  Word stream = {};
  bool pool_decides_device = false;
  void enter(Call& call) const;
  void leave(Call& call) const;
};

struct AllocatePitched : Allocate {
  const size_t* pitch;
  size_t rows;
  void leave(Call& call) const;
};

inline AllocatePitched allocate_3d(cudaPitchedPtr* out, cudaExtent extent) {
  const size_t rows = extent.height * extent.depth;
  return {{out, extent.width * rows, Memory::kDevice}, out != nullptr ? &out->pitch : nullptr, rows};
}

struct Free {
  Word address;
  size_t size = 0;
  Word stream = {};
  void enter(Call& call) const;
};

// Physical memory of the virtual-memory API. Without properties, it was imported.
struct CreatePhysical {
  const void* out;
  size_t size = 0;
  const CUmemAllocationProp* properties = nullptr;
  void enter(Call& call) const;
  void leave(Call& call) const;
};

struct ReleasePhysical {
  Word handle;
  static bool wanted(int) { return true; }
  void leave(Call& call) const;
};

// Includes memory that was created but not yet mapped, and what the device's pool keeps for reuse.
uint64_t bytes_held_on(int device);

// A program that finds too little free memory may refuse to start without any call failing. So this records which
// processes hold the rest.
struct MemoryQuery {
  const size_t* available;
  const size_t* total;
  bool wanted(int result) const;
  void leave(Call& call) const;
};

struct MapPhysical {
  Word address;
  size_t size;
  Word handle;
  void enter(Call& call) const;
  void leave(Call& call) const;
};

template <class Grant>
uint64_t granted_devices(const Grant* grants, size_t count) {
  uint64_t devices = 0;
  for (size_t i = 0; grants != nullptr && i < count; ++i) {
    const bool to_device = static_cast<int>(grants[i].location.type) == CU_MEM_LOCATION_TYPE_DEVICE;
    if (to_device && grants[i].flags != 0) devices |= 1ULL << (grants[i].location.id & (wire::kMaxDevices - 1));
  }
  return devices;
}

struct GrantAccess {
  Word address;
  size_t size;
  uint64_t devices;
  static bool wanted(int) { return true; }
  void leave(Call& call) const {
    if (call.result == 0) grant_access(address.value, size, devices);
  }
};

struct GrantPoolAccess {
  uint64_t devices;
  static bool wanted(int) { return true; }
  void leave(Call& call) const {
    if (call.result == 0) grant_pool_access(devices);
  }
};

// Passed instead of a stream for a synchronous call, which uses the default stream and waits for it.
inline constexpr unsigned long long kBlockingCopy = ~0ULL;

struct Copy {
  Word destination;
  Word source;
  size_t size;
  cudaMemcpyKind direction;
  Word stream;
  Kind kind = Kind::kCopy;
  void enter(Call& call) const;
  static void leave(Call& call);
};

inline Copy fill(Word destination, size_t size, Word stream) {
  return {destination, {}, size, cudaMemcpyDefault, stream, Kind::kFill};
}

inline Copy copy_3d(const cudaMemcpy3DParms* copy, Word stream) {
  if (copy == nullptr) return {{}, {}, 0, cudaMemcpyDefault, stream};
  return {copy->dstPtr.ptr, copy->srcPtr.ptr, copy->extent.width * copy->extent.height * copy->extent.depth, copy->kind,
          stream};
}

template <class Description>
Copy copy_strided(const Description* copy, Word stream) {
  if (copy == nullptr) return {{}, {}, 0, cudaMemcpyDefault, stream};
  const auto address = [](CUmemorytype type, const void* host, CUdeviceptr device) {
    return type == CU_MEMORYTYPE_HOST ? Word(host) : type == CU_MEMORYTYPE_ARRAY ? Word() : Word(device);
  };
  size_t size = copy->WidthInBytes * copy->Height;
  if constexpr (requires { copy->Depth; }) size *= copy->Depth;
  return {address(copy->dstMemoryType, copy->dstHost, copy->dstDevice),
          address(copy->srcMemoryType, copy->srcHost, copy->srcDevice), size, cudaMemcpyDefault, stream};
}

inline Copy copy_batch(const size_t* sizes, size_t count, Word stream) {
  size_t size = 0;
  for (size_t i = 0; sizes != nullptr && i < count; ++i) size += sizes[i];
  return {{}, {}, size, cudaMemcpyDefault, stream};
}

}  // namespace gputrace::shim
