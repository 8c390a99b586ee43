// Recorders for the ways to wait for other ranks that are neither a collective nor a transfer.
#pragma once

#include "shim/nccl/communicators.hpp"

namespace gputrace::shim {

// ncclCommGetAsyncError: how a job waits for a non-blocking communicator, and how a watchdog learns of errors.
struct AsyncError {
  ncclComm_t handle;
  const ncclResult_t* out;
  bool wanted(int result) const;
  void leave(Call& call) const;
};

// NCCL_SUSPEND_MEM. Without it, ncclCommSuspend does nothing.
inline constexpr int kSuspendMemory = 1;

struct MeetMembers {
  ncclComm_t handle;
  bool meets = true;
  Communicator* communicator = nullptr;
  void enter(Call& call);
  void leave(Call& call) const;
};

struct AwaitSignal {
  int count;
  const ncclWaitSignalDesc_t* signals;
  ncclComm_t handle;
  Word stream;
  void enter(Call& call) const;
};

}  // namespace gputrace::shim
