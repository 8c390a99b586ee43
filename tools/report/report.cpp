#include "tools/report/report.hpp"

#include <algorithm>

#include "tools/report/snapshots.hpp"

namespace gputrace {

Report::Report(const ReportOptions& given, Selection chosen)
    : options(given), selection(std::move(chosen)), locator(given.user_code) {
  for (const std::string& name : options.ignore) {
    if (rule_named(name) == nullptr)
      throw InputError(fmt::format("there is no rule `{}`; `gputrace explain` lists them", name));
  }
  // These keep a job of any size within about a gigabyte; a small one is read whole.
  const size_t most_calls = std::max<size_t>(1'000'000 / selection.sources.size(), 256);
  const size_t most_operations = std::max<size_t>(8'400'000 / selection.sources.size(), 256);
  std::vector<std::unique_ptr<Process>> processes(selection.sources.size());
  std::vector<std::string> problems = read_each(selection.sources, [&](size_t index, Trace trace) {
    processes[index] = std::make_unique<Process>(std::move(trace), most_calls, most_operations);
  });
  std::erase(processes, nullptr);
  if (processes.empty()) throw InputError(problems.front());
  job = std::make_unique<Job>(std::move(processes));

  findings = diagnose(*job, locator);
  for (Finding& finding : findings)
    finding.suppressed = std::find(options.ignore.begin(), options.ignore.end(), finding.rule) != options.ignore.end();
  gaps = find_gaps(*job);
  add_snapshot_gaps(*job, gaps);
  // A stray file in the folder may be of any run, so it hides no rank unless one is missing.
  if (!selection.unreadable.empty()) gaps.push_back({"unreadable", {}, join(selection.unreadable, "; ", 3)});
  if (!problems.empty()) gaps.push_back({"unreadable", {}, join(problems, "; ", 3), true});
  if (selection.attempts.size() > 1) {
    gaps.push_back({"other-attempts",
                    {},
                    fmt::format("the job was restarted, and this is attempt {} of {}; --attempt {} shows the first",
                                selection.attempt, ranges(selection.attempts), selection.attempts.front())});
  }
}

size_t Report::count(Severity severity) const {
  return std::count_if(findings.begin(), findings.end(),
                       [&](const Finding& finding) { return finding.severity == severity && !finding.suppressed; });
}

bool Report::is_inconclusive() const {
  return !has_problems() && std::any_of(gaps.begin(), gaps.end(), [](const Gap& gap) { return gap.hides_ranks; });
}

ExitStatus Report::exit_status() const {
  if (options.fail_on == "never") return kClean;
  if (count(Severity::kError) != 0 || (options.fail_on == "warning" && has_problems())) return kFindings;
  return is_inconclusive() ? kInconclusive : kClean;
}

std::string_view severity_name(Severity severity) {
  return severity == Severity::kError ? "error" : severity == Severity::kWarning ? "warning" : "note";
}

std::string program_of(const Trace& trace) {
  for (const auto& command : trace.all<wire::Command>())
    return std::string(base_name(trace.text(command.script != 0 ? command.script : command.executable)));
  return "unknown program";
}

}  // namespace gputrace
