// The whole analysis of a job: its waits, all rules, and the resolver.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

// From causes to symptoms.
std::span<const Rule* const> all_rules();
const Rule* rule_named(std::string_view name);

struct Diagnosis {
  WaitGraph waits;
  Findings findings;  // The root cause first, then other errors, warnings and notes.
  std::vector<Gap> gaps;
  Ending ending;
};

// The result points into the job.
Diagnosis diagnose(const Job& job, Locator& locator);

}  // namespace gputrace
