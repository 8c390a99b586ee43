#include "tools/commands/profile.hpp"

#include "tools/profile/memory.hpp"
#include "tools/profile/steps.hpp"
#include "tools/report/other_runs.hpp"
#include "tools/report/terminal.hpp"
#include "tools/report/text.hpp"

namespace gputrace {
namespace {

Report read_run(const ProfileOptions& options) {
  Selection selection = select(options.choice);
  mention_other_runs(selection);
  return {{.user_code = options.user_code, .explains_restart = false}, std::move(selection)};
}

// Below the figures come the findings about them, and what is missing from them.
int show(const Report& report, const ProfileOptions& options, Json figures, std::string (*text_of)(const Json&),
         std::initializer_list<std::string_view> rules) {
  Verdict verdict{report.findings, report.gaps};
  std::erase_if(verdict.findings, [&](const Finding& finding) { return std::ranges::count(rules, finding.rule) == 0; });
  std::erase_if(verdict.gaps, [](const Gap& gap) {
    return gap.kind != "missing-ranks" && gap.kind != "unreadable" && gap.kind != "damaged";
  });
  if (options.format == "json") {
    const Json judged = document_json(verdict, Json::object(), &report.locator);
    figures.update({{"findings", judged["findings"]}, {"gaps", judged["gaps"]}});
    write_output("", json_text(figures, 1));
    return kClean;
  }
  const bool colour = wants_colour(STDOUT_FILENO);
  const std::string findings = findings_text(verdict, {colour, &report.locator});
  std::string text =
      fmt::format("{}\n\n{}{}{}", heading(report), text_of(figures), findings.empty() ? "" : "\n", findings);
  for (const Gap& gap : verdict.gaps) text += fmt::format("gap[{}]: {}\n", gap.kind, printable(gap.message));
  write_output("", text);
  return kClean;
}

}  // namespace

int steps_command(const ProfileOptions& options) {
  const Report report = read_run(options);
  return show(report, options, steps_json(report, options.rank, options.format == "json"), steps_text,
              {"straggler", "slow-step"});
}

int memory_command(const ProfileOptions& options) {
  constexpr size_t kMostInText = 8;
  const Report report = read_run(options);
  return show(report, options, memory_json(report, options.rank, options.format == "json" ? SIZE_MAX : kMostInText),
              memory_text, {"out-of-memory", "memory-growth", "stray-context"});
}

}  // namespace gputrace
