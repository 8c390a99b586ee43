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

// A wait behind a collective is the GPU's as far as every rank of the team has it, and otherwise for other ranks.
std::vector<StepView> typical_views(const Processes& team, Locator& locator);
// On the rank that was longest in coming.
StepView slowest_view(const Processes& team, Locator& locator);

}  // namespace gputrace
