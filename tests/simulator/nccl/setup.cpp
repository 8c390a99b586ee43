// Creating communicators.
#include <sys/random.h>

#include <cerrno>
#include <cstdlib>

#include "common/machine.h"
#include "nccl/communicator.h"

namespace sim {
namespace {

enum SetupStage { kIntroduced = 1, kConnected = 2 };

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
  if (!machine().nccl_warning.empty()) complain(ncclSuccess, machine().nccl_warning);
  for (const NcclFault& fault : machine().nccl_faults) {
    if (fault.rank == comm.rank && fault.nth == 0) return raise_planted_error(comm, fault.result);
  }
  const std::string folder = machine().state_folder.empty() ? P_tmpdir : machine().state_folder;
  const std::string path = folder + "/nccl-" + std::to_string(comm.identity);
  if (!comm.fabric.open(path, comm.size)) {
    const int error = errno;
    return complain(ncclSystemError, "Error while creating shared memory segment " + path + " (size " +
                                         std::to_string(comm.fabric.bytes()) + "), error: " + std::strerror(error) +
                                         " (" + std::to_string(error) + ")");
  }
  const int agreed_size = comm.fabric.agree_on_size();
  REQUIRE(agreed_size == comm.size, InvalidUsage,
          "Bootstrap Root : mismatch in info from procs, nranks " + std::to_string(agreed_size) + " vs " +
              std::to_string(comm.size) + ", nroots 1 vs 1, iroot 0 vs 0");
  Member& self = comm.fabric.member(comm.rank);
  REQUIRE(self.claimed++ == 0, InvalidUsage,
          "Bootstrap Root : rank " + std::to_string(comm.rank) + " of " + std::to_string(comm.size) +
              " ranks has already checked in");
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
  TRY(check_pointer(handle, "CommInitRank", "newcomm"));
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

// Every rank of the parent can work it out, which stands in for the root's telling them.
ncclUniqueId next_growth_id(const ncclComm& parent) {
  const uint64_t words[] = {parent.identity, parent.growths + 1};
  ncclUniqueId id{};
  std::memcpy(id.internal, words, sizeof words);
  return id;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  TRY(check_pointer(id, "GetUniqueId", "out"));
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
  REQUIRE(ids && id_count >= 1 && id_count <= size, InvalidArgument,
          "improper usage of ncclCommInitRank: nId = " + std::to_string(id_count) + ", nranks=" + std::to_string(size));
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
    REQUIRE(device >= 0 && device < visible, InvalidArgument,
            "Invalid device " + std::to_string(device) + " (totalnDev=" + std::to_string(visible) + ")");
    if (!distinct.insert(device).second) return ncclInvalidUsage;  // NCCL has no message for this.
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
  TRY(check_ready(comm, "ncclCommSplit"));
  TRY(check_pointer(child, "ncclCommSplit", "newcomm"));
  *child = nullptr;
  const bool blocking = wants_blocking(config, comm->blocking);
  return submit_setup(comm->shared_from_this(), [=] { return split_off(*comm, {color, key}, blocking, child); });
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int excluded_count, ncclComm_t* child, ncclConfig_t* config,
                            int flags) {
  TRY(check_exists(comm, __func__));
  TRY(check_pointer(child, __func__, "newcomm"));
  TRY(check_pointer(excluded, __func__, "excludeRanksList"));
  if (excluded_count <= 0) return ncclInvalidArgument;
  *child = nullptr;
  std::vector<int> ranks;
  uint64_t identity = mix(~comm->identity, comm->shrinks);
  for (int rank = 0; rank < comm->size; ++rank) {
    if (std::count(excluded, excluded + excluded_count, rank)) continue;
    ranks.push_back(rank);
    identity = mix(identity, rank);
  }
  if (std::ranges::count(ranks, comm->rank) == 0) return ncclInvalidArgument;
  ++comm->shrinks;
  if (flags & NCCL_SHRINK_ABORT) {
    interrupt(*comm);
    wait_for_launches(*comm);
  }
  const bool blocking = wants_blocking(config, comm->blocking);
  return submit_setup(comm->shared_from_this(), [=] { return join_child(*comm, identity, ranks, blocking, child); });
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* id) {
  TRY(check_ready(comm, __func__));
  TRY(check_pointer(id, "CommGetUniqueId", "uniqueId"));
  *id = next_growth_id(*comm);
  return ncclSuccess;
}

ncclResult_t ncclCommGrow(ncclComm_t parent, int size, const ncclUniqueId* id, int rank, ncclComm_t* handle,
                          ncclConfig_t* config) {
  if (!handle) return ncclInvalidArgument;
  if (!parent) {
    REQUIRE(id, InvalidArgument, "ncclCommGrow: new ranks must pass non-NULL uniqueId");
    return init_rank(handle, size, *id, rank, config);
  }
  TRY(check_ready(parent, __func__));
  REQUIRE(size > parent->size && size <= Fabric::kMaxRanks, InvalidArgument,
          "ncclCommGrow: total ranks " + std::to_string(size) + " is less than current ranks " +
              std::to_string(parent->size));
  REQUIRE(rank == -1, InvalidArgument, "ncclCommGrow: existing ranks must pass rank=-1, got " + std::to_string(rank));
  const Communicator grown = new_communicator(identity_of(next_growth_id(*parent)), parent->rank, size, parent->device,
                                              wants_blocking(config, parent->blocking));
  ++parent->growths;
  *handle = grown.get();
  return submit_setup(grown, [grown] { return join(*grown); });
}

}  // extern "C"
}  // namespace sim
