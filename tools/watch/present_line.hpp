// Where a live Python process is now, which its trace cannot tell once it makes no more calls.
#pragma once

#include "tools/report/source_locator.hpp"

namespace gputrace {

// The innermost frame of the user's code on that thread, or else on the main one. It is read without any pause.
// Empty if the process is on another host, may not be read, or runs no Python.
std::optional<Frame> present_line(const Process& process, int thread, const SourceLocator& locator);

}  // namespace gputrace
