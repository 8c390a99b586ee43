// The communicators of this process, and questions about them.
#include <map>
#include <mutex>

#include "nccl/communicator.h"

namespace sim {
namespace {

// Never destroyed: programs end communicators from exit handlers.
auto& communicators_lock = *new std::mutex;
auto& communicators = *new std::map<ncclComm_t, Communicator>;

ncclResult_t query(ncclComm_t comm, const char* call, int ncclComm::*field, int* value, const char* name) {
  TRY(check_pointer(value, call, name));
  TRY(check_ready(comm, call));
  *value = comm->*field;
  return ncclSuccess;
}

}  // namespace

Communicator new_communicator(uint64_t identity, int rank, int size, int device, bool blocking) {
  auto comm = std::make_shared<ncclComm>();
  comm->identity = identity;
  comm->rank = rank;
  comm->size = size;
  comm->device = device;
  comm->blocking = blocking;
  const std::lock_guard hold(communicators_lock);
  return communicators[comm.get()] = comm;
}

Communicator find_communicator(ncclComm_t handle) {
  const std::lock_guard hold(communicators_lock);
  const auto found = communicators.find(handle);
  return found == communicators.end() ? nullptr : found->second;
}

std::vector<Communicator> mark_ended(const Communicator& comm) {
  const std::lock_guard hold(communicators_lock);
  comm->ended = true;
  std::vector<Communicator> ranks{comm};
  for (const auto& [handle, other] : communicators) {
    if (other->identity != comm->identity || other->rank == comm->rank) continue;
    if (!other->ended) return {};
    ranks.push_back(other);
  }
  return ranks;
}

void forget_communicator(ncclComm_t handle) {
  const std::lock_guard hold(communicators_lock);
  communicators.erase(handle);
}

ncclResult_t check_exists(ncclComm_t comm, const std::string& call) {
  TRY(check_pointer(comm, call, "comm"));
  REQUIRE(find_communicator(comm), InvalidArgument, "Error: corrupted comm object detected");
  return ncclSuccess;
}

ncclResult_t check_ready(ncclComm_t comm, const std::string& call) {
  TRY(check_exists(comm, call));
  ncclResult_t state = ncclSuccess;
  TRY(ncclCommGetAsyncError(comm, &state));
  REQUIRE(state != ncclInProgress, InvalidArgument,
          "Attempt to use communicator before the previous operation returned ncclSuccess");
  return state;
}

extern "C" {

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Communicator known = find_communicator(comm);  // Another thread may be ending it.
  if (!known) return check_exists(comm, "ncclGetAsyncError");
  TRY(check_pointer(state, "ncclGetAsyncError", "asyncError"));
  *state = known->background_jobs > 0 ? ncclInProgress : known->async_error.load();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return query(comm, "CommCount", &ncclComm::size, size, "count");
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return query(comm, "CommUserRank", &ncclComm::rank, rank, "rank");
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return query(comm, "CommCuDevice", &ncclComm::device, device, "devid");
}

}  // extern "C"
}  // namespace sim
