// The collectives, sends and receives as the host sees them: argument checks, then into the open group.
#include "nccl/communicator.h"

namespace sim {
namespace {

ncclResult_t check(ncclComm_t comm, const Operation& operation) {
  const std::string name = operation.name();
  TRY(check_exists(comm, name));
  REQUIRE(!comm->revoked, InvalidUsage, name + ": communicator was revoked");
  TRY(check_ready(comm, name));
  REQUIRE(operation.root >= 0 && operation.root < comm->size, InvalidArgument,
          name + " : invalid root " + std::to_string(operation.root) + " (root should be in the 0.." +
              std::to_string(comm->size) + " range)");
  REQUIRE(operation.type < ncclNumTypes, InvalidArgument, name + " : invalid type " + std::to_string(operation.type));
  REQUIRE(operation.reduction < ncclNumOps || comm->custom_reductions.contains(operation.reduction), InvalidArgument,
          name + " : reduction operation " + std::to_string(operation.reduction) + " unknown to this communicator");
  return ncclSuccess;
}

ncclResult_t enqueue(ncclComm_t comm, const Operation& operation) {
  TRY(fail_group(check(comm, operation)));
  if (operation.count == 0 && !operation.is_point_to_point()) return ncclSuccess;
  return submit_operation(comm, operation);
}

}  // namespace

// NCCL's ncclWaitSignalDesc_t, which is newer than the header that this is built with.
struct AwaitedSignals {
  int count;
  int peer;
  int index;
  int context;
};

size_t Operation::bytes() const {
  constexpr size_t kSizes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * kSizes[type];
}

std::string Operation::name() const {
  constexpr const char* kNames[] = {"AllReduce", "Reduce",  "ReduceScatter", "Broadcast", "AllGather", "AlltoAll",
                                    "Gather",    "Scatter", "Send",          "Recv",      "Signal",    "WaitSignal"};
  return kNames[static_cast<int>(kind)];
}

extern "C" {

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, {Kind::kAllReduce, input, output, count, type, reduction, 0, stream});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, {Kind::kReduce, input, output, count, type, reduction, root, stream});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, {Kind::kReduceScatter, input, output, count, type, reduction, 0, stream});
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, {Kind::kBroadcast, input, output, count, type, ncclSum, root, stream});
}

// Through the PLT, as in NCCL itself: an interposer sees both calls.
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return enqueue(comm, {Kind::kAllGather, input, output, count, type, ncclSum, 0, stream});
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  return enqueue(comm, {Kind::kAlltoAll, input, output, count, type, ncclSum, 0, stream});
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  return enqueue(comm, {Kind::kGather, input, output, count, type, ncclSum, root, stream});
}

ncclResult_t ncclScatter(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                         cudaStream_t stream) {
  return enqueue(comm, {Kind::kScatter, input, output, count, type, ncclSum, root, stream});
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return enqueue(comm, {Kind::kSend, input, nullptr, count, type, ncclSum, peer, stream});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, {Kind::kRecv, nullptr, output, count, type, ncclSum, peer, stream});
}

// The configuration of one collective only tunes how NCCL carries it out.
ncclResult_t ncclAllReduceConfig(const void* input, void* output, size_t count, ncclDataType_t type,
                                 ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream, const void*) {
  return enqueue(comm, {Kind::kAllReduce, input, output, count, type, reduction, 0, stream});
}

ncclResult_t ncclReduceConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                              int root, ncclComm_t comm, cudaStream_t stream, const void*) {
  return enqueue(comm, {Kind::kReduce, input, output, count, type, reduction, root, stream});
}

ncclResult_t ncclReduceScatterConfig(const void* input, void* output, size_t count, ncclDataType_t type,
                                     ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream, const void*) {
  return enqueue(comm, {Kind::kReduceScatter, input, output, count, type, reduction, 0, stream});
}

ncclResult_t ncclBroadcastConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, cudaStream_t stream, const void*) {
  return enqueue(comm, {Kind::kBroadcast, input, output, count, type, ncclSum, root, stream});
}

ncclResult_t ncclAllGatherConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 cudaStream_t stream, const void*) {
  return enqueue(comm, {Kind::kAllGather, input, output, count, type, ncclSum, 0, stream});
}

ncclResult_t ncclAlltoAllConfig(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm,
                                cudaStream_t stream, const void*) {
  return enqueue(comm, {Kind::kAlltoAll, input, output, count, type, ncclSum, 0, stream});
}

ncclResult_t ncclGatherConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                              ncclComm_t comm, cudaStream_t stream, const void*) {
  return enqueue(comm, {Kind::kGather, input, output, count, type, ncclSum, root, stream});
}

ncclResult_t ncclScatterConfig(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                               ncclComm_t comm, cudaStream_t stream, const void*) {
  return enqueue(comm, {Kind::kScatter, input, output, count, type, ncclSum, root, stream});
}

ncclResult_t ncclSignal(int peer, int, int, unsigned, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, {Kind::kSignal, nullptr, nullptr, 1, ncclInt8, ncclSum, peer, stream});
}

// The signal arrives; the data is not moved.
ncclResult_t ncclPutSignal(const void*, size_t, ncclDataType_t, int peer, ncclWindow_t, size_t, int, int, unsigned,
                           ncclComm_t comm, cudaStream_t stream) {
  return enqueue(comm, {Kind::kSignal, nullptr, nullptr, 1, ncclInt8, ncclSum, peer, stream});
}

ncclResult_t ncclWaitSignal(int count, const AwaitedSignals* awaited, ncclComm_t comm, cudaStream_t stream) {
  if (count <= 0 || !awaited) return ncclInvalidArgument;
  begin_group();
  for (int i = 0; i < count; ++i) {
    const auto signals = static_cast<size_t>(awaited[i].count);
    enqueue(comm, {Kind::kWaitSignal, nullptr, nullptr, signals, ncclInt8, ncclSum, awaited[i].peer, stream});
  }
  return end_group();
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* reduction, void* scalar, ncclDataType_t, ncclScalarResidence_t,
                                      ncclComm_t comm) {
  TRY(check_ready(comm, __func__));
  if (!reduction || !scalar) return ncclInvalidArgument;
  // The same operator has a different handle on every rank.
  const int handle = ncclNumOps + ((comm->rank + 1) << 20) + comm->reductions_created++ % (1 << 20);
  comm->custom_reductions.insert(handle);
  *reduction = static_cast<ncclRedOp_t>(handle);
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t reduction, ncclComm_t comm) {
  REQUIRE(comm && comm->custom_reductions.erase(reduction), InvalidArgument,
          "ncclRedOpDestroy : operator unknown to this communicator.");
  return ncclSuccess;
}

}  // extern "C"
}  // namespace sim
