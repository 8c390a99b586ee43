#include <cmath>

#include "analyzers/profile/pace.hpp"
#include "analyzers/profile/step_view.hpp"
#include "tools/profile/steps.hpp"

namespace gputrace {
namespace {

double milliseconds(double ns) { return std::round(ns / 100) / 1e4; }

Json lines_json(const Report& report, const StepView& view) {
  constexpr size_t kMostLines = 16;
  const Process& process = *view.process;
  Json lines = Json::array();
  for (const Line& line : lines_of(process, view.portions, &Portion::ns, report.locator)) {
    if (lines.size() == kMostLines || line.ns < view.ns() / 200) break;
    lines.push_back({{"heading", kHeadingNames[static_cast<size_t>(heading_of(line.activity))]},
                     {"activity", activity_name(line.activity)},
                     {"what", activity_words(line.activity)},
                     {"ms", milliseconds(line.ns)},
                     {"calls", line.calls > 0 && !view.step ? Json(std::round(line.calls * 100) / 100) : Json()},
                     {"place", or_null(place_of(process, line))},
                     {"location", location_json(process, line.frame, report.locator)},
                     {"after", location_json(process, line.after, report.locator)}});
  }
  return lines;
}

Json view_json(const Report& report, const StepView& view, bool with_lines) {
  Json json{{"process", view.process->id()},
            {"name", name_of(*view.process)},
            {"rank", or_null(view.process->rank)},
            {"step", or_null(view.step)},
            {"ms", milliseconds(view.ns())}};
  for (size_t heading = 0; heading < std::size(kHeadingNames); ++heading)
    json[fmt::format("{}_ms", kHeadingNames[heading])] = milliseconds(view.ns_of(static_cast<Heading>(heading)));
  std::vector<StepSpan> timed = recent_steps(view.process->time);
  std::erase_if(timed, [](const StepSpan& step) { return step.kernel_ns < 0; });
  json["kernel_ms"] =
      timed.empty() || view.step
          ? Json()
          : Json(milliseconds(quantile_of(timed, 0.5, [](const StepSpan& step) { return step.kernel_ns; })));
  if (with_lines) json["lines"] = lines_json(report, view);
  return json;
}

// The spans are the first rank's. For each, every other rank contributes its own span that holds the middle step.
Json series_json(const Processes& team) {
  Json series = Json::array();
  for (const StepSpan& span : team.front()->time.whole) {
    std::vector<double> durations, hosts;
    for (const Process* process : team) {
      const StepSpan* own = span_at(process->time.whole, span.first_step + span.steps / 2);
      if (own == nullptr) continue;
      durations.push_back(own->each.total());
      hosts.push_back(own->each.host());
    }
    series.push_back({{"step", span.first_step},
                      {"steps", span.steps},
                      {"is_warm_up", span.first_step < team.front()->time.first_warm_step},
                      {"ms", milliseconds(quantile(durations, 0.5))},
                      {"host_ms", milliseconds(quantile(hosts, 0.5))},
                      {"most_host_ms", milliseconds(quantile(hosts, 1))}});
  }
  return series;
}

std::vector<std::string> remarks_on(const Processes& team, const StepView& shown, const Json& typical) {
  std::vector<std::string> remarks;
  if (team.size() > 1 && shown.ns_of(Heading::kGpu) > shown.ns() / 4 && typical["kernel_ms"].is_null()) {
    remarks.emplace_back(
        "a wait that all ranks have counts as the GPU's: the hosts' times cannot tell a slow GPU from a slow link, "
        "but `gputrace run --cupti` can");
  }
  const auto is_unseen_pause = [&](const Json& line) {
    return !line["after"].is_null() && line["ms"].get<double>() * 1e6 > shown.ns() / 10;
  };
  if (std::ranges::any_of(typical["lines"], is_unseen_pause))
    remarks.emplace_back(
        "\"between\" gives the calls on either side of a pause; under `gputrace run`, the line itself is sampled");
  return remarks;
}

}  // namespace

Json steps_json(const Report& report, std::optional<int> rank, bool all_lines) {
  Json json = document_head();
  json.update({{"run", report.selection.run},
               {"step", or_null(report.job->step())},
               {"basis", nullptr},
               {"series", Json::array()},
               {"slowdown", nullptr},
               {"typical", nullptr},
               {"slowest", nullptr},
               {"processes", Json::array()},
               {"remarks", Json::array()}});
  const std::vector<Processes> teams = teams_of(*report.job);
  const auto is_wanted = [&](const Process* process) { return !rank || process->rank.value_or(0) == *rank; };
  const auto chosen =
      std::ranges::find_if(teams, [&](const Processes& team) { return std::ranges::any_of(team, is_wanted); });
  if (chosen == teams.end() && rank)
    throw InputError(fmt::format("run {} has no timed steps of rank {}", report.selection.run, *rank));
  if (teams.empty()) {
    json["remarks"].push_back(
        report.job->step().value_or(0) > kWarmUpSteps + 16
            ? "the steps were not timed: they took under a few milliseconds in all, or an older gputrace recorded them"
            : "there are no timed steps: that takes a loop of GPU work with a few passes after its warm-up");
    return json;
  }
  for (const Processes& team : teams) {
    const std::vector<StepView> views = typical_views(team, report.locator);
    for (const StepView& view : views) json["processes"].push_back(view_json(report, view, all_lines));
    if (&team != &*chosen) continue;
    const StepView& shown = *std::ranges::max_element(views, {}, [&](const StepView& view) {
      return std::pair(is_wanted(view.process),
                       view.ns() - view.ns_of(Heading::kRanks) - view.ns_of(Heading::kGpu) / 2);
    });
    constexpr std::string_view kBases[] = {"none", "loop", "backward", "optimizer"};
    json["basis"] = kBases[static_cast<size_t>(shown.process->time.basis)];
    json["series"] = series_json(team);
    json["typical"] = view_json(report, shown, true);
    json["slowest"] = view_json(report, slowest_view(rank ? Processes{shown.process} : team, report.locator), true);
    json["remarks"] = remarks_on(team, shown, json["typical"]);
    if (const std::optional<Slowdown> slowdown = slowdown_of(team.front()->time)) {
      json["slowdown"] = {{"step", slowdown->step},
                          {"before_ms", milliseconds(slowdown->before.total())},
                          {"after_ms", milliseconds(slowdown->after.total())}};
    }
  }
  return json;
}

}  // namespace gputrace
