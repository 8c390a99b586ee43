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
