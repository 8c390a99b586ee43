#include "analyzers/blame/departure.hpp"

#include <algorithm>
#include <functional>
#include <span>

#include "analyzers/blame/habits.hpp"
#include "analyzers/blame/reasons.hpp"

namespace gputrace {
namespace {

using Ground = Departure::Ground;
using Party = Gathering::Party;
using Sides = std::vector<size_t>;

constexpr size_t kMostAsked = 4;  // Ranks examined on each side.
constexpr size_t kMostSides = 64;
constexpr size_t kLately = 256;  // A rank strayed lately if it did so within this many calls.
constexpr size_t kSteady = 1 << 20;
constexpr size_t kUnknown = kSteady + 1;

// What their own histories say about the ranks of a side.
struct Conduct {
  size_t regularity = 0;  // For how many calls the ranks have repeated an earlier sequence.
  bool skips = false;     // The ranks have left out exactly the call that another side makes.
  bool has_just_caught = false;
  bool has_ever_caught = false;
};

Conduct conduct_of(const Party& party, const std::vector<Side>& sides) {
  if (party.operation == nullptr) return {kUnknown};
  const Habit habit = habit_of(party);
  const auto makes_omitted_call = [&](const Side& side) {
    const Party& other = side.front();
    return other.operation != nullptr && other.member->communicator == habit.omitted_on->communicator &&
           other.operation->signature() == habit.omitted->signature() && other.member != party.member;
  };
  const auto has_caught_since = [&](int64_t time_ns) {
    // Exceptions caught during start-up, before the rank's first communicator, are too early to be the reason.
    const int64_t joined_ns = party.process->members.front().began_ns;
    return static_cast<bool>(caught_between(*party.process, std::max(time_ns, joined_ns), party.operation->called_ns));
  };
  const bool strayed_lately = !habit.is_steady && habit.length < kLately;
  return {.regularity = habit.is_steady ? kSteady : habit.length,
          .skips = habit.omitted != nullptr && std::ranges::any_of(sides, makes_omitted_call),
          .has_just_caught = has_caught_since(
              strayed_lately ? habit.since_ns : previous_operation_ns(*party.process, party.operation->called_ns)),
          .has_ever_caught = has_caught_since(0)};
}

Conduct conduct_of(const Side& side, const std::vector<Side>& sides) {
  Conduct common = conduct_of(side.front(), sides);
  for (const Party& party : std::span(side).first(std::min(side.size(), kMostAsked)).subspan(1)) {
    const Conduct conduct = conduct_of(party, sides);
    common.regularity = std::max(common.regularity, conduct.regularity);
    common.skips &= conduct.skips;
    common.has_just_caught &= conduct.has_just_caught;
    common.has_ever_caught &= conduct.has_ever_caught;
  }
  return common;
}

// The indices of the items that satisfy the predicate, or none if all of them do.
template <class Item, class Predicate>
Sides singled_out(const std::vector<Item>& items, Predicate predicate) {
  Sides chosen;
  for (size_t side = 0; side < items.size(); ++side) {
    if (std::invoke(predicate, items[side])) chosen.push_back(side);
  }
  return chosen.size() < items.size() ? chosen : Sides();
}

// The side that broke its usual sequence of calls much more recently than all others, or else the sides that skipped a
// call.
Sides habit_breakers(const std::vector<Conduct>& conducts) {
  const size_t least = std::ranges::min(conducts, {}, &Conduct::regularity).regularity;
  const bool stands_out = std::ranges::all_of(conducts, [&](const Conduct& conduct) {
    return conduct.regularity == least || (conduct.regularity > 2 * least + 1 && conduct.regularity != kUnknown);
  });
  const Sides odd = singled_out(conducts, [&](const Conduct& conduct) { return conduct.regularity == least; });
  return stands_out && odd.size() == 1 ? odd : singled_out(conducts, &Conduct::skips);
}

// The sides of which `holds(party, other)` is true against the largest other side.
template <class Predicate>
Sides singled_out_against_others(const std::vector<Side>& sides, Predicate holds) {
  constexpr size_t kMostCompared = 8;
  if (sides.size() > kMostCompared) return {};
  return singled_out(sides, [&](const Side& side) {
    const Side& others =
        *std::ranges::max_element(sides, {}, [&](const Side& one) { return &one != &side ? one.size() : 0; });
    return std::ranges::all_of(std::span(side).first(std::min(side.size(), kMostAsked)), [&](const Party& party) {
      return party.operation != nullptr && others.front().operation != nullptr && holds(party, others.front());
    });
  });
}

// Where no majority decides, the source code may: a branch on the rank, or a loop that one side stays in for longer.
Departure departure_by_source(Locator& locator, const std::vector<Side>& sides) {
  const Sides under_condition = singled_out_against_others(
      sides, [&](const Party& party, const Party& other) { return rank_condition(locator, party, other).has_value(); });
  if (!under_condition.empty()) return {Ground::kRankCondition, under_condition};
  const Sides in_loop = singled_out_against_others(
      sides, [&](const Party& party, const Party& other) { return longer_loop(locator, party, other).has_value(); });
  return in_loop.empty() ? Departure{} : Departure{Ground::kLongerLoop, in_loop};
}

}  // namespace

Departure find_departure(Locator& locator, const std::vector<Side>& sides, size_t undecided) {
  std::vector<size_t> sizes;
  std::ranges::transform(sides, std::back_inserter(sizes), &Side::size);
  std::ranges::sort(sizes, std::greater());
  const Sides minority =
      singled_out(sides, [&](const Side& side) { return sizes[0] == sizes[1] || side.size() < sizes[0]; });
  const bool vote_is_final = sizes[0] > sizes[1] + undecided;
  if (sides.size() > kMostSides) return {minority.empty() ? Ground::kNone : Ground::kVote, minority, vote_is_final};

  const Sides in_handler = singled_out_against_others(sides, [](const Party& party, const Party&) {
    return exception_in_flight(*party.process, *party.operation) != nullptr;
  });
  if (!in_handler.empty()) {
    // An ordinary `except` block may be the program's usual path, so this is certain only for a side that is cleaning
    // up.
    const Party& party = sides[in_handler.front()].front();
    return {Ground::kInHandler, in_handler, is_tidying_up(Path(locator, *party.process, party.operation->site))};
  }

  std::vector<Conduct> conducts;
  conducts.reserve(sides.size());
  for (const Side& side : sides) conducts.push_back(conduct_of(side, sides));
  const Sides breakers = habit_breakers(conducts);
  const Sides catchers = singled_out(conducts, [&](const Conduct& conduct) {
    return conduct.has_just_caught && (conduct.regularity != kSteady || breakers.empty());
  });
  if (!catchers.empty()) return {Ground::kCaughtError, catchers, catchers == minority && vote_is_final};
  const Sides skippers = singled_out_against_others(sides, [&](const Party& party, const Party& other) {
    return skipping_exceptions(locator, *party.process, *other.process) != nullptr;
  });
  if (!skippers.empty()) return {Ground::kSkippedSteps, skippers, skippers == minority && vote_is_final};
  if (minority.empty() || undecided == kNoVote) {
    if (Departure departure = undecided != kNoVote ? departure_by_source(locator, sides) : Departure{};
        !departure.sides.empty())
      return departure;
    if (!breakers.empty()) return {Ground::kBrokenHabit, breakers};
    const Sides late_catchers = singled_out(conducts, &Conduct::has_ever_caught);
    return late_catchers.empty() ? Departure{} : Departure{Ground::kEarlierError, late_catchers};
  }
  // The majority may break its habit for a good reason, such as the end of a loop or a periodic evaluation. So a habit
  // that contradicts the vote only makes the vote uncertain.
  const bool is_contradicted = !breakers.empty() && breakers != minority;
  return {Ground::kVote, minority,
          !is_contradicted && (vote_is_final || (breakers == minority && undecided < sizes[0]))};
}

Caught caught_between(const Process& process, int64_t after_ns, int64_t before_ns) {
  const auto is_in_window = [&](int64_t time_ns) { return time_ns > after_ns && time_ns < before_ns; };
  for (auto exception = process.exceptions.rbegin(); exception != process.exceptions.rend(); ++exception) {
    const bool was_caught = exception->how == Raised::kReported || exception->how == Raised::kThrown;
    const bool is_a_stop = exception->means(Meaning::kInterrupted) || exception->means(Meaning::kExitRequest);
    if (was_caught && !is_a_stop && is_in_window(exception->time_ns)) return {&*exception};
  }
  for (auto call = process.calls.rbegin(); call != process.calls.rend(); ++call) {
    const bool ran_out = call->failed() && !call->is_nccl() && call->result == cuda_result::kOutOfMemory;
    if (ran_out && is_in_window(call->begin_ns)) return {nullptr, &*call};
  }
  return {};
}

Caught caught_before(const Process& process, const Operation& operation) {
  const int64_t previous_ns = previous_operation_ns(process, operation.called_ns);
  const int64_t joined_ns = process.members.empty() ? 0 : process.members.front().began_ns;
  return caught_between(process, std::max(previous_ns, joined_ns), operation.called_ns);
}

}  // namespace gputrace
