// Frameworks that were installed without CUDA support.
#pragma once

#include "analyzers/model/finding.hpp"

namespace gputrace {

enum class Framework { kPyTorch, kJax, kTensorFlow };

struct CpuOnlyBuild {
  Framework framework;
  std::string folder;        // Empty if unknown.
  std::string other_vendor;  // "AMD (ROCm)", for a build that serves other GPUs.
};

// An error of the rule cpu-only-build.
Finding cpu_only_finding(const CpuOnlyBuild& build);

}  // namespace gputrace
