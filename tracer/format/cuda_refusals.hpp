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

}  // namespace gputrace
