// Which processes form a run. Headers usually settle it; definitions are read only where they might change the answer.
#pragma once

#include "tracer/reader/catalogue.hpp"

namespace gputrace {

// Also sets each source's attempts.
std::vector<Run> group_into_runs(std::vector<Source> sources);

}  // namespace gputrace
