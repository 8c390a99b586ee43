// Text from a trace reaches the page only as JSON, and the scripts put it only into text nodes.
#include "tools/html/html.hpp"

#include <algorithm>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/knowledge/knowledge.hpp"
#include "tools/html/sections.hpp"
#include "tools/profile/memory.hpp"
#include "tools/profile/steps.hpp"
#include "tools/report/snapshots.hpp"
#include "tools/report/terminal.hpp"
#include "tools/report/text.hpp"

namespace gputrace {
namespace {

#include "page.inc"

constexpr size_t kMostFindings = 100, kMostStacks = 64, kMostFrames = 200, kMostGpusInFull = 8;

// With debug information, a system library's frames have source files that look like the user's, so check the library
// too.
bool is_own(const Report& report, const Frame& frame) {
  if (frame.file.empty() || !report.locator.is_users(frame.file)) return false;
  return frame.is_python || (report.locator.is_users(frame.library) && !is_gpu_library(frame.library));
}

Json frames_json(const Report& report, const Process& process, const std::vector<Frame>& frames) {
  Json listed = Json::array();
  for (size_t i = 0; i < std::min(frames.size(), kMostFrames); ++i) {
    const Frame& frame = frames[i];
    const bool own = is_own(report, frame);
    listed.push_back(
        {{"function", first_line(frame.function, 160)},
         {"place", frame.file.empty() ? std::string(base_name(frame.library)) : short_location(process, frame)},
         {"own", own},
         {"source", own ? report.locator.source_line(process, frame) : ""}});
  }
  return listed;
}

Json finding_json(const Report& report, const Finding& finding) {
  const Process* process = finding.place.process;
  Json cell = Json::array();
  for (std::string_view rest = finding.cell; !rest.empty();) cell.push_back(take_until(rest, '\n'));
  const Rule* rule = rule_named(finding.rule);
  Json json{{"rule", finding.rule},
            {"severity", severity_name(finding.severity)},
            {"probable", finding.confidence == Confidence::kProbable},
            {"summary", finding.summary},
            {"evidence", finding.evidence},
            {"table", finding.table},
            {"fix", finding.fix},
            {"action", action_of(finding) > Action::kFixJob ? action_name(action_of(finding)) : ""},
            {"meaning", rule != nullptr ? rule->meaning : ""},
            {"cell", cell},
            {"stack", Json::array()}};
  if (process == nullptr) return json;
  json["stack"] =
      frames_json(report, *process, report.locator.stack(*process, finding.place.site, report.options.full_stacks));
  if (finding.location) {
    json.update({{"place", place_of(finding, *finding.location)},
                 {"line", finding.location->line},
                 {"source", report.locator.source_line(*process, *finding.location)}});
  }
  return json;
}

// Without `attach`, the best guess at a process's stack is that of its last call. A process whose wait never finished
// is shown at that wait, since it may have run on for a moment after its communicator was aborted.
std::vector<FoldedStack> last_call_stacks(const Report& report) {
  std::vector<FoldedStack> stacks;
  std::map<std::string, size_t> index_of;
  for (const auto& process : report.job->processes) {
    const Call* call = process->last_call();
    if (call == nullptr) continue;
    const Wait* wait = wait_of(*process);
    const Site site = wait != nullptr && wait->grip != Grip::kWatched ? wait->site : call->site;
    std::vector<Frame> frames = report.locator.stack(*process, site, report.options.full_stacks);
    std::string key;
    for (const Frame& frame : frames) key += fmt::format("{}:{}:{}|", frame.file, frame.line, frame.function);
    const auto [known, is_new] = index_of.try_emplace(key, stacks.size());
    if (is_new) stacks.push_back({.frames = std::move(frames)});
    stacks[known->second].processes.push_back(process.get());
  }
  std::erase_if(stacks, [](const FoldedStack& stack) { return stack.frames.empty(); });
  std::stable_sort(stacks.begin(), stacks.end(),
                   [](const FoldedStack& a, const FoldedStack& b) { return a.processes.size() < b.processes.size(); });
  return stacks;
}

Json stacks_json(const Report& report, const Roles& roles) {
  std::vector<FoldedStack> stacks = fold_stacks(report, report.options.full_stacks);
  const bool live = !stacks.empty();
  if (!live) stacks = last_call_stacks(report);
  const auto has_culprit = [&](const FoldedStack& stack) {
    return std::any_of(stack.processes.begin(), stack.processes.end(),
                       [&](const Process* process) { return roles.culprits.contains(process); });
  };
  std::stable_partition(stacks.begin(), stacks.end(), has_culprit);
  Json shown = Json::array();
  for (size_t i = 0; i < std::min(stacks.size(), kMostStacks); ++i) {
    const FoldedStack& stack = stacks[i];
    const std::string threads =
        stack.is_main ? "main thread" : fmt::format("{} ({})", counted(stack.threads, "thread"), stack.thread_name);
    const std::string_view role = roles.of(*stack.processes.front());
    const bool alike = std::all_of(stack.processes.begin(), stack.processes.end(),
                                   [&](const Process* process) { return roles.of(*process) == role; });
    shown.push_back({{"who", names_of(stack.processes)},
                     {"threads", live ? threads : ""},
                     {"role", alike ? role : "fine"},
                     {"frames", frames_json(report, *stack.processes.front(), stack.frames)}});
  }
  return {{"live", live}, {"total", stacks.size()}, {"shown", shown}};
}

Json page_data(const Report& report) {
  const Roles roles(report);
  const std::vector<Grid> grids = plan_grids(report, roles);
  const RunSummary run = summarise_run(report);
  Json findings = Json::array(), gaps = Json::array();
  size_t count = 0;
  for (const Finding& finding : report.findings) {
    if (!finding.suppressed && ++count <= kMostFindings) findings.push_back(finding_json(report, finding));
  }
  for (const Gap& gap : report.gaps) gaps.push_back({{"kind", gap.kind}, {"message", gap.message}});
  return {{"version", GPUTRACE_VERSION},
          {"run", report.selection.run},
          {"program", run.program},
          {"size", run.size},
          {"started", report.job->has_traces() ? iso_time(report.selection.started_ns) : ""},
          {"totals", totals(report)},
          {"verdict", report.count(Severity::kError) != 0 ? "error"
                      : report.has_problems()             ? "warning"
                      : report.is_inconclusive()          ? "inconclusive"
                                                          : "clean"},
          {"findings", {{"total", count}, {"shown", findings}}},
          {"gaps", gaps},
          {"hosts", machines_json(report, roles)},
          {"steps", steps_json(report, std::nullopt, false)},
          {"memory", memory_json(report, std::nullopt, kMostGpusInFull)},
          {"grids", grids_json(report, roles, grids)},
          {"moments", moments_json(report, roles, grids)},
          {"stacks", stacks_json(report, roles)}};
}

// Control characters and those that reverse the text around them are no safer in a browser than on a terminal.
void make_printable(Json& value) {
  if (value.is_string()) value = printable(value.get_ref<const std::string&>());
  if (!value.is_structured()) return;
  for (Json& item : value) make_printable(item);
}

std::string replaced(std::string_view text, std::initializer_list<std::pair<char, std::string_view>> replacements) {
  std::string result;
  for (const char letter : text) {
    const auto* found = std::find_if(replacements.begin(), replacements.end(),
                                     [&](const auto& replacement) { return replacement.first == letter; });
    result += found != replacements.end() ? found->second : std::string_view(&letter, 1);
  }
  return result;
}

std::string as_markup(std::string_view text) { return replaced(text, {{'&', "&amp;"}, {'<', "&lt;"}, {'>', "&gt;"}}); }

}  // namespace

std::string render_html(const Report& report) {
  Json data = page_data(report);
  make_printable(data);
  // Previews in chats and mail run no scripts, so they get the text report.
  return fmt::format(R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{}: gputrace</title>
<style>
{}</style>
<body>
<pre id="plain">{}</pre>
<script type="application/json" id="data">{}</script>
<script>
{}</script>
</html>
)",
                     as_markup(data["program"].get<std::string>()), kStyle, as_markup(render_text(report, false)),
                     replaced(json_text(data, -1), {{'<', "\\u003c"}}), kScript);
}

}  // namespace gputrace
