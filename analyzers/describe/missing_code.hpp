// What to do about a library that has no code for a GPU. `check` says it before a job, and the report after one.
#pragma once

#include <string>
#include <vector>

#include "analyzers/model/finding.hpp"
#include "tracer/values/gpu_code.hpp"

namespace gputrace {

struct MissingCode {
  std::string library;  // Its path.
  std::string name;     // What the user would install or rebuild: its package, where that is known.
  bool is_installed;    // It came from a package, and not from the user's own build.
  std::vector<Code> held;
  int sm;

  // ": the GPU is too old for this build". Empty if the GPU lies between those that it was built for.
  std::string_view reason() const;
  std::string remedy() const;
  // The facts `architectures` and `direction`.
  Facts facts() const;
};

// NVIDIA's own libraries, which hold kernels for single GPUs and choose among them.
bool is_vendor_library(std::string_view path);
bool is_pytorch_library(std::string_view path);

// "-gencode arch=compute_80,code=sm_80"
std::string rebuild_flag(int sm);

}  // namespace gputrace
