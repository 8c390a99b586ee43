#include "analyzers/compare/differences.hpp"
#include "tools/commands/profile.hpp"
#include "tools/report/json.hpp"
#include "tools/report/other_runs.hpp"
#include "tools/report/terminal.hpp"
#include "tools/report/text.hpp"

namespace gputrace {
namespace {

constexpr std::string_view kKindNames[] = {"version", "library", "setting", "machine", "work", "time", "memory"};

// A word that is no path may be the id of a run in this folder.
Selection select_run(const std::string& word) {
  std::error_code error;
  if (!std::filesystem::exists(word, error) && !contains(word, "/") && std::filesystem::exists("trace.bin", error)) {
    const std::vector<Run> runs = catalogue_of({{"."}}).runs;
    if (std::ranges::count(runs, word, &Run::id) != 0) return select({{"."}, word});
  }
  Selection selection = select({{word}});
  mention_other_runs(selection);
  return selection;
}

Side side_of(const Report& report) {
  const Finding* first = report.first_problem();
  return {*report.job, report.locator, first != nullptr ? first->culprit_processes() : Processes()};
}

Json run_json(const Report& report) {
  const Finding* first = report.first_problem();
  return {{"run", report.selection.run},
          {"ending", ending_name(report.ending)},
          {"step", or_null(report.job->step())},
          {"rule", first != nullptr ? Json(first->rule) : Json()},
          {"summary", first != nullptr ? Json(first->summary) : Json()}};
}

std::string as_json(const Report& good, const Report& bad, const Comparison& comparison, bool differs) {
  Json differences = Json::array();
  for (const Difference& one : comparison.differences) {
    differences.push_back(
        {{"kind", kKindNames[static_cast<size_t>(one.kind)]},
         {"what", one.what},
         {"good", or_null(one.good)},
         {"bad", or_null(one.bad)},
         {"matters", one.matters},
         {"rank", one.process != nullptr ? or_null(one.process->rank) : Json()},
         {"location", one.process != nullptr ? location_json(*one.process, one.frame, bad.locator) : Json()}});
  }
  Json json = document_head();
  json.update({{"verdict", differs ? "different" : "same"},
               {"good", run_json(good)},
               {"bad", run_json(bad)},
               {"differences", differences},
               {"not_compared", comparison.not_compared}});
  return json_text(json, 1);
}

std::string run_text(std::string_view label, const Report& report) {
  const Finding* first = report.first_problem();
  return fmt::format("{} {}\n{}", label, heading(report),
                     first == nullptr ? ""
                                      : fmt::format("      {}[{}]: {}\n", severity_name(first->severity), first->rule,
                                                    printable(first->summary)));
}

std::string as_text(const Report& good, const Report& bad, const Comparison& comparison, bool differs) {
  const bool colour = wants_colour(STDOUT_FILENO);
  const auto shown = [](const std::string& value) { return value.empty() ? "(none)" : printable(value); };
  std::string text = run_text("good:", good) + run_text("bad: ", bad) + '\n', minor;
  for (const Difference& one : comparison.differences) {
    if (!one.matters) {
      minor += fmt::format("  {}: {} -> {}\n", printable(one.what), shown(one.good), shown(one.bad));
      continue;
    }
    text += fmt::format("{}: {}\n  good: {}\n  bad:  {}\n",
                        painted(kKindNames[static_cast<size_t>(one.kind)], Ink::kYellow, colour),
                        painted(printable(one.what), Ink::kBold, colour), shown(one.good), shown(one.bad));
    if (const std::string source = one.frame ? bad.locator.source_line(*one.process, *one.frame) : ""; !source.empty())
      text += fmt::format("{:>5} | {}\n", one.frame->line, printable(source));
  }
  if (!differs)
    text += good.ending == bad.ending ? "no difference that matters\n"
                                      : "no difference that matters, apart from how they ended\n";
  if (!minor.empty()) text += "\nas between any two runs:\n" + minor;
  for (const std::string& reason : comparison.not_compared) text += fmt::format("not compared: {}\n", reason);
  return text;
}

}  // namespace

int diff_command(const DiffOptions& options) {
  const ReportOptions reading{.user_code = options.user_code, .explains_restart = false};
  const Report good(reading, select_run(options.good)), bad(reading, select_run(options.bad));
  if (good.selection.run == bad.selection.run && good.selection.started_ns == bad.selection.started_ns)
    fputs(fmt::format("gputrace: both are run {}; `gputrace report --list` gives the ids of others\n",
                      printable(good.selection.run))
              .c_str(),
          stderr);
  const Comparison comparison = compare(side_of(good), side_of(bad));
  const bool differs = std::ranges::any_of(comparison.differences, &Difference::matters);
  write_output("", (options.format == "json" ? as_json : as_text)(good, bad, comparison, differs));
  return differs ? kFindings : kClean;
}

}  // namespace gputrace
