// Initialisation, device visibility and device attributes.
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "common/health.h"
#include "driver/driver.h"
#include "driver/profiler.h"

namespace sim {
namespace {

auto& visible = immortal<std::vector<const Gpu*>>();
std::atomic<CUresult> status = CUDA_ERROR_NOT_INITIALIZED;
std::atomic<bool> init_attempted = false;

std::vector<const Gpu*> enumerate_gpus() {
  std::vector<const Gpu*> gpus;
  for (const Gpu& gpu : machine().gpus) {
    if (!health::is_lost(gpu)) gpus.push_back(&gpu);
  }
  const char* order = std::getenv("CUDA_DEVICE_ORDER");
  if (!order || std::strcmp(order, "PCI_BUS_ID") != 0) {
    std::stable_sort(gpus.begin(), gpus.end(), [](const Gpu* one, const Gpu* other) { return one->sm > other->sm; });
  }
  return gpus;
}

const Gpu* find_by_uuid_prefix(const std::vector<const Gpu*>& gpus, const std::string& prefix) {
  const Gpu* found = nullptr;
  for (const Gpu* gpu : gpus) {
    if (!gpu->uuid_text().starts_with(prefix)) continue;
    if (found) return nullptr;
    found = gpu;
  }
  return found;
}

const Gpu* find_by_index(const std::vector<const Gpu*>& gpus, const std::string& text) {
  char* end = nullptr;
  const long index = std::strtol(text.c_str(), &end, 10);
  return end != text.c_str() && index >= 0 && index < static_cast<long>(gpus.size()) ? gpus[index] : nullptr;
}

CUresult choose_visible_gpus() {
  std::vector<const Gpu*> chosen = enumerate_gpus();
  if (const char* mask = std::getenv("CUDA_VISIBLE_DEVICES")) {
    const std::vector<const Gpu*> all = chosen;
    chosen.clear();
    const bool by_uuid = std::strncmp(mask, "GPU-", 4) == 0;
    for (const std::string& item : split(mask, ',')) {
      const Gpu* gpu = by_uuid ? find_by_uuid_prefix(all, item) : find_by_index(all, item);
      if (!gpu) break;
      REQUIRE(std::ranges::count(chosen, gpu) == 0, INVALID_DEVICE);
      chosen.push_back(gpu);
    }
  }
  REQUIRE(!chosen.empty(), NO_DEVICE);
  visible = chosen;
  return CUDA_SUCCESS;
}

// A driver that was only looked at can be unloaded. One in use has threads and handlers, and must stay.
void stay_loaded() {
  Dl_info self{};
  if (dladdr(&status, &self)) dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
}

int shared_memory_per_multiprocessor(int sm) {
  if (sm == 90 || sm / 10 == 10) return 228 * 1024;
  if (sm == 80) return 164 * 1024;
  if (sm == 70) return 96 * 1024;
  return sm > 80 ? 100 * 1024 : 64 * 1024;
}

int most_shared_memory_per_block(int sm) {
  if (sm < 70) return 48 * 1024;
  return shared_memory_per_multiprocessor(sm) - (sm >= 80 ? 1024 : 0);
}

int threads_per_multiprocessor(int sm) {
  if (sm == 75) return 1024;
  return sm == 86 || sm == 87 || sm == 89 || sm >= 110 ? 1536 : 2048;
}

}  // namespace

int attribute_of(const Gpu& gpu, CUdevice_attribute attribute) {
#define ATTRIBUTE(name, value) \
  if (attribute == CU_DEVICE_ATTRIBUTE_##name) return value
  ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, gpu.sm / 10);
  ATTRIBUTE(COMPUTE_CAPABILITY_MINOR, gpu.sm % 10);
  ATTRIBUTE(PCI_BUS_ID, gpu.pci_bus);
  ATTRIBUTE(MULTIPROCESSOR_COUNT, gpu.sm >= 90 ? 132 : gpu.sm >= 70 ? 108 : 14);
  ATTRIBUTE(PAGEABLE_MEMORY_ACCESS, machine().pageable_access);
  ATTRIBUTE(INTEGRATED, machine().integrated);
  ATTRIBUTE(MAX_THREADS_PER_BLOCK, 1024);
  ATTRIBUTE(MAX_BLOCK_DIM_X, 1024);
  ATTRIBUTE(MAX_BLOCK_DIM_Y, 1024);
  ATTRIBUTE(MAX_BLOCK_DIM_Z, 64);
  ATTRIBUTE(MAX_GRID_DIM_X, INT32_MAX);
  ATTRIBUTE(MAX_GRID_DIM_Y, 65535);
  ATTRIBUTE(MAX_GRID_DIM_Z, 65535);
  ATTRIBUTE(WARP_SIZE, 32);
  ATTRIBUTE(COMPUTE_MODE, static_cast<int>(machine().compute_mode));
  ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR, threads_per_multiprocessor(gpu.sm));
  ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR, 32);
  ATTRIBUTE(MAX_REGISTERS_PER_BLOCK, 65536);
  ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536);
  ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK, 48 * 1024);
  ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, most_shared_memory_per_block(gpu.sm));
  ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, shared_memory_per_multiprocessor(gpu.sm));
  ATTRIBUTE(TOTAL_CONSTANT_MEMORY, 65536);
  ATTRIBUTE(MAX_PITCH, INT32_MAX);
  ATTRIBUTE(TEXTURE_ALIGNMENT, 512);
  ATTRIBUTE(L2_CACHE_SIZE, 40 * kMiB);
  ATTRIBUTE(CLOCK_RATE, 1410000);
  ATTRIBUTE(MEMORY_CLOCK_RATE, 1215000);
  ATTRIBUTE(GLOBAL_MEMORY_BUS_WIDTH, 5120);
  ATTRIBUTE(ASYNC_ENGINE_COUNT, 3);
  ATTRIBUTE(MEMPOOL_SUPPORTED_HANDLE_TYPES, CU_MEM_HANDLE_TYPE_NONE);
  ATTRIBUTE(CLUSTER_LAUNCH, gpu.sm >= 90);
#undef ATTRIBUTE
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_PREEMPTION_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH:
    case CU_DEVICE_ATTRIBUTE_ECC_ENABLED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return 1;
    default:
      return 0;
  }
}

const std::vector<const Gpu*>& visible_gpus() { return visible; }

CUresult initialisation_status() {
  refuse_call_from_callback();
  return status == CUDA_SUCCESS ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

bool can_be_peers(const Gpu& one, const Gpu& other) {
  return machine().peer_access && &one != &other && one.sm == other.sm;
}

extern "C" {

CUresult cuInit(unsigned flags) {
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (init_attempted) return status;
  stay_loaded();
  const Call call(__func__, Needs::kNothing);
  if (init_attempted) return status;
  status = call.status() != CUDA_SUCCESS ? call.status() : choose_visible_gpus();
  pthread_atfork(nullptr, nullptr, [] { status = CUDA_ERROR_NOT_INITIALIZED; });
  init_attempted = true;
  return status;
}

CUresult cuDriverGetVersion(int* version) { return answer(version, machine().driver_version); }

CUresult cuDeviceGetCount(int* count) {
  ENTER(kInit);
  return answer(count, static_cast<int>(visible.size()));
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER(kInit);
  REQUIRE(is_device(ordinal), INVALID_DEVICE);
  return answer(device, ordinal);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  REQUIRE(name && length > 0, INVALID_VALUE);
  std::snprintf(name, length, "%s", gpu_of(device).name.c_str());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  REQUIRE(uuid, INVALID_VALUE);
  std::memcpy(uuid->bytes, gpu_of(device).uuid.data(), sizeof uuid->bytes);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  REQUIRE(text && length > 0, INVALID_VALUE);
  std::snprintf(text, length, "0000:%02X:00.0", gpu_of(device).pci_bus);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetByPCIBusId(CUdevice* device, const char* text) {
  ENTER(kInit);
  REQUIRE(text, INVALID_VALUE);
  for (CUdevice candidate = 0; is_device(candidate); ++candidate) {
    if (gpu_of(candidate).has_bus_id(text)) return answer(device, candidate);
  }
  return fail(CUDA_ERROR_INVALID_DEVICE);
}

CUresult cuDeviceTotalMem_v2(size_t* bytes, CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  return answer(bytes, gpu_of(device).memory);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  REQUIRE(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX, INVALID_VALUE);
  return answer(value, attribute_of(gpu_of(device), attribute));
}

CUresult cuDeviceComputeCapability(int* major, int* minor, CUdevice device) {
  TRY(cuDeviceGetAttribute(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  return cuDeviceGetAttribute(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
}

CUresult cuDeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
  ENTER(kInit);
  REQUIRE(is_device(device) && is_device(peer), INVALID_DEVICE);
  return answer(possible, can_be_peers(gpu_of(device), gpu_of(peer)));
}

CUresult cuProfilerStart() { return initialisation_status(); }
CUresult cuProfilerStop() { return initialisation_status(); }

}  // extern "C"
}  // namespace sim
