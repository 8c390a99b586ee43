// Taking and giving up the process's one place for a CUPTI client. Only ever on request.
#pragma once

#include <string_view>

namespace gputrace::shim {

// What becomes of driver calls that reach no wrapper.
enum class UnseenCalls { kIgnore, kRecord };

// `request` is a value of GPUTRACE_CUPTI. If CUPTI cannot be had, this says so and the rest goes on.
void start_cupti(std::string_view request, UnseenCalls unseen);
void stop_cupti();

}  // namespace gputrace::shim
