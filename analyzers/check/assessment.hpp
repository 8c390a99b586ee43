// Checks packages against GPUs and a driver, and words the findings.
#pragma once

#include "analyzers/check/support.hpp"
#include "analyzers/describe/cpu_builds.hpp"

namespace gputrace {

// Errors first, then warnings and notes.
std::vector<Finding> assess(const std::vector<Package>& packages, const std::vector<CpuOnlyBuild>& cpu_only,
                            const Targets& targets);

// The oldest driver branch on which the packages run as well as on any newer one; zero if unknown.
int driver_needed(const std::vector<Package>& packages, const std::vector<TargetGpu>& gpus);

// "driver 550.54.15 (CUDA 12.4)"
std::string driver_label(const TargetDriver& driver);

}  // namespace gputrace
