// What `gputrace check` learns from files, and what it checks them against.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tracer/values/gpu_code.hpp"

namespace gputrace {

// The code of one source file, for each architecture that it was built for.
struct DeviceModule {
  std::vector<Code> codes;
  // PTX that the driver can link into this module, which was built with -rdc.
  std::vector<Code> linkable;
  bool has_kernels = true;
};

struct Binary {
  std::string path;
  std::vector<DeviceModule> modules;
  int cuda_major = 0;  // The oldest CUDA major version that can have built it; zero if unknown.
};

// An installed package, a wheel, or a file that belongs to neither.
struct Package {
  std::string name;
  std::string version;
  std::vector<Binary> binaries;

  std::string label() const { return version.empty() ? name : name + ' ' + version; }
};

struct TargetGpu {
  std::string name;  // Empty if only the architecture was given.
  int sm;

  std::string architecture() const { return "sm_" + std::to_string(sm); }
  std::string label() const { return name.empty() ? architecture() : name + " (" + architecture() + ')'; }
};

struct TargetDriver {
  std::string release;  // "550.54.15"; empty if unknown.
  int cuda_version;     // The newest that it serves, as 1000 * major + 10 * minor.
};

struct Targets {
  std::vector<TargetGpu> gpus;
  std::optional<TargetDriver> driver;
};

}  // namespace gputrace
