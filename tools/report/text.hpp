// Wording that the text report shares with the HTML one and with `gputrace check`.
#pragma once

#include "tools/report/report.hpp"

namespace gputrace {

struct RunSummary {
  std::string program;
  std::string size;  // "4 of 4 ranks on 1 host, still running"
};
RunSummary summarise_run(const Report& report);

// "run 8812: train.py, started 08:12 (just now), 4 of 4 ranks on 1 host, succeeded"
std::string heading(const Report& report);

// Those counts, or why there is nothing to count.
std::string totals(const Report& report);
// "train.py:33 in step"
std::string place_of(const Finding& finding, const Frame& frame);

struct TextStyle {
  bool colour = false;
  Locator* locator = nullptr;  // Needed for findings that have a place.
  bool full_stacks = false;
  size_t most_findings = SIZE_MAX;
};

std::string findings_text(const Verdict& verdict, const TextStyle& style);
// The gaps, then `totals` with a pointer to the first problem's rule.
std::string closing_text(const Verdict& verdict, const std::string& totals, bool colour);
// What follows the heading of the brief form: the first problem and its fix, or else the first gap.
std::string brief_text(const Verdict& verdict, Locator* locator);
// "1 error, 0 warnings"
std::string problem_counts(const Verdict& verdict);

}  // namespace gputrace
