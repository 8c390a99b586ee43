// When kernels really ran, from CUPTI's activity records.
#pragma once

#include "shim/cupti/library.hpp"

namespace gputrace::shim {

CUptiResult start_kernel_runs();

uint64_t dropped_kernel_runs();

// Links a CUPTI correlation id to the launch whose event began at `begin`.
void note_launch(uint32_t correlation, uint64_t begin);

}  // namespace gputrace::shim
