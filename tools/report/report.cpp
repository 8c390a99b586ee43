#include "tools/report/report.hpp"

#include <algorithm>

#include "analyzers/blame/assembly.hpp"
#include "tools/report/inputs.hpp"
#include "tools/report/other_runs.hpp"

namespace gputrace {
namespace {

std::optional<Restart> explain_restart(const Report& report) try {
  const std::vector<int>& attempts = report.selection.attempts;
  const auto own = std::ranges::find(attempts, report.selection.attempt);
  if (own == attempts.begin() || own == attempts.end()) return std::nullopt;
  const Report before(
      {.user_code = report.options.user_code, .explains_restart = false, .effort = report.options.effort},
      with_attempt(report.selection, own[-1]));
  Restart restart{own[-1], before.ending};
  if (const Finding* cause = before.first_problem()) {
    restart.rule = cause->rule;
    restart.summary = cause->summary;
    restart.culprit_ranks = ranks_of(cause->culprit_processes());
  }
  return restart;
} catch (const InputError&) {
  return std::nullopt;
}

std::string other_attempts(const Report& report) {
  const Selection& selection = report.selection;
  std::string text =
      fmt::format("the job was restarted, and this is attempt {} of {}", selection.attempt, ranges(selection.attempts));
  if (!report.restart) return text + fmt::format("; --attempt {} shows the first", selection.attempts.front());
  const Restart& restart = *report.restart;
  text += fmt::format("; attempt {} {}", restart.attempt,
                      restart.ending == Ending::kUnknown ? "ended in an unknown way"
                                                         : fmt::format("ended as {}", ending_name(restart.ending)));
  if (!restart.rule.empty()) text += fmt::format(", with {}: {}", restart.rule, restart.summary);
  return text + fmt::format("; --attempt {} shows it", restart.attempt);
}

}  // namespace

Report::Report(const ReportOptions& given, Selection chosen)
    : options(given), selection(std::move(chosen)), locator(given.user_code) {
  require_known_rules(options.ignore);
  // First, so that the two attempts are never in memory together.
  if (options.explains_restart) restart = explain_restart(*this);

  auto [processes, problems] = read_processes(selection.sources, options.effort, options.sightings);
  if (processes.empty() && !problems.empty()) throw InputError(problems.front());
  const std::vector<Gap> gaps_of_logs = read_logs_and_dumps(selection, processes);
  job = std::make_unique<Job>(assemble_job(std::move(processes)));

  Diagnosis diagnosis = diagnose(*job, locator);
  waits.emplace(std::move(diagnosis.waits));
  ending = diagnosis.ending;
  findings = std::move(diagnosis.findings);
  gaps = std::move(diagnosis.gaps);
  suppress(options.ignore);
  // A stray file in the folder may be of any run, so it hides no rank unless one is missing.
  if (!selection.unreadable.empty()) gaps.push_back({"unreadable", {}, join(selection.unreadable, "; ", 3)});
  if (!problems.empty()) gaps.push_back({"unreadable", {}, join(problems, "; ", 3), true});
  if (selection.attempts.size() > 1) gaps.push_back({"other-attempts", {}, other_attempts(*this)});
  if (!selection.newer_probe.empty()) {
    gaps.push_back(
        {"other-runs", {}, fmt::format("a newer run did no GPU work; --run {} shows it", selection.newer_probe)});
  }
  if (!selection.other_runs.empty()) gaps.push_back({"other-runs", {}, other_runs_text(selection)});
  std::ranges::copy(gaps_of_logs, std::back_inserter(gaps));
  if (const std::optional<Gap> untraced = gap_of_untraced(*job, ending)) gaps.push_back(*untraced);
}

std::string_view ending_name(Ending ending) {
  constexpr std::string_view kNames[] = {"running", "succeeded", "failed", "hung", "interrupted", "unknown"};
  return kNames[static_cast<size_t>(ending)];
}

std::string program_of(const Process& process) {
  return process.program.empty() ? "unknown program" : std::string(base_name(process.program));
}

}  // namespace gputrace
