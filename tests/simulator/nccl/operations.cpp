// The collectives, sends and receives as the host sees them: argument checks, then into the open group.
#include "nccl/communicator.h"

namespace sim {
namespace {

ncclResult_t check(ncclComm_t comm, const Operation& operation) {
  TRY(check_ready(comm));
  REQUIRE(!comm->revoked && !comm->finalized, InvalidUsage, "communicator was revoked or finalized");
  REQUIRE(operation.root >= 0 && operation.root < comm->size, InvalidArgument,
          "invalid root " + std::to_string(operation.root) + " (root should be in the 0.." +
              std::to_string(comm->size) + " range)");
  REQUIRE(operation.type < ncclNumTypes, InvalidArgument, "invalid type " + std::to_string(operation.type));
  REQUIRE(operation.reduction < ncclNumOps || comm->custom_reductions.contains(operation.reduction), InvalidArgument,
          "reduction operation " + std::to_string(operation.reduction) + " unknown to this communicator");
  return ncclSuccess;
}

ncclResult_t enqueue(ncclComm_t comm, const Operation& operation) {
  TRY(fail_group(check(comm, operation)));
  if (operation.count == 0 && !operation.is_point_to_point()) return ncclSuccess;
  return submit_operation(comm, operation);
}

}  // namespace

size_t Operation::bytes() const {
  constexpr size_t kSizes[ncclNumTypes] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return count * kSizes[type];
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

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* reduction, void* scalar, ncclDataType_t, ncclScalarResidence_t,
                                      ncclComm_t comm) {
  TRY(check_ready(comm));
  REQUIRE(reduction && scalar, InvalidArgument, "ncclRedOpCreatePreMulSum : argument is NULL");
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

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t, void** handle) {
  TRY(check_ready(comm));
  REQUIRE(handle, InvalidArgument, "ncclCommRegister : handle argument is NULL");
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void*) {
  REQUIRE(comm, InvalidArgument, "ncclCommDeregister : comm argument is NULL");
  return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t size, ncclWindow_t* window, int) {
  return ncclCommRegister(comm, buffer, size, reinterpret_cast<void**>(window));
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) { return ncclCommDeregister(comm, window); }

}  // extern "C"
}  // namespace sim
