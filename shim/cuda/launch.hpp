// The recorder of kernel launches.
#pragma once

#include "shim/cuda/kernels.hpp"
#include "shim/cuda/streams.hpp"

namespace gputrace::shim {

class RepeatedLaunch;

struct Launch {
  using Shortcut = RepeatedLaunch;
  const void* handle;
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  Word stream;
  void** arguments;
  void** extra = nullptr;
  Kernel* kernel = nullptr;
  uint64_t graph = 0;  // The graph that the launch is being captured into, or zero.

  wire::Launch payload(Call& call, const Kernel* launched) const {
    const auto saturated = [](unsigned value) { return static_cast<uint16_t>(std::min<unsigned>(value, UINT16_MAX)); };
    const uint64_t stream_handle = call.stream(stream);
    return {stream_handle,
            launched != nullptr ? launched->id : 0,
            grid.x,
            saturated(grid.y),
            saturated(grid.z),
            saturated(block.x),
            saturated(block.y),
            saturated(block.z),
            device_of_stream(call, stream_handle),
            static_cast<uint32_t>(shared_bytes)};
  }
  void enter(Call& call);
  void leave(Call& call);
  void passing() const { this_thread.nested_kernel = handle; }
};

inline Launch launch_with(const cudaLaunchConfig_t* config, const void* handle, void** arguments) {
  if (config == nullptr) return {handle};
  return {handle, config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream, arguments};
}

inline Launch launch_with(const CUlaunchConfig* config, const void* handle, void** arguments, void** extra) {
  if (config == nullptr) return {handle};
  return {handle,
          {config->gridDimX, config->gridDimY, config->gridDimZ},
          {config->blockDimX, config->blockDimY, config->blockDimZ},
          config->sharedMemBytes,
          config->hStream,
          arguments,
          extra};
}

}  // namespace gputrace::shim
