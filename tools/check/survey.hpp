// Finds the device code, and the CPU-only frameworks, in files, wheels and folders.
#pragma once

#include "analyzers/check/package.hpp"
#include "analyzers/describe/cpu_builds.hpp"

namespace gputrace {

struct Survey {
  std::vector<Package> packages;  // Only those with kernels, by name.
  std::vector<CpuOnlyBuild> cpu_only;
  std::vector<std::string> unreadable;  // Files inside folders and wheels, each with the reason.
};

// Throws InputError if one of the paths itself cannot be used.
Survey survey(const std::vector<std::string>& paths);

}  // namespace gputrace
