// cuGetProcAddress, and the back door for the other stand-ins.
#include <algorithm>
#include <span>
#include <string_view>

#include "driver/launch.h"
#include "driver/memory.h"
#include "driver/profiler.h"

#undef cuGetProcAddress

namespace sim {

struct EntryPoint {
  const char* name;
  int version;
  int per_thread;
  void* address;
};

// Generated from cudaTypedefs.h; sorted by name, then legacy before per-thread, then version.
extern "C" const EntryPoint sim_entry_points[];
extern "C" const size_t sim_entry_point_count;

namespace {

void* find_entry_point(const char* name, int version, bool per_thread, CUdriverProcAddressQueryResult& status) {
  const auto name_of = [](const EntryPoint& entry) { return std::string_view(entry.name); };
  const std::span entries(sim_entry_points, sim_entry_point_count);
  const auto* entry = entries.data() + (std::ranges::lower_bound(entries, name, {}, name_of) - entries.begin());
  void* address = nullptr;
  status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (; entry != entries.data() + entries.size() && name_of(*entry) == name; ++entry) {
    if (entry->version > machine().driver_version || (entry->per_thread && !per_thread)) continue;
    status = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    if (entry->version <= version) address = entry->address;
  }
  if (address) status = CU_GET_PROC_ADDRESS_SUCCESS;
  return address;
}

void* resolve_unseen(const char* name, int version, bool per_thread) {
  CUdriverProcAddressQueryResult ignored{};
  return find_entry_point(name, version, per_thread, ignored);
}

}  // namespace

extern "C" {

CUresult cuGetProcAddress_v2(const char* name, void** address, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  if (!name || !address || flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) return CUDA_ERROR_INVALID_VALUE;
  CUdriverProcAddressQueryResult found{};
  *address = find_entry_point(name, version, flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, found);
  store(status, found);
  return CUDA_SUCCESS;
}

// The first form has no status to explain a null answer with.
CUresult cuGetProcAddress(const char* name, void** address, int version, cuuint64_t flags) {
  TRY(cuGetProcAddress_v2(name, address, version, flags, nullptr));
  return *address ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

extern const BackDoor simulatedDriverBackDoor;
const BackDoor simulatedDriverBackDoor = {resolve_unseen, set_next_kernel_body, reach_from_running_work, set_profiler,
                                          [](CUcontext context) { return context->device; }};

}  // extern "C"
}  // namespace sim
