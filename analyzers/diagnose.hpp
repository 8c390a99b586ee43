// Runs all rules over a job.
#pragma once

#include "analyzers/rule.hpp"

namespace gputrace {

// From causes to symptoms.
std::span<const Rule* const> all_rules();
const Rule* rule_named(std::string_view name);

// The root cause first, then other errors, warnings and notes.
std::vector<Finding> diagnose(const Job& job, Locator& locator);

std::vector<Gap> find_gaps(const Job& job);

}  // namespace gputrace
