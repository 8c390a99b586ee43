// Creating, querying and ending communicators.
#include <sys/random.h>

#include <cstdlib>
#include <map>
#include <mutex>

#include "common/machine.h"
#include "nccl/communicator.h"

namespace sim {
namespace {

enum SetupStage { kIntroduced = 1, kConnected = 2 };

// Never destroyed: programs end communicators from exit handlers.
auto& communicators_lock = *new std::mutex;
auto& communicators = *new std::map<ncclComm_t, Communicator>;

Communicator find_communicator(ncclComm_t handle) {
  const std::lock_guard hold(communicators_lock);
  const auto found = communicators.find(handle);
  return found == communicators.end() ? nullptr : found->second;
}

uint64_t mix(uint64_t hash, uint64_t value) { return ((hash << 23 | hash >> 41) ^ value) * 0x9e3779b97f4a7c15 + 1; }

uint64_t identity_of(const ncclUniqueId& id) {
  uint64_t hash = 0;
  for (const char byte : id.internal) hash = mix(hash, byte);
  return hash;
}

bool wants_blocking(const ncclConfig_t* config, bool otherwise) {
  if (const char* forced = std::getenv("NCCL_COMM_BLOCKING")) return std::atoi(forced) != 0;
  return config && config->blocking != NCCL_CONFIG_UNDEF_INT ? config->blocking != 0 : otherwise;
}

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

ncclResult_t reach_stage(const ncclComm& comm, SetupStage stage) {
  comm.fabric.member(comm.rank).setup_stage = stage;
  return wait_until_all_reach(comm, &Member::setup_stage, stage);
}

ncclResult_t check_for_shared_gpus(const ncclComm& comm) {
  // Every rank fails, and names itself if it is one of the two.
  for (int step = 0; step < comm.size; ++step) {
    const int one = (comm.rank + step) % comm.size;
    for (int other = 0; other < comm.size; ++other) {
      if (one == other || comm.fabric.member(one).gpu_uuid != comm.fabric.member(other).gpu_uuid) continue;
      int bus = 0;
      cudaDeviceGetAttribute(&bus, cudaDevAttrPciBusId, comm.device);
      char text[128];
      std::snprintf(text, sizeof text, "Duplicate GPU detected : rank %d and rank %d both on CUDA device %x", one,
                    other, bus << 12);
      return complain(ncclInvalidUsage, text);
    }
  }
  return ncclSuccess;
}

ncclResult_t join(ncclComm& comm) {
  for (const NcclFault& fault : machine().nccl_faults) {
    if (fault.rank == comm.rank && fault.nth == 0) return raise_network_error(comm, fault.remote);
  }
  const std::string folder = machine().state_folder.empty() ? P_tmpdir : machine().state_folder;
  const std::string path = folder + "/nccl-" + std::to_string(comm.identity);
  REQUIRE(comm.fabric.open(path, comm.size), SystemError, "Error while creating shared memory segment " + path);
  REQUIRE(comm.fabric.agree_on_size(), InvalidUsage, "Bootstrap Root : mismatch in rank count from procs");
  Member& self = comm.fabric.member(comm.rank);
  REQUIRE(self.claimed++ == 0, InvalidUsage,
          "Bootstrap Root : rank " + std::to_string(comm.rank) + " has already checked in");
  self.pid = getpid();
  self.node = machine().node;
  TRY(acquire_resources(comm));
  TRY(reach_stage(comm, kIntroduced));
  // Everyone has it mapped now. Without a name it cannot outlive them, and the same id can be used again.
  if (comm.rank == 0) unlink(path.c_str());
  const ncclResult_t imported = import_peer_buffer(comm);
  TRY(reach_stage(comm, kConnected));
  TRY(check_for_shared_gpus(comm));
  return imported;
}

ncclResult_t init_rank(ncclComm_t* handle, int size, const ncclUniqueId& id, int rank, const ncclConfig_t* config) {
  REQUIRE(handle, InvalidArgument, "CommInitRank : newcomm argument is NULL");
  *handle = nullptr;
  REQUIRE(size >= 1 && size <= Fabric::kMaxRanks && rank >= 0 && rank < size, InvalidArgument,
          "Invalid rank requested : " + std::to_string(rank) + "/" + std::to_string(size));
  REQUIRE(!config || config->magic == 0xcafebeef, InvalidArgument,
          "ncclConfig_t argument not initialized via NCCL_CONFIG_INITIALIZER");
  int device = 0;
  TRY_CUDA(cudaGetDevice(&device));
  TRY_CUDA(cudaFree(nullptr));
  const Communicator comm = new_communicator(identity_of(id), rank, size, device, wants_blocking(config, true));
  *handle = comm.get();
  const ncclResult_t result = submit_setup(comm, [comm] { return join(*comm); });
  if (result != ncclSuccess && result != ncclInProgress) *handle = nullptr;
  return result;
}

// The parent's ranks are given in their new order. The handle is stored only on completion.
ncclResult_t join_child(const ncclComm& parent, uint64_t identity, const std::vector<int>& ranks, bool blocking,
                        ncclComm_t* handle) {
  const auto rank = static_cast<int>(std::ranges::find(ranks, parent.rank) - ranks.begin());
  const Communicator child = new_communicator(identity, rank, static_cast<int>(ranks.size()), parent.device, blocking);
  TRY(join(*child));
  *handle = child.get();
  return ncclSuccess;
}

ncclResult_t split_off(const ncclComm& parent, SplitChoice choice, bool blocking, ncclComm_t* handle) {
  Member& self = parent.fabric.member(parent.rank);
  const uint64_t round = self.splits;
  self.split_choices[round % 2] = choice;
  ++self.splits;
  TRY(wait_until_all_reach(parent, &Member::splits, round + 1));
  if (choice.color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  const auto choice_of = [&](int rank) { return parent.fabric.member(rank).split_choices[round % 2]; };
  std::vector<int> ranks;
  for (int rank = 0; rank < parent.size; ++rank) {
    if (choice_of(rank).color == choice.color) ranks.push_back(rank);
  }
  std::ranges::sort(ranks, {}, [&](int rank) { return std::pair(choice_of(rank).key, rank); });
  return join_child(parent, mix(mix(parent.identity, round), choice.color), ranks, blocking, handle);
}

void wait_for_launches(const ncclComm& comm) {
  if (comm.last_launch) cudaEventSynchronize(comm.last_launch);
}

ncclResult_t end_communicator(ncclComm_t handle, bool abort) {
  if (!handle) return ncclSuccess;
  const Communicator comm = find_communicator(handle);
  REQUIRE(comm, InvalidArgument, "comm has already been destroyed");
  if (abort) comm->aborted = true;
  while (comm->background_jobs > 0) usleep(200);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (!abort) wait_for_launches(*comm);
  comm->aborted = true;
  release_resources(*comm);
  cudaThreadExchangeStreamCaptureMode(&mode);
  const std::lock_guard hold(communicators_lock);
  communicators.erase(handle);
  return ncclSuccess;
}

ncclResult_t query(ncclComm_t comm, int ncclComm::*field, int* value) {
  TRY(check_ready(comm));
  REQUIRE(value, InvalidArgument, "output argument is NULL");
  *value = comm->*field;
  return ncclSuccess;
}

}  // namespace

ncclResult_t check_ready(ncclComm_t comm) {
  REQUIRE(find_communicator(comm), InvalidArgument, "comm argument is NULL or has been destroyed");
  ncclResult_t state = ncclSuccess;
  TRY(ncclCommGetAsyncError(comm, &state));
  REQUIRE(state != ncclInProgress, InvalidArgument,
          "Attempt to use communicator before the previous operation returned ncclSuccess");
  return state;
}

ncclResult_t wait_until_all_reach(const ncclComm& comm, std::atomic<uint64_t> Member::*counter, uint64_t value) {
  while (!comm.fabric.all_reached(counter, value)) {
    if (comm.aborted) return ncclInternalError;
    usleep(500);
  }
  return ncclSuccess;
}

ncclResult_t raise_network_error(const ncclComm& comm, bool remote) {
  const std::string peer = "127.0.0.1<" + std::to_string(40000 + (comm.rank + 1) % comm.size) + ">";
  if (remote) return complain(ncclRemoteError, "socketProgress: Connection closed by remote peer " + peer);
  return complain(ncclSystemError, "socketStartConnect: Connect to " + peer + " failed : No route to host");
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  REQUIRE(id, InvalidArgument, "GetUniqueId : out argument is NULL");
  *id = {};
  if (const char* fixed = std::getenv("NCCL_COMM_ID")) {
    std::snprintf(id->internal, sizeof id->internal, "%s", fixed);
    return ncclSuccess;
  }
  REQUIRE(getrandom(id->internal, 16, 0) == 16, SystemError, "getrandom failed");
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return init_rank(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  return init_rank(comm, size, id, rank, config);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int id_count, ncclUniqueId* ids,
                                      ncclConfig_t* config) {
  REQUIRE(ids && id_count >= 1 && id_count <= size, InvalidArgument, "improper usage of ncclCommInitRank: bad nId");
  return init_rank(comm, size, ids[0], rank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices) {
  REQUIRE(comms && size >= 0, InvalidArgument, "Invalid device count requested : " + std::to_string(size));
  int original = 0;
  int visible = 0;
  TRY_CUDA(cudaGetDevice(&original));
  TRY_CUDA(cudaGetDeviceCount(&visible));
  std::set<int> distinct;
  for (int rank = 0; rank < size; ++rank) {
    const int device = devices ? devices[rank] : rank;
    REQUIRE(device >= 0 && device < visible, InvalidArgument, "Invalid device " + std::to_string(device));
    REQUIRE(distinct.insert(device).second, InvalidUsage, "Duplicate GPU detected in the device list");
  }
  ncclUniqueId id;
  TRY(ncclGetUniqueId(&id));
  begin_group();
  for (int rank = 0; rank < size; ++rank) {
    fail_group(from_cuda(cudaSetDevice(devices ? devices[rank] : rank)));
    fail_group(init_rank(&comms[rank], size, id, rank, nullptr));
  }
  cudaSetDevice(original);
  return end_group();
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
  TRY(check_ready(comm));
  REQUIRE(child, InvalidArgument, "CommSplit : newcomm argument is NULL");
  *child = nullptr;
  const bool blocking = wants_blocking(config, comm->blocking);
  return submit_setup(comm->shared_from_this(), [=] { return split_off(*comm, {color, key}, blocking, child); });
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int excluded_count, ncclComm_t* child, ncclConfig_t* config,
                            int flags) {
  REQUIRE(find_communicator(comm) && child && excluded && excluded_count > 0, InvalidArgument,
          "CommShrink : invalid argument");
  *child = nullptr;
  std::vector<int> ranks;
  uint64_t identity = mix(~comm->identity, comm->shrinks);
  for (int rank = 0; rank < comm->size; ++rank) {
    if (std::count(excluded, excluded + excluded_count, rank)) continue;
    ranks.push_back(rank);
    identity = mix(identity, rank);
  }
  REQUIRE(std::ranges::count(ranks, comm->rank), InvalidArgument, "CommShrink : called by an excluded rank");
  ++comm->shrinks;
  if (flags & NCCL_SHRINK_ABORT) comm->revoked = true;
  const bool blocking = wants_blocking(config, comm->blocking);
  return submit_setup(comm->shared_from_this(), [=] { return join_child(*comm, identity, ranks, blocking, child); });
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
  REQUIRE(find_communicator(comm) && flags == 0, InvalidArgument, "CommRevoke : invalid argument");
  comm->revoked = true;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  TRY(check_ready(comm));
  REQUIRE(!comm->finalized, InvalidArgument, "comm has already been finalized");
  comm->finalized = true;
  return submit_setup(comm->shared_from_this(), [comm] {
    wait_for_launches(*comm);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return end_communicator(comm, false); }

ncclResult_t ncclCommAbort(ncclComm_t comm) { return end_communicator(comm, true); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Communicator known = find_communicator(comm);
  REQUIRE(known && state, InvalidArgument, "ncclGetAsyncError : invalid argument");
  *state = known->background_jobs > 0 ? ncclInProgress : known->async_error.load();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return query(comm, &ncclComm::size, size); }

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return query(comm, &ncclComm::rank, rank); }

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) { return query(comm, &ncclComm::device, device); }

}  // extern "C"
}  // namespace sim
