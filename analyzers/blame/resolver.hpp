// The only place that folds findings into each other, orders them, and names their victims.
#pragma once

#include "analyzers/blame/wait_graph.hpp"
#include "analyzers/model/finding.hpp"

namespace gputrace {

// How far back in the chain from cause to symptom a rule's findings lie. If two findings explain the same thing, the
// one with the earlier depth is kept.
enum class Depth {
  kHardware,
  kSetUp,         // The process could not have worked, as it was installed or started.
  kMisuse,        // A mistake in the program, of which the failure is a consequence.
  kEarlierWork,   // The failure belongs to an earlier call than the one that reported it.
  kRefusal,       // The failure itself, and its circumstances.
  kDisagreement,  // Ranks disagree, and then hang, time out or die.
  kDeath,
  kTransport,
  kCycle,
  kStuckGpu,  // The GPU's rank misses later collectives, and holds up those that it has called.
  kAbsence,
  kStall,
  kUnexplained,
  kObservation,  // The finding explains no failure or hang.
};

struct Proposal {
  Finding finding;
  Depth depth;
};

// The root cause first, then other errors, warnings and notes.
Findings resolve(const Job& job, const WaitGraph& waits, Locator& locator, std::vector<Proposal> proposals);

}  // namespace gputrace
