// What the parts of the stand-in NCCL share.
#pragma once

#include <nccl.h>

#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "common/back_door.h"
#include "nccl/fabric.h"

namespace sim {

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
  bool finalized = false;
  uint64_t shrinks = 0;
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
  kRecv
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
};

// errors.cpp. Returns the error, keeping the text for ncclGetLastError.
ncclResult_t complain(ncclResult_t error, const std::string& text);
ncclResult_t from_cuda(int result);

// setup.cpp
ncclResult_t check_ready(ncclComm_t comm);
// For the host's waits on other ranks. Fails if the communicator is aborted meanwhile.
ncclResult_t wait_until_all_reach(const ncclComm& comm, std::atomic<uint64_t> Member::*counter, uint64_t value);
ncclResult_t raise_network_error(const ncclComm& comm, bool remote);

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
Work make_kernel_body(Communicator comm, std::vector<Operation> operations);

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
