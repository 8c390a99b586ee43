// Decides which side is at fault when ranks make different calls. Direct evidence outranks the majority vote.
#pragma once

#include "analyzers/model/gathering.hpp"
#include "analyzers/model/job.hpp"

namespace gputrace {

// Ranks that made the same call, where others made another.
using Side = std::vector<Gathering::Party>;

struct Departure {
  enum class Ground {
    kNone,       // Nothing tells the sides apart.
    kInHandler,  // The side makes its call while an exception is in flight.
    kCaughtError,
    kSkippedSteps,  // The side has more often caught an exception whose handler skips collectives.
    kRankCondition,
    kLongerLoop,
    kEarlierError,  // Only this side caught an error, but it went on as usual for a while.
    kBrokenHabit,   // In its earlier steps the side did as the others do now.
    kVote,
  };

  Ground ground = Ground::kNone;
  std::vector<size_t> sides;  // The indices of the guilty sides.
  bool is_certain = false;
};

// Pass this as `undecided` where the sizes of the sides mean nothing, as for the stages of a pipeline.
inline constexpr size_t kNoVote = 1 << 30;

// `undecided` ranks have not shown their side, and could still turn the vote.
Departure find_departure(Locator& locator, const std::vector<Side>& sides, size_t undecided);

// An exception that a process caught, or a failed allocation that it recovered from.
struct Caught {
  const Exception* exception = nullptr;
  const Call* call = nullptr;

  explicit operator bool() const { return exception != nullptr || call != nullptr; }
};
Caught caught_between(const Process& process, int64_t after_ns, int64_t before_ns);
// What the process caught between its previous operation, on any communicator, and this one.
Caught caught_before(const Process& process, const Operation& operation);

}  // namespace gputrace
