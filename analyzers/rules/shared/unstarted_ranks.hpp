// Ranks that the job waits for, and that its scheduler never started.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

std::optional<Finding> unstarted_ranks(const Analysis& analysis);

}  // namespace gputrace
