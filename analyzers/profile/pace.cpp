#include "analyzers/profile/pace.hpp"

#include <cmath>

namespace gputrace {
namespace {

double duration_of(const StepSpan& span) { return span.each.total(); }

std::vector<StepSpan> spans_from(const std::vector<StepSpan>& spans, uint64_t step) {
  return {std::ranges::lower_bound(spans, step, {}, &StepSpan::first_step), spans.end()};
}

TimeUses typical_of(const std::vector<StepSpan>& spans) {
  const double low = quantile_of(spans, 0.25, duration_of), high = quantile_of(spans, 0.75, duration_of);
  TimeUses mean;
  float count = 0;
  for (const StepSpan& span : spans) {
    if (duration_of(span) < low || duration_of(span) > high) continue;
    ++count;
    for (size_t use = 0; use < kTimeUses; ++use) mean.ns[use] += (span.each.ns[use] - mean.ns[use]) / count;
  }
  return mean;
}

// The split that leaves the least variance on its two sides. Logarithms keep a checkpoint from deciding it.
size_t best_split(const std::vector<StepSpan>& spans, size_t margin) {
  std::vector<double> sums{0};
  for (const StepSpan& span : spans) sums.push_back(sums.back() + std::log(duration_of(span) + 1));
  const auto gain = [&](size_t split) {
    const auto before = static_cast<double>(split), after = static_cast<double>(spans.size() - split);
    return ((sums.back() - sums[split]) / after - sums[split] / before) * std::sqrt(before * after);
  };
  size_t best = margin;
  for (size_t split = margin; split + margin <= spans.size(); ++split) {
    if (gain(split) > gain(best)) best = split;
  }
  return best;
}

std::optional<Slowdown> slowdown_in(const std::vector<StepSpan>& spans) {
  constexpr size_t kFewestSpans = 6;
  constexpr double kLeastRatio = 1.15;
  if (spans.size() < 2 * kFewestSpans) return std::nullopt;
  const auto split = spans.begin() + static_cast<ptrdiff_t>(best_split(spans, kFewestSpans));
  const std::vector<StepSpan> before(spans.begin(), split), after(split, spans.end());
  const std::vector<StepSpan> latest(spans.end() - kFewestSpans, spans.end());
  const double slow_before = quantile_of(before, 0.75, duration_of) * kLeastRatio;
  if (quantile_of(after, 0.2, duration_of) < slow_before || quantile_of(latest, 0.5, duration_of) < slow_before)
    return std::nullopt;
  return Slowdown{split->first_step, typical_of(before), typical_of(after)};
}

bool exchanges_data(const Process& process) {
  constexpr uint64_t kMostStepsApart = 16;
  uint64_t operations = 0;
  for (const Member& member : process.members)
    operations += member.size > 1 ? member.collective_count + member.transfer_count : 0;
  // An NCCL that is linked statically shows only by its kernels.
  for (const auto& [id, kernel] : process.kernels)
    operations += process.members.empty() && kernel.meanings.has(Meaning::kIsNccl) ? kernel.launches : 0;
  return operations > process.time.measured_steps / kMostStepsApart;
}

}  // namespace

std::vector<Processes> teams_of(const Job& job) {
  std::map<std::pair<int, StepBasis>, Processes> worlds;
  std::vector<Processes> teams;
  for (const auto& process : job.processes) {
    if (process->time.measured_steps == 0) continue;
    if (process->rank && exchanges_data(*process))
      worlds[{process->world, process->time.basis}].push_back(process.get());
    else
      teams.push_back({process.get()});
  }
  const auto steps_of = [](const Process* process) { return static_cast<double>(process->time.open_step); };
  for (const auto& [key, ranks] : worlds) {
    // A rank that counts many more steps, or fewer, runs another loop.
    const double usual = quantile_of(ranks, 0.5, steps_of);
    Processes team;
    for (const Process* process : ranks) {
      if (std::abs(steps_of(process) - usual) <= usual / 4 + 2)
        team.push_back(process);
      else
        teams.push_back({process});
    }
    teams.push_back(std::move(team));
  }
  std::ranges::stable_sort(teams, std::greater(), [&](const Processes& team) {
    return std::tuple(team.front()->time.is_training(), team.size(), steps_of(team.front()));
  });
  return teams;
}

std::vector<StepSpan> recent_steps(const TimeProfile& time, uint64_t from_step) {
  return spans_from(time.recent, std::max(from_step, time.first_warm_step));
}

TimeUses typical_step(const TimeProfile& time, uint64_t from_step) { return typical_of(recent_steps(time, from_step)); }

const StepSpan* span_at(const std::vector<StepSpan>& spans, uint64_t step) {
  // Most spans are single steps.
  if (const uint64_t index = spans.empty() ? 0 : step - spans.front().first_step;
      index < spans.size() && spans[index].first_step == step)
    return &spans[index];
  const auto after = std::ranges::upper_bound(spans, step, {}, &StepSpan::first_step);
  return after != spans.begin() && step - after[-1].first_step < after[-1].steps ? &after[-1] : nullptr;
}

std::optional<Slowdown> slowdown_of(const TimeProfile& time) {
  // The latest steps are known one by one, which dates a change among them exactly.
  const std::optional<Slowdown> lately = slowdown_in(recent_steps(time));
  const std::optional<Slowdown> ever = slowdown_in(spans_from(time.whole, time.first_warm_step));
  const auto ratio = [](const Slowdown& one) { return one.after.total() / (one.before.total() + 1); };
  return lately && (!ever || ratio(*lately) > ratio(*ever) * 0.8) ? lately : ever;
}

}  // namespace gputrace
