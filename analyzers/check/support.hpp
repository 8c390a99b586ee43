// Whether a binary or a package runs on a GPU.
#pragma once

#include "analyzers/check/package.hpp"

namespace gputrace {

// From best to worst.
enum class Support { kNative, kJit, kPartly, kNone };
enum class Obstacle { kNothing, kNoCode, kPtxTooNew, kDriverTooOld };

struct Fit {
  Support support = Support::kNative;
  Obstacle obstacle = Obstacle::kNothing;
  // The binary that the verdict is about, and those of its modules that it is about.
  const Binary* binary = nullptr;
  std::vector<const DeviceModule*> modules;
  int ptx_version = 0;  // The newest PTX version that the driver must compile.
};

Fit fit_of(const Binary& binary, int sm, const std::optional<TargetDriver>& driver);
Fit fit_of(const Package& package, int sm, const std::optional<TargetDriver>& driver);

// Frameworks ship these for features that most jobs never use.
bool is_optional_library(const Binary& binary);

size_t modules_with_kernels(const Binary& binary);

}  // namespace gputrace
