// CUDA's runtime and driver, and libraries of kernels that talk to other GPUs.
#include "analyzers/knowledge/sign.hpp"

namespace gputrace {

std::span<const Sign> cuda_signs() {
  using enum Meaning;
  using enum Field;
  static constexpr Sign kSigns[] = {
      {kAboutCuda, kMessage, "cuda"},
      {kAboutCuda, kMessage, "gpu"},
      {kAboutCuda, kMessage, "nvidia"},
      {kAboutCuda, kMessage, "driver"},
      {kAboutDevices, kMessage, "cuda"},
      {kAboutDevices, kMessage, "gpu"},
      {kAboutDevices, kMessage, "device"},
      {kAboutDevices, kMessage, "ordinal"},
      {kAboutGpuWork, kMessage, "cuda"},
      {kAboutGpuWork, kMessage, "gpu"},
      {kAboutGpuWork, kMessage, "device"},
      {kAboutGpuWork, kMessage, "memory"},
      {kAboutGpuWork, kMessage, "kernel"},
      {kForked, kMessage, "initialization error"},

      {kUncorrectable, kDriverLog, "uncorrectable"},

      {kInGpuLibrary, kLibrary, "libcuda.so"},
      {kInGpuLibrary, kLibrary, "libcudart"},

      // These spin until their counterparts on other GPUs have started: vLLM's and SGLang's own all-reduce,
      // TensorRT-LLM's and FlashInfer's, DeepEP's and NVSHMEM's.
      {kWaitsForPeers, kKernelName, "cross_device_reduce"},
      {kWaitsForPeers, kKernelName, "allreduce"},
      {kWaitsForPeers, kKernelName, "all_reduce"},
      {kWaitsForPeers, kKernelName, "deep_ep", "dispatch"},
      {kWaitsForPeers, kKernelName, "deep_ep", "combine"},
      {kWaitsForPeers, kKernelName, "deep_ep", "notify"},
      {kWaitsForPeers, kKernelName, "deep_ep", "barrier"},
      {kWaitsForPeers, kKernelName, "nvshmem"},
      {kWaitsForPeers, kKernelName, "barrier_on_stream_kernel"},
      // Reductions within one warp or block have such names too.
      never(kWaitsForPeers, kKernelName, "warpallreduce"),
      never(kWaitsForPeers, kKernelName, "blockallreduce"),
  };
  return kSigns;
}

}  // namespace gputrace
