#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/absentees.hpp"

namespace gputrace::rules::deadlock {
namespace {

Processes processes_of(const Cycle::Side& side) {
  Processes processes;
  for (const Gathering::Party& party : side.parties) processes.push_back(party.process);
  return processes;
}

std::string name_for(const Analysis& analysis, const Gathering& gathering, const Process& process) {
  const auto own = std::ranges::find(gathering.parties, &process, &Gathering::Party::process);
  const Gathering::Party& party = own != gathering.parties.end() ? *own : gathering.parties.front();
  std::string call = party.operation != nullptr ? describe(*party.process, *party.operation) : subject_of(gathering);
  if (party.site.is_known() || process.provenance.is_traced)
    call += " at " + analysis.where(*party.process, party.site);
  if (gathering.communicator == nullptr) return call;
  return fmt::format("{} (on {})", call, communicator_name(analysis.locator, *gathering.communicator));
}

std::string describe(const Analysis& analysis, const Cycle::Side& side) {
  if (!side.gathering->absent.empty()) return describe(analysis.locator, *side.gathering);
  const Process& first = *side.parties.front().process;
  const std::string start =
      fmt::format("{} queued {}", names_of(processes_of(side)), name_for(analysis, *side.gathering, first));
  return side.then != nullptr ? fmt::format("{} before {}", start, name_for(analysis, *side.then, first)) : start;
}

// In a long cycle, as in a pipeline, ranks are at different calls by design. So the only vote is between the ranks
// inside NCCL and those outside it.
Departure departure_in_long_cycle(Locator& locator, const Cycle& cycle, const std::vector<Side>& sides) {
  size_t ranks = 0;
  for (const Side& side : sides) ranks += side.size();
  const Departure departure = find_departure(locator, sides, kNoVote);
  for (size_t side = 0; side < sides.size() && departure.ground != Departure::Ground::kCaughtError; ++side) {
    if (cycle.sides[side].gathering->kind == Gathering::Kind::kHost && 2 * sides[side].size() < ranks)
      return {Departure::Ground::kVote, {side}};
  }
  return departure.ground != Departure::Ground::kVote ? departure : Departure{};
}

// Only ranks that belong to both groups had the choice between the two calls, so their vote counts first.
Departure departure_between_two(Locator& locator, const Cycle& cycle, std::vector<Side>& sides) {
  std::vector<Side> choosers = sides;
  for (size_t side = 0; side < 2; ++side) {
    const Communicator* other = cycle.sides[1 - side].gathering->communicator;
    if (other == nullptr) return find_departure(locator, sides, 0);
    if (!other->complete()) continue;
    std::set<const Process*> members;
    for (const Member* member : other->members) members.insert(member->process);
    std::erase_if(choosers[side], [&](const Gathering::Party& party) { return !members.contains(party.process); });
  }
  const bool has_bystanders = choosers[0].size() + choosers[1].size() < sides[0].size() + sides[1].size();
  if (!has_bystanders) return find_departure(locator, sides, 0);
  if (!choosers[0].empty() && !choosers[1].empty()) {
    if (Departure departure = find_departure(locator, choosers, 0); departure.is_certain) {
      sides = choosers;
      return departure;
    }
  }
  Departure departure = find_departure(locator, sides, 0);
  departure.is_certain &= departure.ground != Departure::Ground::kVote;
  return departure;
}

// Returns the side to point at.
const Cycle::Side& blame(Locator& locator, const Cycle& cycle, Finding& finding) {
  // Without a culprit, the smallest side is the likeliest, and a call outside NCCL the least usual.
  const Cycle::Side& smallest = *std::ranges::min_element(cycle.sides, {}, [](const Cycle::Side& side) {
    return std::pair(side.parties.size(), side.gathering->kind != Gathering::Kind::kHost);
  });
  if (cycle.sides.size() < 2) return smallest;
  std::vector<Side> sides;
  std::ranges::transform(cycle.sides, std::back_inserter(sides), &Cycle::Side::parties);
  const Departure departure =
      sides.size() == 2 ? departure_between_two(locator, cycle, sides) : departure_in_long_cycle(locator, cycle, sides);
  if (departure.sides.empty()) return smallest;
  if (!departure.is_certain) {
    finding.confidence = Confidence::kProbable;
    finding.evidence.push_back(describe(departure));
  }
  for (const size_t side : departure.sides) {
    for (const Gathering::Party& party : sides[side])
      finding.culprits.push_back({party.process, party.member != nullptr ? party.member->device : kNoDevice});
  }
  return cycle.sides[departure.sides.front()];
}

Finding describe_cycle(const Analysis& analysis, const Cycle& cycle) {
  constexpr size_t kMostShown = 6;
  Finding finding{.confidence = proven_if(cycle.is_certain)};
  Processes& stuck = finding.explains.standstills;
  for (const Cycle::Side& side : cycle.sides) {
    std::ranges::copy(processes_of(side), std::back_inserter(stuck));
    if (finding.evidence.size() < kMostShown) finding.evidence.push_back(describe(analysis, side));
  }
  const bool all_was_called =
      std::ranges::all_of(cycle.sides, [](const Cycle::Side& side) { return side.gathering->absent.empty(); });
  finding.summary =
      fmt::format("{}{} {}{}", in_rank_order(stuck).size() == 1 ? "the threads or streams of " : "", names_of(stuck),
                  cycle.is_certain ? "" : "probably ",
                  all_was_called ? "queued the same operations in opposite orders, so each waits for the other"
                                 : "wait for each other in a cycle");
  finding.fix =
      "make all ranks use their groups in one order, Gloo's too; put sends and receives that cross in one group "
      "(batch_isend_irecv)";
  const bool timed_out = analysis.job.was_timed_out() ||
                         std::ranges::any_of(stuck, [](const Process* one) { return one->gave_up_ns.has_value(); }) ||
                         analysis.timed_out(analysis.waits.waiting_for(stuck).waiters);
  finding.severity = cycle.is_certain || timed_out ? Severity::kError : Severity::kWarning;
  const Gathering::Party& shown = blame(analysis.locator, cycle, finding).parties.front();
  finding.place = {shown.process, shown.site};
  // A log's lines are not reliably in the order of the calls, so a log alone accuses nobody.
  if (!shown.process->provenance.is_traced && !shown.process->provenance.has_dump) finding.culprits.clear();
  if (!shown.process->provenance.is_traced && !finding.culprits.empty())
    finding.summary += fmt::format("; {} probably left the order", names_of(finding.culprit_processes()));
  finding.data.emplace_back("ranks", ranks_of(stuck));
  return finding;
}

Findings check(const Analysis& analysis) {
  // A dump does not say which streams wait for which, so a cycle in it counts only if nothing else holds ranks up.
  const bool has_other_root = !analysis.waits.absentees().empty() ||
                              std::ranges::count(analysis.waits.stalls(), nullptr, &Stall::gathering) != 0;
  if (has_other_root && !analysis.job.has_traces()) return {};
  Findings found;
  for (const Cycle& cycle : analysis.waits.cycles()) found.push_back(describe_cycle(analysis, cycle));
  std::ranges::stable_sort(found, {}, &Finding::severity);
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "deadlock",
    .meaning =
        "Ranks wait for each other in a cycle, across communicators, streams, sends and receives, or between NCCL and "
        "Gloo. The culprits are chosen as for collective-mismatch. A cycle is only probable if it runs through a send "
        "that NCCL may have buffered, or through a wait whose members are not recorded.",
    .example = "Rank 0 reduces on group A and then on group B; rank 1 on B and then on A.",
    .fix = "Use one order on all ranks, and group sends and receives that cross.",
    .data = "ranks, waiting_ranks",
    .depth = Depth::kCycle,
    .means_hang = true,
    .reads_logs = true,
    .check = check};

}  // namespace gputrace::rules::deadlock
