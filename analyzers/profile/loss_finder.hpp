// The ways in which one team can lose time, each measured over the same steps.
#pragma once

#include "analyzers/profile/losses.hpp"

namespace gputrace {

class LossFinder {
 public:
  LossFinder(const Job& job, const Processes& team, Locator& locator, uint64_t from_step);

  // These three need several ranks.
  std::optional<Loss> of_slow_hosts() const;
  std::optional<Loss> of_slow_gpus() const;
  std::optional<Loss> of_ranks_in_turn() const;
  std::optional<Loss> of_all() const;

 private:
  Loss blank(Loss::Who who, Activity cause, const TimeSpent& shown) const;
  // Adds the line with most of the cause's lost time.
  void add_line(const TimeSpent& spent, Loss& loss) const;
  double lost_ns(const TimeSpent& spent, Activity cause) const;
  double steady_ns(const TimeSpent& spent, Activity cause) const;
  bool is_named_for_all(const TimeSpent& spent, const Loss& loss) const;
  bool may_be_serving(const TimeSpent& spent) const;

  const Job& job_;
  const Processes& team_;
  Locator& locator_;
  uint64_t from_step_;
  std::vector<TimeSpent> ranks_;
  double step_ns_ = 0;
  bool is_pipeline_ = false;  // A pipeline's stages differ by design, and are idle in turn.
};

}  // namespace gputrace
