// Turns a loss of time into a finding.
#pragma once

#include "analyzers/profile/losses.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace {

// Fills in everything but the summary.
Finding finding_for(const Analysis& analysis, const Loss& loss);

// "up to 93 %"
std::string share_words(const Loss& loss);
// "waiting for data at train.py:20"
std::string cause_words(const Loss& loss);

}  // namespace gputrace
