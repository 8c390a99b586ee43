// Time that a job loses in every step, with its cause. Each rank's times are by its own clock, so only durations are
// compared.
#pragma once

#include "analyzers/profile/pace.hpp"
#include "analyzers/profile/time_spent.hpp"

namespace gputrace {

struct Loss {
  enum class Who { kSomeRanks, kRanksInTurn, kAll };

  Who who;
  Activity cause;  // kGpu if kernels take longer; kRanks if it may be either the kernels or the links.
  Processes team;
  Processes culprits;
  const Process* shown = nullptr;  // The process to which `line` belongs.
  std::optional<Line> line;
  double ns = 0;  // Of each step, on average.
  double step_ns = 0;
  double steps = 0;
  double late_steps = 0;
  bool is_upper_bound = false;  // The GPU may have been busy for a part of `ns`.
  bool is_named = false;        // The cause is one that no healthy job has.
  bool by_kernel_times = false;
  std::optional<Slowdown> slowdown;

  double share() const { return step_ns > 0 ? std::min(ns / step_ns, 1.0) : 0; }
  // Whether the loss is large, has `is_named` set, and has lasted too long to be chance.
  bool is_serious() const;
};

// At most one for each team and each Who. Those too small for a note are left out.
std::vector<Loss> losses_of(const Job& job, Locator& locator);

// Why NVML found that process's GPU slowed for much of the run; empty if it did not.
std::string throttling_of(const Job& job, const Process& process);

}  // namespace gputrace
