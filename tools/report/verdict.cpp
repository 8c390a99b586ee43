#include "tools/report/verdict.hpp"

#include <algorithm>

#include "analyzers/diagnose.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {

void Verdict::suppress(const std::vector<std::string>& rules) {
  for (Finding& finding : findings) finding.suppressed = std::ranges::count(rules, finding.rule) != 0;
}

size_t Verdict::count(Severity severity) const {
  return std::ranges::count_if(
      findings, [&](const Finding& finding) { return finding.severity == severity && !finding.suppressed; });
}

bool Verdict::is_inconclusive() const { return !has_problems() && std::ranges::any_of(gaps, &Gap::is_decisive); }

std::string_view Verdict::verdict_name() const {
  if (has_problems()) return "findings";
  return is_inconclusive() ? "inconclusive" : "clean";
}

const Finding* Verdict::first_problem() const {
  return has_problems() ? &*std::ranges::find(findings, false, &Finding::suppressed) : nullptr;
}

ExitStatus Verdict::exit_status(std::string_view fail_on) const {
  if (fail_on == "never") return kClean;
  if (count(Severity::kError) != 0 || (fail_on == "warning" && has_problems())) return kFindings;
  return is_inconclusive() ? kInconclusive : kClean;
}

void require_known_rules(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (rule_named(name) == nullptr)
      throw InputError(fmt::format("there is no rule `{}`; `gputrace explain` lists them", name));
  }
}

std::string_view severity_name(Severity severity) {
  constexpr std::string_view kNames[] = {"error", "warning", "note"};
  return kNames[static_cast<size_t>(severity)];
}

}  // namespace gputrace
