// The software that a job ran on.
#pragma once

#include "analyzers/model/job.hpp"

namespace gputrace {

struct Version {
  std::string_view key;    // "cuda_runtime"
  std::string_view title;  // "CUDA"
  std::string numbers;     // Several if processes differ; empty if unknown.
};

// Always the same ones, in the same order.
std::vector<Version> versions_of(const Job& job);

// "PyTorch 2.16.0, NCCL 2.32.3, CUDA 13.2, driver 580.65"
std::string describe(const std::vector<Version>& versions);

}  // namespace gputrace
