// Stream-ordered allocation. Pools keep no reserve: freed memory goes straight back to the GPU.
#include "driver/memory.h"
#include "driver/streams.h"

struct CUmemPoolHandle_st {
  CUdevice device = 0;
  uint32_t accessible_to = 0;
  uint64_t used = 0;
  std::map<CUmemPool_attribute, uint64_t> settings;
};

namespace sim {
namespace {

auto& pools = immortal<std::set<CUmemoryPool>>();
CUmemoryPool default_pools[kMaxGpus];
CUmemoryPool chosen_pools[kMaxGpus];

CUmemoryPool create_pool(CUdevice device) { return *pools.insert(new CUmemPoolHandle_st{device, 1U << device}).first; }

CUmemoryPool default_pool(CUdevice device) {
  if (!default_pools[device]) default_pools[device] = create_pool(device);
  return default_pools[device];
}

CUmemoryPool current_pool(CUdevice device) {
  return pools.contains(chosen_pools[device]) ? chosen_pools[device] : default_pool(device);
}

// The reuse policies are ints; everything else is a 64-bit count.
bool is_policy(CUmemPool_attribute attribute) { return attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD; }

CUresult allocate_from(CUmemoryPool pool, CUdeviceptr* address, size_t size) {
  if (size == 0) return answer(address, 0);
  catch_up();  // A pool reuses what was freed earlier in stream order, even if the GPU has not got there yet.
  TRY(allocate(address, size, MemoryKind::kPool, nullptr, pool->device));
  find_region(*address)->pool = pool;
  pool->used += size;
  for (const auto peak : {CU_MEMPOOL_ATTR_USED_MEM_HIGH, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH}) {
    pool->settings[peak] = std::max(pool->settings[peak], pool->used);
  }
  return CUDA_SUCCESS;
}

}  // namespace

bool pool_is_open_to(CUmemoryPool pool, CUdevice device) { return pool->accessible_to >> device & 1; }

extern "C" {

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream stream) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  return allocate_from(current_pool(stream->context->device), address, size);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool pool, CUstream stream) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  REQUIRE(pools.contains(pool), INVALID_VALUE);
  return allocate_from(pool, address, size);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  if (!address) return CUDA_SUCCESS;
  const Region* region = find_region(address);
  REQUIRE(region && region->base == address && (region->pool || region->kind == MemoryKind::kDevice), INVALID_VALUE);
  // A graph's allocations keep their address for every launch.
  if (stream->capture) return submit(stream, nullptr);
  return submit(stream, [address, id = region->id] {
    if (Region* freed = find_region(address); freed && freed->id == id) {
      if (freed->pool) freed->pool->used -= freed->size;
      release(*freed);
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  return answer(pool, default_pool(device));
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  return answer(pool, current_pool(device));
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool) {
  ENTER(kInit);
  REQUIRE(pools.contains(pool) && pool->device == device, INVALID_VALUE);
  chosen_pools[device] = pool;
  return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  ENTER(kInit);
  REQUIRE(pool && properties, INVALID_VALUE);
  TRY(check_location(properties->location));
  return answer(pool, create_pool(properties->location.id));
}

// The object stays, because its allocations may outlive it.
CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  ENTER(kInit);
  REQUIRE(pools.contains(pool) && pool != default_pools[pool->device], INVALID_VALUE);
  pools.erase(pool);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t) {
  ENTER(kInit);
  REQUIRE(pools.contains(pool), INVALID_VALUE);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* changes, size_t count) {
  ENTER(kInit);
  REQUIRE(pools.contains(pool), INVALID_VALUE);
  return update_access(pool->accessible_to, pool->device, changes, count);
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  ENTER(kInit);
  REQUIRE(pools.contains(pool) && value, INVALID_VALUE);
  pool->settings[attribute] = is_policy(attribute) ? *static_cast<int*>(value) : *static_cast<uint64_t*>(value);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  ENTER(kInit);
  REQUIRE(pools.contains(pool), INVALID_VALUE);
  if (is_policy(attribute)) return answer(static_cast<int*>(value), pool->settings.emplace(attribute, 1).first->second);
  const bool current =
      attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT || attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
  return answer(static_cast<uint64_t*>(value), current ? pool->used : pool->settings[attribute]);
}

}  // extern "C"
}  // namespace sim
