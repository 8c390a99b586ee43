// The GPUs and the driver of this machine.
#pragma once

#include "analyzers/check/package.hpp"

namespace gputrace {

// One of each kind of GPU, whatever CUDA_VISIBLE_DEVICES hides. Empty without a driver.
Targets targets_here();

}  // namespace gputrace
