#include "analyzers/profile/step_view.hpp"

#include "analyzers/profile/pace.hpp"

namespace gputrace {
namespace {

double gpu_waits(const TimeUses& uses) { return uses[TimeUse::kOwnWait] + uses[TimeUse::kSharedWait]; }

// Divides each use's time among its portions by their weights. Time that is left over becomes a portion without a
// place.
StepView view_of(const Process& process, std::vector<Portion> portions, const TimeUses& uses, bool may_stretch) {
  TimeUses weights;
  for (const Portion& portion : portions) weights[portion.use] += static_cast<float>(portion.ns);
  for (Portion& portion : portions) {
    const double ratio = portion.ns > 0 ? uses[portion.use] / weights[portion.use] : 0;
    portion.ns *= may_stretch ? ratio : std::min(ratio, 1.0);
  }
  for (size_t index = 0; index < kTimeUses; ++index) {
    const auto use = static_cast<TimeUse>(index);
    const double rest = may_stretch && weights[use] > 0 ? 0 : uses[use] - weights[use];
    // A pause before an upload counts as waiting for data only if some portion shows a data loader.
    const bool is_hosts = use == TimeUse::kBeforeUpload && weights[use] > 0 &&
                          std::ranges::count(portions, Activity::kData, &Portion::activity) == 0;
    if (rest > 0)
      portions.push_back({.activity = is_hosts ? Activity::kHost : activity_of(use), .use = use, .ns = rest});
  }
  return {&process, std::nullopt, std::move(portions)};
}

// A host that runs ahead of its GPU and synchronises every tenth step waits there for all ten, which a typical step
// would miss. Returns the mean step if waits recur like that.
std::optional<TimeUses> mean_if_waits_recur(const TimeProfile& time, uint64_t from_step, const TimeUses& typical) {
  constexpr size_t kFewestBursts = 3;
  const std::vector<StepSpan> spans = recent_steps(time, from_step);
  std::vector<size_t> bursts;
  for (size_t index = 0; index < spans.size(); ++index) {
    if (gpu_waits(spans[index].each) > typical.total()) bursts.push_back(index);
  }
  if (bursts.size() < kFewestBursts || gpu_waits(typical) > typical.total() / 10) return std::nullopt;
  for (size_t i = 2; i < bursts.size(); ++i) {
    if (bursts[i] - bursts[i - 1] != bursts[1] - bursts[0]) return std::nullopt;
  }
  TimeUses mean = typical;
  for (const TimeUse use : {TimeUse::kOwnWait, TimeUse::kSharedWait}) {
    mean[use] = 0;
    for (size_t index = bursts.front() + 1; index <= bursts.back(); ++index)
      mean[use] += spans[index].each[use] / static_cast<float>(bursts.back() - bursts.front());
  }
  return mean;
}

void set_apart_waits_for_ranks(const TimeUses& uses, double least_wait_ns, StepView& view) {
  const double shared = uses[TimeUse::kSharedWait];
  if (shared <= 0) return;
  const double for_ranks = std::clamp((gpu_waits(uses) - least_wait_ns) / shared, 0.0, 1.0);
  for (size_t index = 0, count = view.portions.size(); index < count; ++index) {
    if (view.portions[index].use != TimeUse::kSharedWait) continue;
    Portion part = view.portions[index];
    part.activity = Activity::kRanks;
    part.ns *= for_ranks;
    view.portions[index].ns -= part.ns;
    view.portions.push_back(part);
  }
}

}  // namespace

Heading heading_of(Activity activity) {
  if (activity == Activity::kData) return Heading::kData;
  if (activity == Activity::kGpu) return Heading::kGpu;
  return activity == Activity::kRanks ? Heading::kRanks : Heading::kHost;
}

double StepView::ns() const {
  double sum = 0;
  for (const Portion& portion : portions) sum += portion.ns;
  return sum;
}

double StepView::ns_of(Heading heading) const {
  double sum = 0;
  for (const Portion& portion : portions) sum += heading_of(portion.activity) == heading ? portion.ns : 0;
  return sum;
}

std::vector<StepView> typical_views(const Processes& team, Locator& locator) {
  // After a slowdown, take the typical step from the steps since then.
  const std::optional<Slowdown> slowdown = slowdown_of(team.front()->time);
  const uint64_t from_step = slowdown ? slowdown->step : 0;
  std::vector<TimeUses> steps;
  std::vector<TimeUses> means;
  for (const Process* process : team) {
    steps.push_back(typical_step(process->time, from_step));
    if (const auto mean = mean_if_waits_recur(process->time, from_step, steps.back())) means.push_back(*mean);
  }
  // If only some ranks have recurring waits, they are waiting for another rank's checkpoint.
  const bool waits_recur = means.size() == team.size();
  if (waits_recur) steps = means;
  const double least_wait_ns = quantile_of(steps, 0, gpu_waits);
  std::vector<StepView> views;
  for (size_t index = 0; index < team.size(); ++index) {
    std::vector<Portion> portions = time_spent(*team[index], locator, from_step).portions;
    for (Portion& portion : portions) {
      if (!waits_recur || !is_wait(portion.use)) portion.ns = portion.steady_ns;
    }
    views.push_back(view_of(*team[index], std::move(portions), steps[index], true));
    set_apart_waits_for_ranks(steps[index], least_wait_ns, views.back());
  }
  return views;
}

StepView slowest_view(const Processes& team, Locator& locator) {
  const auto slowest_ns = [](const Process* process) { return process->time.slowest.each.total(); };
  const double longest_ns = quantile_of(team, 1, slowest_ns);
  const Process& process = *std::ranges::max(team, {}, [&](const Process* one) {
    return std::pair(slowest_ns(one) >= longest_ns * 0.7, one->time.slowest.each.host());
  });
  const StepSpan& step = process.time.slowest;
  std::vector<Portion> portions = time_spent(process, locator).portions;
  for (Portion& portion : portions) {
    const bool was_at_its_longest = portion.total != nullptr && portion.total->most_step == step.first_step;
    portion.ns = was_at_its_longest ? portion.share * portion.total->most_ns / step.steps : portion.steady_ns;
  }
  StepView view = view_of(process, std::move(portions), step.each, false);
  view.step = step.first_step;
  double least_wait_ns = gpu_waits(step.each);
  for (const Process* other : team) {
    if (const StepSpan* same = span_at(other->time.recent, step.first_step))
      least_wait_ns = std::min(least_wait_ns, gpu_waits(same->each));
  }
  set_apart_waits_for_ranks(step.each, least_wait_ns, view);
  return view;
}

}  // namespace gputrace
