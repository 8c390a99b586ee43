// One step of one process, divided up for a reader.
#pragma once

#include "analyzers/profile/time_spent.hpp"

namespace gputrace {

enum class Heading { kData, kHost, kGpu, kRanks };
inline constexpr std::string_view kHeadingNames[] = {"data", "host", "gpu", "ranks"};
inline constexpr std::string_view kHeadingWords[] = {"waiting for data", "the host's own work", "waiting for the GPU",
                                                     "waiting for other ranks"};
Heading heading_of(Activity activity);

struct StepView {
  const Process* process = nullptr;
  std::optional<uint64_t> step;   // None for a typical one.
  std::vector<Portion> portions;  // Only their `ns` is about this step.

  double ns() const;
  double ns_of(Heading heading) const;
};

// Of a wait behind a collective, the part that every rank of the team has counts as waiting for the GPU, and the rest
// as waiting for other ranks.
std::vector<StepView> typical_views(const Processes& team, Locator& locator);
// The slowest step, on the rank whose host spent longest on it.
StepView slowest_view(const Processes& team, Locator& locator);

}  // namespace gputrace
