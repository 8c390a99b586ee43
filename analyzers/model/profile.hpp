// Where a process's time and memory went, over its whole run.
#pragma once

#include <array>
#include <numeric>
#include <optional>
#include <vector>

#include "analyzers/model/units.hpp"
#include "tracer/values/time_use.hpp"

namespace gputrace {

// Nanoseconds, by TimeUse.
struct TimeUses {
  std::array<float, kTimeUses> ns{};

  float& operator[](TimeUse use) { return ns[static_cast<size_t>(use)]; }
  float operator[](TimeUse use) const { return ns[static_cast<size_t>(use)]; }
  double total() const { return std::accumulate(ns.begin(), ns.end(), 0.0); }
  double waits() const { return (*this)[TimeUse::kOwnWait] + (*this)[TimeUse::kSharedWait] + (*this)[TimeUse::kNccl]; }
  double host() const { return total() - waits(); }
};

// One step, or several in a row.
struct StepSpan {
  uint64_t first_step = 0;
  uint32_t steps = 0;
  uint32_t longest = 0;  // The id of the TimeAtSite with the longest stretch that was no wait.
  TimeUses each;         // Of one step, on average.
  float kernel_ns = -1;  // For how long the GPU ran kernels other than NCCL's; negative if that is unknown.
};

// One use of time at one place, in all steps after the warm-up.
struct TimeAtSite {
  struct Class {
    uint32_t steps;
    float ns;  // Of all of them.
  };
  struct Samples {
    Site site;
    uint32_t count;
  };

  uint32_t id = 0;
  TimeUse use = TimeUse::kWork;
  Site site;    // Of the call, or of the one that ended the stretch.
  Site before;  // Of the call before a pause.
  double ns = 0;
  double idle_ns = 0;        // The part in which the GPU had nothing to do.
  double outlasting_ns = 0;  // The part during which it ran out of work, at an unknown moment.
  uint64_t calls = 0;
  uint64_t last_step = 0;
  double most_ns = 0;                             // In one step,
  uint64_t most_step = 0;                         // and which that was.
  std::array<Class, kDurationClasses> classes{};  // The steps by what they spent here, the least first.
  std::vector<Samples> samples;                   // Where the process was seen to be meanwhile.
};

struct TimeProfile {
  StepBasis basis = StepBasis::kNone;
  uint64_t first_warm_step = 0;
  uint64_t open_step = 0;
  std::vector<StepSpan> whole;  // Oldest first, as is the next.
  std::vector<StepSpan> recent;

  // After the warm-up.
  uint64_t measured_steps = 0;
  TimeUses mean;
  double outlasting_work_ns = 0;
  double open_wait_ns = 0;  // Since the last step.
  StepSpan slowest;
  std::vector<TimeAtSite> sites;

  // As shares of the time: the driving thread was ready but had no CPU; its cgroup was out of quota.
  double queued_share = 0;
  double throttled_share = 0;

  bool is_training() const { return basis >= StepBasis::kBackward; }
};

struct MemoryAtSite {
  Site site;
  uint64_t bytes = 0;
  uint64_t blocks = 0;
  uint64_t at_peak = 0;  // When the process held most of this GPU.
  uint64_t settled = 0;  // After the warm-up.
};

// What a process has allocated on one GPU.
struct MemoryProfile {
  struct Span {
    uint64_t most;
    uint64_t last;
  };

  int ordinal = kNoDevice;
  uint64_t bytes = 0;
  uint64_t peak = 0;
  std::optional<uint64_t> peak_step;
  uint64_t span_steps = 1;
  std::vector<Span> spans;  // From step 0 to the last. Empty without steps.
  std::vector<MemoryAtSite> sites;
};

}  // namespace gputrace
