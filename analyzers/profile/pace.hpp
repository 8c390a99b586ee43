// How long a job's steps take, and whether that has changed.
#pragma once

#include <algorithm>

#include "analyzers/model/job.hpp"

namespace gputrace {

// The value below which that share of them lies; zero if there are none.
inline double quantile(std::vector<double> values, double share) {
  if (values.empty()) return 0;
  const auto chosen = values.begin() + static_cast<ptrdiff_t>(share * static_cast<double>(values.size() - 1));
  std::nth_element(values.begin(), chosen, values.end());
  return *chosen;
}

template <class Items, class Measure>
double quantile_of(const Items& items, double share, Measure measure) {
  std::vector<double> values;
  values.reserve(items.size());
  for (const auto& item : items) values.push_back(measure(item));
  return quantile(std::move(values), share);
}

// Processes whose steps can be compared: the ranks of one world that count alike and exchange data as they go. Any
// other process with steps is a team of its own. The largest comes first.
std::vector<Processes> teams_of(const Job& job);

// The latest steps from that one on, without the warm-up.
std::vector<StepSpan> recent_steps(const TimeProfile& time, uint64_t from_step = 0);
// The mean of the middle half of those steps, by duration.
TimeUses typical_step(const TimeProfile& time, uint64_t from_step = 0);
// Null if none holds that step.
const StepSpan* span_at(const std::vector<StepSpan>& spans, uint64_t step);

// A lasting increase in step time that began at `step`.
struct Slowdown {
  uint64_t step;
  TimeUses before;  // A typical step before the slowdown, and one after it.
  TimeUses after;
};
std::optional<Slowdown> slowdown_of(const TimeProfile& time);

}  // namespace gputrace
