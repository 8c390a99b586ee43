// The result of `gputrace check`, and the forms that it is shown in.
#pragma once

#include "analyzers/check/assessment.hpp"
#include "tools/check/survey.hpp"
#include "tools/report/verdict.hpp"

namespace gputrace {

struct CheckReport : Verdict {
  std::vector<std::string> paths;
  std::string subject;  // The paths, for a heading.
  Targets targets;
  Survey found;
};

std::string check_text(const CheckReport& report, bool colour);
std::string check_brief(const CheckReport& report);
std::string check_json(const CheckReport& report);

}  // namespace gputrace
