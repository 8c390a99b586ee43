// Subscribes to CUPTI and unsubscribes. A process can have only one subscriber, so this is done only on request.
#pragma once

#include <string_view>

#include "shim/base/entry.hpp"

namespace gputrace::shim {

// `request` is a value of GPUTRACE_CUPTI. If CUPTI is unavailable, this says so and recording goes on without it. Those
// of `driver_calls` that reach no wrapper are also recorded, through CUPTI's callbacks.
void start_cupti(std::string_view request, std::span<const Api> driver_calls = {});
void stop_cupti();

}  // namespace gputrace::shim
