// An NCCL of one rank, whose collectives launch nothing.
#include <nccl.h>

ncclResult_t ncclCommInitAll(ncclComm_t* communicators, int, const int*) {
  static int only_communicator;
  *communicators = reinterpret_cast<ncclComm_t>(&only_communicator);
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, cudaStream_t) {
  return ncclSuccess;
}
