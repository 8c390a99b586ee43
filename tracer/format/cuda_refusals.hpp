// What frameworks that have no CUDA support say when a job asks for a GPU. No CUDA call comes before these.
#pragma once

#include "tracer/format/text.hpp"

namespace gputrace {

constexpr bool is_pytorch_without_cuda(std::string_view message) {
  return contains(message, "Torch not compiled with CUDA enabled") ||
         contains(message, "PyTorch is not linked with support for cuda devices") ||
         contains(message, "Cannot initialize CUDA without ATen_cuda library") ||
         contains(message, "has no attribute '_cuda_setDevice'");
}

// JAX also says this of a plugin that is installed but could not be loaded.
constexpr bool is_jax_without_cuda(std::string_view message) {
  return contains(message, "Backend 'cuda' is not in the list of known backends");
}

constexpr bool refuses_cuda(std::string_view message) {
  return is_pytorch_without_cuda(message) || is_jax_without_cuda(message);
}

// PyTorch's words for a CUDA that could not start, which a driver program may have from its worker.
constexpr bool finds_no_gpu(std::string_view message) {
  return contains(message, "No CUDA GPUs are available") || contains(message, "from cudaGetDeviceCount()") ||
         contains(message, "CUDA unknown error") || contains(message, "CUDA driver initialization failed") ||
         contains(message, "no CUDA-capable device") || contains(message, "torch.cuda.is_available() is False");
}

}  // namespace gputrace
