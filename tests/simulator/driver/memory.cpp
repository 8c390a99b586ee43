// Allocation, pointer attributes and IPC memory handles.
#include "driver/memory.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>

#include "common/ledger.h"
#include "driver/profiler.h"
#include "driver/streams.h"

#undef cuMemAdvise
#undef cuMemPrefetchAsync

namespace sim {
namespace {

constexpr size_t kAllocationUnit = 512;

auto& regions = immortal<std::map<CUdeviceptr, Region>>();
uint64_t regions_made = 0;

struct IpcHandle {
  int pid;
  int file;
  size_t size;
};

bool is_charged(MemoryKind kind) { return kind == MemoryKind::kDevice || kind == MemoryKind::kPool; }

CUresult allocate_in_current_context(CUdeviceptr* address, size_t size, MemoryKind kind) {
  TRY(refuse_unsafe_call_during_capture());
  return allocate(address, size, kind, current_context(), current_context()->device);
}

// Freeing waits for the work that might still use the memory.
CUresult free_when_idle(CUdeviceptr base) {
  TRY(refuse_unsafe_call_during_capture());
  if (CUcontext owner = find_region(base)->context) TRY(wait_for_context(owner));
  Region* region = find_region(base);
  REQUIRE(region, INVALID_VALUE);
  release(*region);
  return CUDA_SUCCESS;
}

bool starts_region(CUdeviceptr address, MemoryKind kind) {
  const Region* region = find_region(address);
  return region && region->base == address && region->kind == kind;
}

// Without a region, gives the defaults that cuPointerGetAttributes promises for unknown addresses.
CUresult read_attribute(void* data, CUpointer_attribute attribute, CUdeviceptr address, const Region* known) {
  const Region region = known ? *known : Region{.device = CU_DEVICE_INVALID};
  const bool managed = region.kind == MemoryKind::kManaged;
  const unsigned type = region.on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      return answer(static_cast<CUcontext*>(data), region.context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return answer(static_cast<unsigned*>(data), known ? type : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return answer(static_cast<CUdeviceptr*>(data), known ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return answer(static_cast<CUdeviceptr*>(data), region.on_host() || managed ? address : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return answer(static_cast<unsigned*>(data), managed);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return answer(static_cast<int*>(data), region.device);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return answer(static_cast<uint64_t*>(data), region.id);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return answer(static_cast<CUdeviceptr*>(data), region.base);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return answer(static_cast<size_t*>(data), region.size);
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return answer(static_cast<unsigned*>(data), known != nullptr);
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return answer(static_cast<unsigned*>(data), known && region.kind == MemoryKind::kDevice);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      return answer(static_cast<CUmemoryPool*>(data), region.pool);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS: {
      const bool reachable = known && current_context() && kernel_can_reach(current_context(), region);
      return answer(static_cast<unsigned*>(data), reachable ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE : 0);
    }
    default:
      return fail(CUDA_ERROR_INVALID_VALUE);
  }
}

CUresult check_managed_range(CUdeviceptr address) {
  const Region* region = find_region(address);
  REQUIRE(region ? region->kind == MemoryKind::kManaged : machine().pageable_access, INVALID_VALUE);
  return CUDA_SUCCESS;
}

}  // namespace

Region& add_region(const Region& region) {
  Region& added = regions[region.base] = region;
  added.id = ++regions_made;
  return added;
}

Region* find_region(CUdeviceptr address) {
  auto next = regions.upper_bound(address);
  if (next == regions.begin()) return nullptr;
  Region& region = (--next)->second;
  return address - region.base < region.size ? &region : nullptr;
}

void forget_region(CUdeviceptr base) { regions.erase(base); }

CUresult allocate(CUdeviceptr* address, size_t size, MemoryKind kind, CUcontext context, CUdevice device) {
  REQUIRE(address && size > 0, INVALID_VALUE);
  REQUIRE(size < 4096 * kGiB, OUT_OF_MEMORY);
  Region region{.size = size, .kind = kind, .context = context, .device = device};
  if (is_charged(kind)) REQUIRE(ledger::charge(gpu_of(device), round_up(size, kAllocationUnit)), OUT_OF_MEMORY);
  region.bytes = map_zeros(size);
  region.base = to_address(is_charged(kind) ? reserve_addresses(size, size >= kMiB ? kLargePage : 1) : region.bytes);
  if (!region.bytes || !region.base) {
    release(region);
    return fail(CUDA_ERROR_OUT_OF_MEMORY);
  }
  return answer(address, add_region(region).base);
}

void release(Region& region) {
  if (is_charged(region.kind)) ledger::refund(gpu_of(region.device), round_up(region.size, kAllocationUnit));
  if (region.bytes && region.kind != MemoryKind::kRegistered) unmap(region.bytes, region.size);
  if (region.base && region.base != to_address(region.bytes)) unmap(to_pointer(region.base), region.size);
  if (region.shared_file >= 0) close(region.shared_file);
  forget_region(region.base);
}

void free_memory_of(CUcontext context) {
  for (auto next = regions.begin(); next != regions.end();) {
    Region& region = (next++)->second;
    if (region.context == context) release(region);
  }
}

char* bytes_of(CUdeviceptr address, size_t size) {
  const Region* first = find_region(address);
  if (!first) return nullptr;
  // Only virtual memory can continue into the next mapping.
  for (const Region* last = first; last->base + last->size - address < size;) {
    last = last->kind == MemoryKind::kVirtual ? find_region(last->base + last->size) : nullptr;
    if (!last || last->bytes != first->bytes + (last->base - first->base)) return nullptr;
  }
  return first->bytes + (address - first->base);
}

bool kernel_can_reach(CUcontext context, const Region& region) {
  switch (region.kind) {
    case MemoryKind::kDevice:
      return region.device == context->device || context->peers.contains(region.context);
    case MemoryKind::kImported:
      return region.context->device == context->device || context->peers.contains(region.context);
    case MemoryKind::kPool:
      return pool_is_open_to(region.pool, context->device);
    case MemoryKind::kVirtual:
      return region.accessible_to >> context->device & 1;
    default:
      return true;
  }
}

char* reach_from_running_work(const void* pointer, size_t size) {
  const CUdeviceptr address = to_address(pointer);
  const Region* region = find_region(address);
  if (!region) return machine().pageable_access ? to_pointer(address) : nullptr;
  return kernel_can_reach(context_of_running_work(), *region) ? bytes_of(address, size) : nullptr;
}

extern "C" {

CUresult cuMemGetInfo_v2(size_t* free, size_t* total) {
  ENTER(kContext);
  const Gpu& gpu = gpu_of(current_context()->device);
  store(free, gpu.memory - ledger::used(gpu));
  store(total, gpu.memory);
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t size) {
  const cuMemAlloc_v2_params told{address, size};
  return profiled(__func__, &told, nullptr, [&] {
    TRY(check_context(current_context()));
    return allocate_in_current_context(address, size, MemoryKind::kDevice);
  });
}

CUresult cuMemAllocPitch_v2(CUdeviceptr* address, size_t* pitch, size_t width, size_t height, unsigned) {
  ENTER(kContext);
  TRY(answer(pitch, round_up(width, kAllocationUnit)));
  return allocate_in_current_context(address, *pitch * height, MemoryKind::kDevice);
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned flags) {
  ENTER(kContext);
  REQUIRE(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST, INVALID_VALUE);
  return allocate_in_current_context(address, size, MemoryKind::kManaged);
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  ENTER(kInit);
  if (!address) return check_context(current_context());
  REQUIRE(starts_region(address, MemoryKind::kDevice) || starts_region(address, MemoryKind::kManaged) ||
              starts_region(address, MemoryKind::kPool),
          INVALID_VALUE);
  return free_when_idle(address);
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  ENTER(kContext);
  REQUIRE(pointer, INVALID_VALUE);
  CUdeviceptr address = 0;
  if (size) TRY(allocate_in_current_context(&address, size, MemoryKind::kPinned));
  return answer(pointer, to_pointer(address));
}

CUresult cuMemAllocHost_v2(void** pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }

CUresult cuMemFreeHost(void* pointer) {
  ENTER(kInit);
  if (!pointer) return CUDA_SUCCESS;
  REQUIRE(starts_region(to_address(pointer), MemoryKind::kPinned), INVALID_VALUE);
  return free_when_idle(to_address(pointer));
}

CUresult cuMemHostRegister_v2(void* pointer, size_t size, unsigned) {
  ENTER(kContext);
  REQUIRE(pointer && size, INVALID_VALUE);
  const CUdeviceptr base = to_address(pointer);
  const auto next = regions.lower_bound(base);
  REQUIRE(!find_region(base) && (next == regions.end() || next->first >= base + size), HOST_MEMORY_ALREADY_REGISTERED);
  add_region({base, size, MemoryKind::kRegistered, current_context(), current_context()->device, to_pointer(base)});
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* pointer) {
  ENTER(kInit);
  REQUIRE(starts_region(to_address(pointer), MemoryKind::kRegistered), HOST_MEMORY_NOT_REGISTERED);
  return free_when_idle(to_address(pointer));
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr* address, void* pointer, unsigned) {
  ENTER(kContext);
  const Region* region = find_region(to_address(pointer));
  REQUIRE(region && region->on_host(), INVALID_VALUE);
  return answer(address, to_address(pointer));
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  ENTER(kContext);
  const Region* region = find_region(address);
  REQUIRE(region, NOT_FOUND);
  store(base, region->base);
  store(size, region->size);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER(kInit);
  const Region* region = find_region(address);
  REQUIRE(region, INVALID_VALUE);
  return read_attribute(data, attribute, address, region);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** data, CUdeviceptr address) {
  ENTER(kInit);
  REQUIRE(attributes && data, INVALID_VALUE);
  for (unsigned i = 0; i < count; ++i) TRY(read_attribute(data[i], attributes[i], address, find_region(address)));
  return CUDA_SUCCESS;
}

CUresult cuMemAdvise(CUdeviceptr address, size_t, CUmem_advise, CUdevice) {
  ENTER(kContext);
  return check_managed_range(address);
}

CUresult cuMemAdvise_v2(CUdeviceptr address, size_t size, CUmem_advise advice, CUmemLocation location) {
  return cuMemAdvise(address, size, advice, location.id);
}

CUresult cuMemPrefetchAsync(CUdeviceptr address, size_t, CUdevice device, CUstream stream) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  REQUIRE(device == CU_DEVICE_CPU || is_device(device), INVALID_DEVICE);
  return check_managed_range(address);
}

CUresult cuMemPrefetchAsync_v2(CUdeviceptr address, size_t size, CUmemLocation location, unsigned, CUstream stream) {
  const CUdevice device = location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : CU_DEVICE_CPU;
  return cuMemPrefetchAsync(address, size, device, stream);
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  ENTER(kContext);
  Region* region = find_region(address);
  REQUIRE(handle && region && region->kind == MemoryKind::kDevice, INVALID_VALUE);
  if (region->shared_file < 0) region->shared_file = move_to_file(region->bytes, region->size, gpu_of(region->device));
  REQUIRE(region->shared_file >= 0, MAP_FAILED);
  const IpcHandle contents{getpid(), region->shared_file, region->size};
  *handle = {};
  std::memcpy(handle->reserved, &contents, sizeof contents);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr* address, CUipcMemHandle handle, unsigned) {
  ENTER(kContext);
  IpcHandle contents{};
  std::memcpy(&contents, handle.reserved, sizeof contents);
  REQUIRE(address && contents.size, INVALID_VALUE);
  REQUIRE(contents.pid != getpid(), INVALID_CONTEXT);
  const std::string path = "/proc/" + std::to_string(contents.pid) + "/fd/" + std::to_string(contents.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  REQUIRE(file >= 0, INVALID_HANDLE);
  Region region{0, contents.size, MemoryKind::kImported, current_context(), current_context()->device};
  const Gpu* owner = gpu_of_file(file);
  const bool reachable = owner && (owner == &gpu_of(region.device) || can_be_peers(*owner, gpu_of(region.device)));
  if (reachable) region.bytes = map_file(file, region.size);
  close(file);
  REQUIRE(owner, INVALID_HANDLE);
  REQUIRE(reachable, PEER_ACCESS_UNSUPPORTED);
  region.base = to_address(reserve_addresses(region.size, kLargePage));
  REQUIRE(region.bytes && region.base, MAP_FAILED);
  for (CUdevice device = 0; is_device(device); ++device) {
    if (&gpu_of(device) == owner) region.device = device;
  }
  return answer(address, add_region(region).base);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  ENTER(kInit);
  REQUIRE(starts_region(address, MemoryKind::kImported), INVALID_VALUE);
  return free_when_idle(address);
}

}  // extern "C"
}  // namespace sim
