// Has a sleeping thread of another process call one function and go back to sleep.
#pragma once

#include "tools/attach/target.hpp"

namespace gputrace {

// Starts function(text, number), and returns at once: the thread resumes its sleep without a tracer's help. Returns
// false, with nothing changed, if no thread is at a safe point.
bool start_remote_call(const Target& target, uint64_t function, std::string_view text = {}, uint64_t number = 0);

}  // namespace gputrace
