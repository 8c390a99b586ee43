// The report for people: in full, and in five lines for a chat.
#include "tools/report/text.hpp"

#include <algorithm>

#include "analyzers/describe/versions.hpp"
#include "tools/report/snapshots.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/values/symbols.hpp"

namespace gputrace {

namespace {

constexpr std::string_view kEndings[] = {"still running", "succeeded",   "failed",
                                         "hung",          "interrupted", "ending unknown"};

// They need not tell of every rank or host.
RunSummary summarise_logs(const Report& report) {
  const Job& job = *report.job;
  const auto named = std::ranges::find_if(job.processes, [](const auto& process) { return !process->program.empty(); });
  const bool knows_size = job.rank_count() > 1 && !job.processes.front()->provenance.is_world_size_a_guess;
  return {named != job.processes.end() ? program_of(**named) : "unknown program",
          fmt::format("{}{}", knows_size ? counted(job.rank_count(), "rank") + ", " : "",
                      kEndings[static_cast<size_t>(report.ending)])};
}

}  // namespace

RunSummary summarise_run(const Report& report) {
  const Job& job = *report.job;
  if (!job.has_traces()) return summarise_logs(report);
  std::set<std::string_view> hosts;
  Processes workers;
  for (const auto& process : job.processes) {
    if (process->named_host()) hosts.insert(process->host);
    if (!process->is_launcher) workers.push_back(process.get());
  }
  size_t traced = 0;
  for (const World& world : job.worlds) traced += world.by_rank.size();
  std::string size = job.rank_count() > 1 ? fmt::format("{} of {} ranks", traced, job.rank_count())
                                          : counted(workers.size(), "process", "processes");
  if (job.worlds.size() > 1) size += fmt::format(" in {} worlds", job.worlds.size());
  const bool is_alive = std::ranges::count(workers, State::kRunning, &Process::state) != 0;
  return {
      program_of(workers.empty() ? *job.processes.front() : *workers.front()),
      fmt::format("{} on {}, {}{}{}", size, counted(hosts.size(), "host"), kEndings[static_cast<size_t>(report.ending)],
                  report.ending == Ending::kSucceeded && job.step()
                      ? " after " + with_commas(*job.step()) + (job.step() == 1 ? " step" : " steps")
                      : at_step(job.step()),
                  is_alive && report.ending == Ending::kHung ? " and still running" : "")};
}

std::string heading(const Report& report) {
  const RunSummary run = summarise_run(report);
  if (const Selection& files = report.selection; !report.job->has_traces()) {
    std::vector<std::string> kinds;
    if (!files.logs.empty()) kinds.push_back(counted(files.logs.size(), "log"));
    if (!files.dumps.empty()) kinds.push_back(counted(files.dumps.size(), "dump"));
    return printable(fmt::format("from {}: {}, {}", join(kinds, " and "), run.program, run.size));
  }
  return printable(fmt::format("run {}: {}, started {}, {}", report.selection.run, run.program,
                               friendly_time(report.selection.started_ns), run.size));
}

std::string problem_counts(const Verdict& verdict) {
  return fmt::format("{}, {}", counted(verdict.count(Severity::kError), "error"),
                     counted(verdict.count(Severity::kWarning), "warning"));
}

std::string totals(const Report& report) {
  const auto ignored = std::ranges::count(report.findings, true, &Finding::suppressed);
  const std::string aside = ignored != 0 ? fmt::format(" ({} ignored)", ignored) : "";
  if (report.has_problems()) return problem_counts(report) + aside;
  if (report.is_inconclusive()) {
    const Gap& gap = *std::ranges::find(report.gaps, true, &Gap::is_decisive);
    return fmt::format("inconclusive: {} gap[{}]{}",
                       report.job->has_traces() ? "nothing wrong in what could be read, but see"
                                                : "these files show no cause of a failure; see",
                       gap.kind, aside);
  }
  if (!report.job->has_traces()) return "no problems found in a job that succeeded, apart from the gaps above" + aside;
  uint64_t launches = 0, collectives = 0;
  for (const auto& process : report.job->processes) {
    launches += process->launch_count;
    collectives += process->collective_count;
  }
  return fmt::format("no problems found in {} and {}{}{}", counted(launches, "launch", "launches"),
                     counted(collectives, "collective"), report.gaps.empty() ? "" : ", apart from the gaps above",
                     aside);
}

std::string place_of(const Finding& finding, const Frame& frame) {
  const bool names_function = !frame.file.empty() && !frame.function.empty() && frame.function != "<module>";
  return printable(
      short_location(*finding.place.process, frame) +
      (names_function ? " in " + (frame.is_python ? frame.function : bare_function_name(frame.function)) : ""));
}

namespace {

constexpr size_t kMostFindings = 12;

std::string title(const Finding& finding, bool colour) {
  constexpr Ink kInks[] = {Ink::kRed, Ink::kYellow, Ink::kCyan};
  const Ink ink = kInks[static_cast<size_t>(finding.severity)];
  return fmt::format("{}: {}\n",
                     painted(fmt::format("{}[{}]", severity_name(finding.severity), finding.rule), ink, colour),
                     painted(printable(finding.summary), Ink::kBold, colour && finding.severity != Severity::kNote));
}

std::string numbered_line(int number, std::string_view text, bool colour) {
  return fmt::format("{} {}\n", painted(fmt::format("{:>5} |", number), Ink::kBlue, colour), printable(text));
}

std::string source_excerpt(Locator& locator, const Finding& finding, const Frame& frame, bool colour) {
  std::string text = fmt::format("  {} {}\n", painted("-->", Ink::kBlue, colour), place_of(finding, frame));
  if (const std::string line = locator.source_line(*finding.place.process, frame); !line.empty())
    text += numbered_line(frame.line, line, colour);
  if (!finding.cell.empty()) text += "  while running this cell:\n";
  int number = 0;
  for (std::string_view cell = finding.cell; !cell.empty() && number < 12;)
    text += numbered_line(++number, take_until(cell, '\n'), colour);
  return text;
}

std::string full_stack(Locator& locator, const Finding& finding) {
  std::string text = "\n  stack, innermost first:\n";
  for (const Frame& frame : locator.stack(*finding.place.process, finding.place.site, true)) {
    text += fmt::format("    {}\n",
                        printable(fmt::format("{}  {}", first_line(frame.function, 100),
                                              frame.file.empty() ? std::string(base_name(frame.library))
                                                                 : fmt::format("{}:{}", frame.file, frame.line))));
  }
  return text;
}

std::string finding_text(const Finding& finding, const TextStyle& style) {
  std::string text = title(finding, style.colour);
  if (finding.severity == Severity::kNote) {
    constexpr size_t kMostLines = 8;
    const size_t lines =
        rule_named(finding.rule)->lists_evidence_of_notes ? std::min(finding.evidence.size(), kMostLines) : 0;
    for (size_t i = 0; i < lines; ++i) text += fmt::format("  {}\n", printable(finding.evidence[i]));
    return text;
  }
  if (finding.location) text += source_excerpt(*style.locator, finding, *finding.location, style.colour);
  const std::string step = at_step(finding.step);
  if (!contains(finding.summary, step)) text += fmt::format(" {}\n", step);
  for (const std::string& line : finding.evidence) text += fmt::format("  {}\n", printable(line));
  if (!finding.table.empty()) text += '\n' + table_text(finding.table, "  ");
  if (style.full_stacks && finding.place.process != nullptr) text += full_stack(*style.locator, finding);
  text += fmt::format("\n  {} {}\n", painted("fix:", Ink::kGreen, style.colour), printable(finding.fix));
  // The action "fix the job" is not shown, since the line with the fix already says so.
  if (const Action action = action_of(finding); action > Action::kFixJob)
    text += fmt::format("  {} {}\n", painted("action:", Ink::kGreen, style.colour), action_name(action));
  return text + '\n';
}

}  // namespace

std::string findings_text(const Verdict& verdict, const TextStyle& style) {
  std::string text;
  size_t shown = 0;
  for (const Finding& finding : verdict.findings) {
    if (!finding.suppressed && ++shown <= style.most_findings) text += finding_text(finding, style);
  }
  if (shown <= style.most_findings) return text;
  return text +
         fmt::format("{} not shown; --format json has all\n", counted(shown - style.most_findings, "more finding"));
}

std::string closing_text(const Verdict& verdict, const std::string& totals, bool colour) {
  std::string text;
  for (const Gap& gap : verdict.gaps)
    text +=
        fmt::format("{}: {}\n", painted(fmt::format("gap[{}]", gap.kind), Ink::kBlue, colour), printable(gap.message));
  const Finding* first = verdict.first_problem();
  return text + totals + (first != nullptr ? fmt::format("; `gputrace explain {}` says more\n", first->rule) : "\n");
}

std::string brief_text(const Verdict& verdict, Locator* locator) {
  const Finding* first = verdict.first_problem();
  if (first == nullptr) {
    const auto shown = std::ranges::max_element(verdict.gaps, {}, &Gap::is_decisive);
    return shown != verdict.gaps.end() ? fmt::format("gap: {}\n", printable(shown->message)) : "";
  }
  std::string text = title(*first, false);
  if (first->location) {
    const std::string line = first_line(locator->source_line(*first->place.process, *first->location), 100);
    text += fmt::format("at {}{}\n", place_of(*first, *first->location), line.empty() ? "" : ": " + printable(line));
  } else if (!first->evidence.empty()) {
    text += printable(first->evidence.front()) + '\n';
  }
  return text + fmt::format("fix: {}\n", printable(first->fix));
}

std::string render_text(const Report& report, bool colour) {
  const std::string versions = printable(describe(versions_of(*report.job)));
  return heading(report) + (versions.empty() ? "" : "\n") + versions + "\n\n" +
         findings_text(report, {colour, &report.locator, report.options.full_stacks, kMostFindings}) +
         snapshots_text(report) + closing_text(report, totals(report), colour);
}

std::string render_brief(const Report& report) {
  const bool counts_gaps = report.has_problems() && !report.gaps.empty();
  return fmt::format("{}\n{}{}{}\n", heading(report), brief_text(report, &report.locator), totals(report),
                     counts_gaps ? ", " + counted(report.gaps.size(), "gap") : "");
}

}  // namespace gputrace
