// Wording that the text report shares with the HTML one.
#pragma once

#include "tools/report/report.hpp"

namespace gputrace {

struct RunSummary {
  std::string program;
  std::string size;  // "4 of 4 ranks on 1 host, still running"
};
RunSummary summarise_run(const Report& report);

// "1 error, 0 warnings"
std::string totals(const Report& report);
// "train.py:33 in step"
std::string place_of(const Finding& finding, const Frame& frame);

}  // namespace gputrace
