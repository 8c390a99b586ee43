// When ranks disagree: who left the others. Evidence outranks the vote.
#pragma once

#include "analyzers/model/gathering.hpp"
#include "analyzers/model/job.hpp"

namespace gputrace {

// Ranks that made the same call, where others made another.
using Side = std::vector<Gathering::Party>;

struct Departure {
  enum class Ground {
    kNone,       // Nothing tells the sides apart.
    kInHandler,  // It makes its call while an exception is in flight.
    kCaughtError,
    kSkippedSteps,  // It has more often caught an exception whose handler leaves out collectives.
    kRankCondition,
    kLongerLoop,
    kEarlierError,  // It alone caught one, but went on as usual for a while.
    kBrokenHabit,   // In its earlier steps it did as the others do now.
    kVote,
  };

  Ground ground = Ground::kNone;
  std::vector<size_t> sides;  // The guilty ones.
  bool is_certain = false;
};

// For sides whose sizes say nothing, such as the stages of a pipeline.
inline constexpr size_t kNoVote = 1 << 30;

// `undecided` ranks have not shown their side, and could still turn the vote.
Departure find_departure(Locator& locator, const std::vector<Side>& sides, size_t undecided);

// An exception that the process caught in that time, or an allocation that failed and that it got over.
struct Caught {
  const Exception* exception = nullptr;
  const Call* call = nullptr;

  explicit operator bool() const { return exception != nullptr || call != nullptr; }
};
Caught caught_between(const Process& process, int64_t after_ns, int64_t before_ns);
// Since its operation before this one, on any communicator.
Caught caught_before(const Process& process, const Operation& operation);

}  // namespace gputrace
