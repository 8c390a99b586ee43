// The report for people: in full, and in five lines for a chat.
#include "tools/report/text.hpp"

#include <algorithm>

#include "tools/report/snapshots.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {

RunSummary summarise_run(const Report& report) {
  const Job& job = *report.job;
  std::set<std::string_view> hosts;
  Processes workers;
  for (const auto& process : job.processes) {
    hosts.insert(process->host());
    if (!process->is_launcher) workers.push_back(process.get());
  }
  const Process& first = workers.empty() ? *job.processes.front() : *workers.front();
  const std::string size = job.world_size > 1 ? fmt::format("{} of {} ranks", ranks_of(workers).size(), job.world_size)
                                              : counted(workers.size(), "process", "processes");
  const bool running = std::any_of(workers.begin(), workers.end(),
                                   [](const Process* process) { return process->state == State::kRunning; });
  return {program_of(first.trace),
          fmt::format("{} on {}{}", size, counted(hosts.size(), "host"), running ? ", still running" : "")};
}

std::string totals(const Report& report) {
  const size_t errors = report.count(Severity::kError), warnings = report.count(Severity::kWarning);
  const auto ignored = std::count_if(report.findings.begin(), report.findings.end(),
                                     [](const Finding& finding) { return finding.suppressed; });
  const std::string aside = ignored != 0 ? fmt::format(" ({} ignored)", ignored) : "";
  if (errors + warnings != 0)
    return fmt::format("{}, {}{}", counted(errors, "error"), counted(warnings, "warning"), aside);
  if (report.is_inconclusive())
    return "inconclusive: nothing wrong in what could be read, but whole ranks are missing or unreadable" + aside;
  uint64_t launches = 0, collectives = 0;
  for (const auto& process : report.job->processes) {
    launches += process->trace.launches;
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

std::string heading(const Report& report) {
  const RunSummary run = summarise_run(report);
  return printable(fmt::format("run {}: {}, started {}, {}", report.selection.run, run.program,
                               friendly_time(report.selection.started_ns), run.size));
}

std::string title(const Finding& finding, bool colour) {
  const Ink ink = finding.severity == Severity::kError     ? Ink::kRed
                  : finding.severity == Severity::kWarning ? Ink::kYellow
                                                           : Ink::kCyan;
  return fmt::format("{}: {}\n",
                     painted(fmt::format("{}[{}]", severity_name(finding.severity), finding.rule), ink, colour),
                     painted(printable(finding.summary), Ink::kBold, colour && finding.severity != Severity::kNote));
}

std::string numbered_line(int number, std::string_view text, bool colour) {
  return fmt::format("{} {}\n", painted(fmt::format("{:>5} |", number), Ink::kBlue, colour), printable(text));
}

std::string source_excerpt(const Report& report, const Finding& finding, const Frame& frame, bool colour) {
  std::string text = fmt::format("  {} {}\n", painted("-->", Ink::kBlue, colour), place_of(finding, frame));
  if (const std::string line = report.locator.source_line(*finding.place.process, frame); !line.empty())
    text += numbered_line(frame.line, line, colour);
  if (!finding.cell.empty()) text += "  while running this cell:\n";
  int number = 0;
  for (std::string_view cell = finding.cell; !cell.empty() && number < 12;)
    text += numbered_line(++number, take_until(cell, '\n'), colour);
  return text;
}

std::string full_stack(const Report& report, const Finding& finding) {
  std::string text = "\n  stack, innermost first:\n";
  for (const Frame& frame : report.locator.stack(*finding.place.process, finding.place.site, true)) {
    text += fmt::format("    {}\n",
                        printable(fmt::format("{}  {}", first_line(frame.function, 100),
                                              frame.file.empty() ? std::string(base_name(frame.library))
                                                                 : fmt::format("{}:{}", frame.file, frame.line))));
  }
  return text;
}

std::string finding_text(const Report& report, const Finding& finding, bool colour) {
  std::string text = title(finding, colour);
  if (finding.location) text += source_excerpt(report, finding, *finding.location, colour);
  for (const std::string& line : finding.evidence) text += fmt::format("  {}\n", printable(line));
  if (!finding.table.empty()) text += '\n' + table_text(finding.table, "  ");
  if (report.options.full_stacks && finding.place.process != nullptr) text += full_stack(report, finding);
  return text + fmt::format("\n  {} {}\n\n", painted("fix:", Ink::kGreen, colour), printable(finding.fix));
}

}  // namespace

std::string render_text(const Report& report, bool colour) {
  std::string text = heading(report) + "\n\n";
  size_t shown = 0;
  for (const Finding& finding : report.findings) {
    if (finding.suppressed || ++shown > kMostFindings) continue;
    text += finding.severity == Severity::kNote ? title(finding, colour) : finding_text(report, finding, colour);
    // The one note whose details say which GPU is which.
    for (size_t i = 0; finding.rule == "ordinal-remap" && i < std::min<size_t>(finding.evidence.size(), 8); ++i)
      text += fmt::format("  {}\n", printable(finding.evidence[i]));
  }
  if (shown > kMostFindings)
    text += fmt::format("{} not shown; --format json has all\n", counted(shown - kMostFindings, "more finding"));
  text += snapshots_text(report);
  for (const Gap& gap : report.gaps)
    text +=
        fmt::format("{}: {}\n", painted(fmt::format("gap[{}]", gap.kind), Ink::kBlue, colour), printable(gap.message));
  text += totals(report);
  const auto first = std::find_if(report.findings.begin(), report.findings.end(),
                                  [](const Finding& finding) { return !finding.suppressed; });
  return text + (report.has_problems() ? fmt::format("; `gputrace explain {}` says more\n", first->rule) : "\n");
}

std::string render_brief(const Report& report) {
  std::string text = heading(report) + '\n';
  const auto first = std::find_if(report.findings.begin(), report.findings.end(),
                                  [](const Finding& finding) { return !finding.suppressed; });
  if (!report.has_problems())
    return text + (report.gaps.empty() ? "" : fmt::format("gap: {}\n", printable(report.gaps.front().message))) +
           totals(report) + '\n';
  text += title(*first, false);
  if (first->location) {
    const std::string line = first_line(report.locator.source_line(*first->place.process, *first->location), 100);
    text += fmt::format("at {}{}\n", place_of(*first, *first->location), line.empty() ? "" : ": " + printable(line));
  }
  return text + fmt::format("fix: {}\n{}{}\n", printable(first->fix), totals(report),
                            report.gaps.empty() ? "" : ", " + counted(report.gaps.size(), "gap"));
}

}  // namespace gputrace
