// Stopping and ending communicators. None of these calls waits for another process, but all wait for the GPU.
#include <cstdio>

#include "nccl/communicator.h"

namespace sim {
namespace {

ncclResult_t wait_until_unused(const ncclComm& comm) {
  wait_for_launches(comm);
  sleep_until([&] { return comm.graph_token.use_count() == 1; });
  return ncclSuccess;
}

// Of several ranks in one process, the last to end does the waiting and the freeing for all.
ncclResult_t end_communicator(const Communicator& last) {
  const std::vector<Communicator> ranks = mark_ended(last);
  for (const Communicator& comm : ranks) {
    if (!comm->finalized) wait_until_unused(*comm);
  }
  for (const Communicator& comm : ranks) {
    comm->aborted = true;
    release_resources(*comm);
    forget_communicator(comm.get());
  }
  return ncclSuccess;
}

ncclResult_t check_not_ended(ncclComm_t handle, Communicator& comm) {
  comm = find_communicator(handle);
  if (comm && !comm->ended) return ncclSuccess;
  char text[64];
  std::snprintf(text, sizeof text, "comm %p has already been destroyed", static_cast<void*>(handle));
  return complain(ncclInvalidArgument, text);
}

}  // namespace

// Even an aborted kernel has to get its turn, so this hangs behind any other kernel that never ends.
void wait_for_launches(const ncclComm& comm) {
  if (!comm.last_launch) return;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  cudaEventSynchronize(comm.last_launch);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

void interrupt(ncclComm& comm) {
  // Repeated, because a job in the background may be just about to begin its wait.
  sleep_until([&] {
    const bool idle = comm.background_jobs == 0;
    ++comm.interruptions;
    return idle;
  });
}

extern "C" {

ncclResult_t ncclCommRevoke(ncclComm_t handle, int flags) {
  if (!handle) return ncclSuccess;
  const Communicator comm = find_communicator(handle);
  if (!comm || flags != 0 || comm->ended || comm->finalized) return ncclInvalidArgument;
  comm->revoked = true;
  comm->finalized = true;
  interrupt(*comm);
  comm->async_error = ncclSuccess;
  return submit_setup(comm, [comm] {
    wait_for_launches(*comm);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  TRY(check_ready(comm, "CommFinalize"));
  if (comm->finalized) return ncclInvalidArgument;
  comm->finalized = true;
  return submit_setup(comm->shared_from_this(), [comm] { return wait_until_unused(*comm); });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  Communicator comm;
  TRY(check_not_ended(handle, comm));
  TRY(check_ready(handle, "CommDestroy"));
  return end_communicator(comm);
}

// It may also come from another thread, to rescue an ncclCommDestroy that waits for a kernel.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  if (!handle) return ncclSuccess;
  if (const Communicator known = find_communicator(handle)) known->aborted = true;
  Communicator comm;
  TRY(check_not_ended(handle, comm));
  interrupt(*comm);
  return end_communicator(comm);
}

}  // extern "C"
}  // namespace sim
