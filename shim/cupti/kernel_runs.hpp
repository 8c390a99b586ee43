// When kernels really ran, from CUPTI's activity records.
#pragma once

#include "shim/cupti/library.hpp"

namespace gputrace::shim {

CUptiResult start_kernel_runs();

uint64_t dropped_kernel_runs();

// The kernels that will carry this correlation id come from the call that began then.
void note_launch(uint32_t correlation, uint64_t begin);

}  // namespace gputrace::shim
