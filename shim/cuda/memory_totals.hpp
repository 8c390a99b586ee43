// Sums up each GPU's live allocations, by step and by place.
#pragma once

#include "tracer/format/layout.hpp"

namespace gputrace::shim {

enum class Change { kMade, kFreed };

// One thread at a time may call it.
void count_allocation(const wire::Allocation& allocation, Change change);

}  // namespace gputrace::shim
