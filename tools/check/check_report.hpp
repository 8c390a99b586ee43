// The result of `gputrace check`, and the forms that it is shown in.
#pragma once

#include "analyzers/check/assessment.hpp"
#include "tools/check/survey.hpp"

namespace gputrace {

struct CheckReport {
  std::vector<std::string> paths;
  std::string subject;  // The paths, for a heading.
  Targets targets;
  Survey found;
  std::vector<Finding> findings;
  std::vector<Gap> gaps;

  size_t count(Severity severity) const;
  bool has_problems() const { return count(Severity::kError) + count(Severity::kWarning) != 0; }
  bool is_inconclusive() const { return !has_problems() && !gaps.empty(); }
};

std::string check_text(const CheckReport& report, bool colour);
std::string check_brief(const CheckReport& report);
std::string check_json(const CheckReport& report);

}  // namespace gputrace
