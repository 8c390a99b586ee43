// Registered buffers, windows and the other calls about a communicator's memory. Most are collective, on the host.
#include <cstdio>
#include <cstdlib>

#include "common/machine.h"
#include "nccl/communicator.h"

namespace sim {
namespace {

enum MemoryStatistic { kSuspendable, kIsSuspended, kPersistent, kTotal };
constexpr int kSuspendMemory = 1;

bool supports_windows() {
  const char* enabled = std::getenv("NCCL_WIN_ENABLE");
  return machine().peer_access && (!enabled || std::atoi(enabled) != 0);
}

ncclResult_t with_all_ranks(ncclComm_t comm, const std::function<void()>& then) {
  return submit_setup(comm->shared_from_this(), [=] {
    TRY(meet_all_ranks(*comm));
    then();
    return ncclSuccess;
  });
}

}  // namespace

extern "C" {

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t, void** handle) {
  TRY(check_exists(comm, "ncclCommRegister"));
  TRY(check_pointer(handle, "ncclCommRegister", "handle"));
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void*) { return check_exists(comm, "ncclCommRegister"); }

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t size, ncclWindow_t* window, int) {
  TRY(check_exists(comm, __func__));
  TRY(check_pointer(window, __func__, "win"));
  *window = nullptr;
  if (!buffer || size == 0) {
    char text[80];
    std::snprintf(text, sizeof text, "invalid pointer %p / size %zu", buffer, size);
    return complain(ncclInvalidArgument, text);
  }
  if (!supports_windows()) return ncclSuccess;
  TRY(fail_group(check_ready(comm, __func__)));
  return with_all_ranks(comm, [=] { *window = static_cast<ncclWindow_t>(buffer); });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t) { return check_exists(comm, __func__); }

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void** buffer) {
  TRY(check_exists(comm, __func__));
  TRY(check_pointer(buffer, __func__, "outUserPtr"));
  *buffer = window;
  return supports_windows() ? check_pointer(window, __func__, "win") : ncclSuccess;
}

// Only device code would read the result, so it is left as it is.
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, void* /*device_comm*/) {
  TRY(check_ready(comm, __func__));
  TRY(check_pointer(requirements, __func__, "reqs"));
  REQUIRE(supports_windows(), InvalidUsage, "Communicator does not support symmetric memory!");
  return with_all_ranks(comm, [] {});
}

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void* /*device_comm*/) { return check_exists(comm, __func__); }

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
  TRY(check_ready(comm, __func__));
  if (!(flags & kSuspendMemory)) return ncclSuccess;
  REQUIRE(!comm->suspended, InvalidUsage, "MemManager: Already suspended");
  return with_all_ranks(comm, [comm] { comm->suspended = true; });
}

ncclResult_t ncclCommResume(ncclComm_t comm) {
  TRY(check_ready(comm, __func__));
  REQUIRE(comm->suspended, InvalidUsage, "MemManager: Not in suspended state");
  return with_all_ranks(comm, [comm] { comm->suspended = false; });
}

// All of the stand-in's memory is of the kind that stays while it is suspended.
ncclResult_t ncclCommMemStats(ncclComm_t comm, int statistic, uint64_t* value) {
  TRY(check_ready(comm, __func__));
  if (!value || statistic < kSuspendable || statistic > kTotal) return ncclInvalidArgument;
  const uint64_t values[] = {0, comm->suspended, kBufferSize, kBufferSize};
  *value = values[statistic];
  return ncclSuccess;
}

}  // extern "C"
}  // namespace sim
