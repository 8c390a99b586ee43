// Findings and gaps on their way to the user. The report on a job and `gputrace check` share all of this.
#pragma once

#include "analyzers/model/finding.hpp"

namespace gputrace {

enum ExitStatus { kClean = 0, kFindings = 1, kToolFailed = 2, kInconclusive = 3 };

struct Verdict {
  Findings findings;
  std::vector<Gap> gaps;

  void suppress(const std::vector<std::string>& rules);
  size_t count(Severity severity) const;
  bool has_problems() const { return count(Severity::kError) + count(Severity::kWarning) != 0; }
  bool is_inconclusive() const;
  // "findings", "inconclusive" or "clean"
  std::string_view verdict_name() const;
  // The error or warning to look at first; null if there is none.
  const Finding* first_problem() const;
  // `fail_on` is "error", "warning" or "never".
  ExitStatus exit_status(std::string_view fail_on) const;
};

// Throws InputError.
void require_known_rules(const std::vector<std::string>& names);

std::string_view severity_name(Severity severity);

}  // namespace gputrace
