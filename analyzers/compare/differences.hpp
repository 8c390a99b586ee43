// What differs between a good run and a bad one.
#pragma once

#include "analyzers/model/job.hpp"

namespace gputrace {

struct Difference {
  // Those that can cause the others come first.
  enum class Kind { kVersion, kLibrary, kSetting, kMachine, kWork, kTime, kMemory };

  Kind kind;
  std::string what;
  std::string good;  // `good` and `bad` are empty if that run has no such thing.
  std::string bad;
  bool matters = true;               // False if any two runs of one job may differ in this.
  const Process* process = nullptr;  // `process` and `frame` belong to the bad run.
  std::optional<Frame> frame;
};
using Differences = std::vector<Difference>;

struct Side {
  const Job& job;
  Locator& locator;
  Processes suspects;  // The processes that this run's own report accuses.
};

struct Comparison {
  Differences differences;                // The likeliest cause first.
  std::vector<std::string> not_compared;  // What could not be compared, and why.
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
