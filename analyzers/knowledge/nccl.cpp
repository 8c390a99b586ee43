// NCCL, also as frameworks quote it.
#include "analyzers/knowledge/sign.hpp"

namespace gputrace {

std::span<const Sign> nccl_signs() {
  using enum Meaning;
  using enum Field;
  static constexpr Sign kSigns[] = {
      {kAboutGpuWork, kMessage, "nccl"},
      {kBetweenRanks, kMessage, "nccl"},
      {kConnectionLost, kMessage, "remote process"},
      {kConnectionLost, kMessage, "was aborted"},
      {kAboutNccl, kMessage, "nccl error"},
      {kAboutNccl, kMessage, "nccl hit async error"},
      {kAboutNccl, kType, "nccl warn"},
      {kAboutNccl, kMessage, "nccl operation", "failed"},
      {kAboutNccl, kMessage, "nccl", "last error:"},

      // Its warnings, as releases 2.18 to 2.32 word them.
      {kSegmentNotMade, kMessage, "while creating shared memory segment"},
      {kSegmentNotMade, kMessage, "failed to extend /dev/shm"},
      {kSegmentNotMade, kMessage, "failed to create shared memory file"},
      {kSegmentRemoved, kMessage, "unlink shared memory", "no such file"},
      {kSegmentNotAttached, kMessage, "while attaching to shared memory segment"},
      {kRegistrationRefused, kMessage, "call to ibv_", "cannot allocate memory"},
      {kGpuNotRegistered, kMessage, "call to ibv_reg_", "bad address"},
      {kNoInterface, kMessage, "no socket interface found"},
      {kNoInterface, kMessage, "net/socket : no interface found"},
      {kNoInterface, kMessage, "no ip interface found"},
      {kCannotConnect, kMessage, "socketstartconnect"},
      {kCannotConnect, kMessage, "socketpollconnect"},
      {kCannotConnect, kMessage, "connect", "exceeded error retry count"},
      {kConnectionRefused, kMessage, "connect", "connection refused"},
      {kConnectionRefused, kMessage, "connect: exceeded retries"},
      {kPeerClosed, kMessage, "connection closed by remote peer"},
      {kPeerClosed, kMessage, "socketprogressopt", "connection reset"},
      {kPeerClosed, kMessage, "socketprogressopt", "broken pipe"},
      {kBadCompletion, kMessage, "got completion from peer"},
      {kBadCompletion, kMessage, "got cqe with error"},
      {kRetriesExceeded, kMessage, "got completion from peer", "with error 12,"},
      {kRetriesExceeded, kMessage, "got completion from peer", "status=12 "},
      {kRetriesExceeded, kMessage, "got completion from peer", "(12) opcode"},
      {kLocalProtection, kMessage, "got completion from peer", "with error 4,"},
      {kLocalProtection, kMessage, "got completion from peer", "status=4 "},
      {kLocalProtection, kMessage, "got completion from peer", "(4) opcode"},
      {kFlushed, kMessage, "got completion from peer", "with error 5,"},
      {kFlushed, kMessage, "got completion from peer", "status=5 "},
      {kFlushed, kMessage, "got completion from peer", "(5) opcode"},
      {kAdapterEvent, kMessage, "net/ib", "async fatal event"},
      {kAdapterEvent, kMessage, "net/ib", "got async error event"},
      {kAdapterEvent, kMessage, "net/ib", "event : port error"},
      {kAdapterEvent, kMessage, "net/ib", "event: port error"},
      {kAdapterEvent, kMessage, "net/ib", "catastrophic error"},
      {kAdapterEvent, kMessage, "communicator encountered a fatal error"},
      {kBadGid, kMessage, "ibv_modify_qp failed", "invalid argument"},
      {kBadGid, kMessage, "ibv_modify_qp failed", "no data available"},
      {kBadGid, kMessage, "ibv_modify_qp failed", "no such device"},
      {kRailsApart, kMessage, "ibv_modify_qp failed", "timed out"},
      {kRailsApart, kMessage, "ibv_modify_qp failed", "unreachable"},
      {kMixedAdapters, kMessage, "nics of only one link type"},
      {kMixedAdapters, kMessage, "mixed local net device counts"},
      {kFabricManager, kMessage, "failed to bind nvlink sharp"},
      {kImex, kMessage, "mnnvl (cliquesize"},
      {kPeerAccessFailed, kMessage, "failed to peer with device"},
      {kPeerAccessFailed, kMessage, "p2p is disabled between nvlink connected"},
      {kMixedVersions, kMessage, "mismatched nccl", "detected"},
      {kSizesDiffer, kMessage, "message truncated : receiving"},
      {kSizesDiffer, kMessage, "collective mismatch error"},
      {kDuplicateGpu, kMessage, "duplicate gpu detected"},
      {kDuplicateGpu, kMessage, "multiple ranks are using the same gpu"},
      {kNcclOutOfGpuMemory, kMessage, "cuda failure", "'out of memory'"},
      {kNcclOutOfGpuMemory, kMessage, "failed to cuda calloc"},
      {kNcclOutOfGpuMemory, kMessage, "failed to cuda malloc"},

      {kInGpuLibrary, kLibrary, "libnccl"},

      // Where NCCL is linked statically, its kernels are all that shows. They were named ncclKernel before 2.19.
      {kIsNccl, kKernelName, "nccldevkernel"},
      {kIsNccl, kKernelName, "ncclkernel"},
      {kIsNccl, kKernelName, "ncclsym"},
      {kWaitsForPeers, kKernelName, "nccldevkernel"},
      {kWaitsForPeers, kKernelName, "ncclkernel"},
      {kWaitsForPeers, kKernelName, "ncclsym"},
  };
  return kSigns;
}

}  // namespace gputrace
