// Taking and giving up the process's one place for a CUPTI client. Only ever on request.
#pragma once

#include <string_view>

#include "shim/base/entry.hpp"

namespace gputrace::shim {

// `request` is a value of GPUTRACE_CUPTI. If CUPTI cannot be had, this says so and the rest goes on.
// Given the table's driver calls, it also records those of them that reach no wrapper.
void start_cupti(std::string_view request, std::span<const Api> driver_calls = {});
void stop_cupti();

}  // namespace gputrace::shim
