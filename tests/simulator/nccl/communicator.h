// What the parts of the stand-in NCCL share.
#pragma once

#include <nccl.h>

#include <cstring>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "common/back_door.h"
#include "nccl/fabric.h"

namespace sim {

constexpr size_t kBufferSize = size_t{16} << 20;  // Of the GPU memory that NCCL takes for each communicator.

// Device memory from the virtual-memory API, which NCCL uses for its own buffers.
struct Mapping {
  CUdeviceptr address = 0;
  size_t size = 0;
};

}  // namespace sim

struct ncclComm : std::enable_shared_from_this<ncclComm> {
  uint64_t identity = 0;
  int rank = 0;
  int size = 0;
  int device = 0;
  bool blocking = true;
  sim::Fabric fabric;

  std::atomic<ncclResult_t> async_error = ncclSuccess;
  std::atomic<int> background_jobs = 0;
  std::atomic<bool> aborted = false;
  std::atomic<bool> revoked = false;
  std::atomic<int> interruptions = 0;  // Each ends the kernels and waits that are under way.
  bool finalized = false;
  bool ended = false;  // Destroyed or aborted, though perhaps not yet freed.
  bool suspended = false;
  std::shared_ptr<char> graph_token = std::make_shared<char>();
  uint64_t shrinks = 0;
  uint64_t growths = 0;
  int kernels_started = 0;
  int reductions_created = 0;
  std::set<int> custom_reductions;

  sim::Mapping own_buffer;
  sim::Mapping peer_buffer;
  cudaEvent_t last_launch = nullptr;
  cudaStream_t proxy_stream = nullptr;
  cudaEvent_t proxy_event = nullptr;
  std::atomic<int> launches = 0;
  std::thread proxy;
};

namespace sim {

using Communicator = std::shared_ptr<ncclComm>;

enum class Kind {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kAlltoAll,
  kGather,
  kScatter,
  kSend,
  kRecv,
  kSignal,
  kWaitSignal
};

struct Operation {
  Kind kind = Kind::kAllReduce;
  const void* input = nullptr;
  void* output = nullptr;
  size_t count = 0;
  ncclDataType_t type = ncclInt8;
  ncclRedOp_t reduction = ncclSum;
  int root = 0;  // Or the peer.
  cudaStream_t stream = nullptr;

  bool is_point_to_point() const { return kind == Kind::kSend || kind == Kind::kRecv; }
  bool reduces() const { return kind <= Kind::kReduceScatter; }
  size_t bytes() const;
  std::string name() const;  // As NCCL's messages give it.
};

// errors.cpp. Returns the error, keeping the text for ncclGetLastError.
ncclResult_t complain(ncclResult_t error, const std::string& text);
ncclResult_t from_cuda(cudaError_t result);
ncclResult_t from_cuda(CUresult result);
ncclResult_t check_pointer(const void* pointer, const std::string& call, const char* name);
ncclResult_t raise_planted_error(const ncclComm& comm, int result);

// communicators.cpp: which ones exist, and in what state.
Communicator new_communicator(uint64_t identity, int rank, int size, int device, bool blocking);
Communicator find_communicator(ncclComm_t handle);
// Returns all of this process's ranks in the communicator if this was the last of them to end, and otherwise none.
std::vector<Communicator> mark_ended(const Communicator& comm);
void forget_communicator(ncclComm_t handle);
ncclResult_t check_exists(ncclComm_t comm, const std::string& call);
ncclResult_t check_ready(ncclComm_t comm, const std::string& call);

// meetings.cpp: the host's waits for other ranks. They fail if the communicator is aborted or revoked meanwhile.
void sleep_until(const std::function<bool()>& condition);
ncclResult_t wait_until_all_reach(const ncclComm& comm, std::atomic<uint64_t> Member::*counter, uint64_t value);
ncclResult_t meet_all_ranks(const ncclComm& comm);
// In two steps, because one thread may speak for several ranks.
void offer_connections(const ncclComm& comm, const std::vector<Operation>& operations);
ncclResult_t wait_for_connections(const ncclComm& comm, const std::vector<Operation>& operations);

// teardown.cpp
void interrupt(ncclComm& comm);
void wait_for_launches(const ncclComm& comm);

// groups.cpp
void begin_group();
ncclResult_t end_group(bool discard = false);
// Outside a group, these two run at once.
ncclResult_t submit_setup(Communicator comm, std::function<ncclResult_t()> job);
ncclResult_t submit_operation(ncclComm_t comm, const Operation& operation);
ncclResult_t fail_group(ncclResult_t error);

// device.cpp: all that NCCL asks of CUDA.
const BackDoor& back_door();
ncclResult_t acquire_resources(ncclComm& comm);
ncclResult_t import_peer_buffer(ncclComm& comm);
void release_resources(ncclComm& comm);
ncclResult_t launch(const Communicator& comm, const std::vector<Operation>& operations);

// kernel.cpp: what the GPU would do.
KernelBody make_kernel_body(const Communicator& comm, std::vector<Operation> operations, bool captured);

// reductions.cpp. Combines equally long parts, one from each rank.
void reduce(const Operation& operation, const std::vector<std::vector<char>>& parts, char* output);
bool can_reduce(const Operation& operation);

}  // namespace sim

#define TRY(expression)                                              \
  do {                                                               \
    if (const ncclResult_t failure_ = (expression)) return failure_; \
  } while (false)

#define TRY_CUDA(expression) TRY(sim::from_cuda(expression))

#define REQUIRE(condition, error, text)                        \
  do {                                                         \
    if (!(condition)) return sim::complain(nccl##error, text); \
  } while (false)
