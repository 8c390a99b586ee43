// What differs between a good run and a bad one.
#pragma once

#include "analyzers/model/job.hpp"

namespace gputrace {

struct Difference {
  // Those that can cause the others come first.
  enum class Kind { kVersion, kLibrary, kSetting, kMachine, kWork, kTime, kMemory };

  Kind kind;
  std::string what;
  std::string good;  // Empty where that run has no such thing, as is the next.
  std::string bad;
  bool matters = true;               // Otherwise two runs of one job differ in it too.
  const Process* process = nullptr;  // Of the bad run, as is the next.
  std::optional<Frame> frame;
};
using Differences = std::vector<Difference>;

struct Side {
  const Job& job;
  Locator& locator;
  Processes suspects;  // Whom its own report accuses.
};

struct Comparison {
  Differences differences;                // The likeliest cause first.
  std::vector<std::string> not_compared;  // And why.
};
Comparison compare(const Side& good, const Side& bad);

// The same rank, or the same worker, in each run.
struct Twins {
  const Process& good;
  const Process& bad;
};

// The parts of a comparison. Each adds to it.
void compare_setups(const Side& good, const Side& bad, const std::vector<Twins>& twins, Comparison& comparison);
void compare_work(const Side& good, const Side& bad, const std::vector<Twins>& twins, Comparison& comparison);
void compare_time(const Side& good, const Side& bad, const std::vector<Twins>& twins, Comparison& comparison);
void compare_memory(const Side& good, const Side& bad, const std::vector<Twins>& twins, Comparison& comparison);

}  // namespace gputrace
