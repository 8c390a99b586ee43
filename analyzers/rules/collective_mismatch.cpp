#include <algorithm>

#include "analyzers/blame/paths.hpp"
#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/absentees.hpp"
#include "analyzers/rules/shared/partings.hpp"
#include "analyzers/rules/shared/suspects.hpp"

namespace gputrace::rules::collective_mismatch {
namespace {

bool disagree_at(const Members& members, uint64_t sequence) {
  std::optional<uint32_t> first;
  for (const Member* member : members) {
    const auto digest = member->digest_at(sequence);
    if (digest && first && *digest != *first) return true;
    if (digest) first = digest;
  }
  return false;
}

struct Divergence {
  uint64_t agreed;    // All collectives up to this one are known to agree.
  uint64_t sequence;  // The first that is known to differ.
};

// Digests are cumulative, so once they differ they stay different. Comparing each member's last one is therefore enough
// to clear most communicators.
std::optional<Divergence> find_divergence(const Members& members) {
  std::set<uint64_t> probes;
  for (const Member* member : members) {
    if (!member->collectives.empty()) probes.insert(member->collectives.back().sequence);
    if (member != members.front()) continue;
    for (const auto& [sequence, digest] : member->checkpoints) probes.insert(sequence);
  }
  const auto differing =
      std::find_if(probes.begin(), probes.end(), [&](uint64_t sequence) { return disagree_at(members, sequence); });
  if (differing == probes.end()) return std::nullopt;
  Divergence found{0, *differing};
  while (found.sequence > 1 && disagree_at(members, found.sequence - 1)) --found.sequence;
  const auto known_to_all = [&](uint64_t sequence) {
    return std::all_of(members.begin(), members.end(), [&](const Member* member) {
      return member->collective_count < found.sequence || member->digest_at(sequence);
    });
  };
  probes.insert(found.sequence - 1);
  for (const uint64_t sequence : probes) {
    if (sequence < found.sequence && (sequence == 0 || known_to_all(sequence))) found.agreed = sequence;
  }
  return found;
}

// Groups the members by `key`, largest group first. Members for which `key` gives nothing are left out.
template <class Key>
std::vector<Members> sides_by(const Members& members, Key key) {
  std::map<typename std::invoke_result_t<Key, const Member&>::value_type, Members> groups;
  for (const Member* member : members) {
    if (const auto value = key(*member)) groups[*value].push_back(member);
  }
  std::vector<Members> sides;
  sides.reserve(groups.size());
  for (auto& [value, group] : groups) sides.push_back(std::move(group));
  std::ranges::sort(sides, {}, [](const Members& side) { return std::pair(-std::ssize(side), side.front()->rank); });
  return sides;
}

// Names the culprits, and reorders `sides` so that the first is innocent and the second guilty.
void blame(const Analysis& analysis, std::vector<Members>& sides, uint64_t sequence, Finding& finding) {
  const Communicator& communicator = *sides.front().front()->communicator;
  size_t undecided = std::max<size_t>(communicator.size, communicator.members.size());
  std::vector<Side> calls;
  for (const Members& side : sides) {
    undecided -= side.size();
    calls.emplace_back();
    for (const Member* member : side) calls.back().push_back({member->process, member, member->collective(sequence)});
  }
  const Departure departure = find_departure(analysis.locator, calls, undecided);
  finding.evidence.push_back(describe(departure));
  std::erase(finding.evidence, "");
  if (departure.sides.empty()) return;
  finding.confidence = proven_if(departure.is_certain);
  std::set<const Member*> guilty;
  for (const size_t side : departure.sides) {
    guilty.insert(sides[side].front());
    for (const Member* member : sides[side]) finding.culprits.push_back({member->process, member->device});
  }
  const auto first_guilty = std::stable_partition(sides.begin(), sides.end(),
                                                  [&](const Members& side) { return !guilty.contains(side.front()); });
  std::rotate(sides.begin() + 1, first_guilty, sides.end());
}

std::string_view difference(const Operation& odd, const Operation& usual) {
  if (odd.kind != usual.kind) return "operation";
  if (odd.root != usual.root) return "root";
  if (odd.type != usual.type && (reduces(odd.kind) || odd.count == usual.count)) return "type";
  if (odd.count != usual.count) return "count";
  return odd.reduction != usual.reduction ? "operator" : "order";
}

std::string_view remedy(std::string_view field, bool same_path) {
  if (!same_path || field == "operation" || field == "order")
    return "make every rank call the same collectives in the same order; look for a condition, an early exit or a loop "
           "count that differs between ranks";
  if (field == "count") return "give every rank a tensor of the same size here; pad it, or agree on the size first";
  if (field == "type") return "give every rank a tensor of the same type here; cast it before the call";
  return field == "root" ? "pass the same root on every rank: the rank that sends or gathers, not the caller's own"
                         : "pass the same reduction operator on every rank";
}

// PyTorch's barrier is an all_reduce of one element. Without this check, the report would name a call that is not on
// the user's line.
bool is_written_as_barrier(const Analysis& analysis, const Process& process, const Operation& operation) {
  if (operation.kind != OperationKind::kAllReduce || operation.count != 1) return false;
  const std::optional<Frame> frame = analysis.locator.location(process, operation.site);
  return frame && uses_name(analysis.locator.source_line(process, *frame), "barrier");
}

bool are_on_one_line(const Analysis& analysis, const Member& one, const Member& other, uint64_t sequence) {
  return analysis.where(*one.process, one.collective(sequence)->site) ==
         analysis.where(*other.process, other.collective(sequence)->site);
}

Path path_of(const Analysis& analysis, const Member& member, uint64_t sequence) {
  return {analysis.locator, *member.process, member.collective(sequence)->site};
}

// Adds the frame at which the two stacks diverge, if they share their outer frames.
void add_parting_frames(const Member& one, const Path& path, const Member& other, const Path& other_path,
                        Finding& finding) {
  const size_t depth = path.shared_with(other_path);
  if (depth == 0 || depth >= std::min(path.frames.size(), other_path.frames.size()) ||
      is_framework(path.frames[depth].file))
    return;
  finding.evidence.push_back(fmt::format("their paths part in {}: {} is at {}, and {} at {}",
                                         path.frames[depth].function, names_of(Members{&one}),
                                         short_location(*one.process, path.frames[depth]), names_of(Members{&other}),
                                         short_location(*other.process, other_path.frames[depth])));
}

void describe_sides(const Analysis& analysis, const std::vector<Members>& sides, uint64_t sequence, Finding& finding) {
  const Member& usual_member = *sides[0].front();
  const Member& odd_member = *sides[1].front();
  const Operation& usual = *usual_member.collective(sequence);
  const Operation& odd = *odd_member.collective(sequence);
  const auto verb = [](const Members& side) { return side.size() == 1 ? "calls" : "call"; };
  const Path odd_path = path_of(analysis, odd_member, sequence), usual_path = path_of(analysis, usual_member, sequence);
  std::string odd_call = describe(*odd_member.process, odd), usual_call = describe(*usual_member.process, usual);
  const bool is_same_call =
      odd_path == usual_path && module_name(*odd_member.process, odd) == module_name(*usual_member.process, usual);
  if (odd_call == usual_call && odd.signature() != usual.signature()) {
    odd_call += ", " + describe(odd) + ',';
    usual_call = describe(usual);
  } else if (odd_call == usual_call) {
    odd_call += " at " + analysis.where(*odd_member.process, odd.site);
    usual_call = "it at " + analysis.where(*usual_member.process, usual.site);
  }
  finding.summary = fmt::format("{} {} {} where {} {} {}", names_of(sides[1]), verb(sides[1]), odd_call,
                                names_of(sides[0]), verb(sides[0]), usual_call);
  finding.place = {odd_member.process, odd.site};
  finding.fix = remedy(difference(odd, usual), is_same_call);
  if (is_same_call && purpose_of(*odd_member.process, odd).kind == Purpose::Kind::kReplicaStart)
    finding.fix = "build the same model on every rank before wrapping it";
  add_parting_frames(odd_member, odd_path, usual_member, usual_path, finding);
  if (is_written_as_barrier(analysis, *odd_member.process, odd) ||
      is_written_as_barrier(analysis, *usual_member.process, usual))
    finding.evidence.emplace_back("a barrier reaches NCCL as an all_reduce of one value");
  finding.table = {{"rank", "host", "GPU", "call", "at"}};
  std::vector<std::string> origins{"from"};
  constexpr std::string_view kStates[] = {"called", "enqueued", "finished"};
  std::vector<Facts> listed;
  for (size_t i = 1; i <= sides.size(); ++i) {
    const Members& side = sides[i % sides.size()];
    const Operation& operation = *side.front()->collective(sequence);
    const Process& process = *side.front()->process;
    const std::string place = analysis.where(process, operation.site);
    const std::optional<Frame> own_frame =
        path_of(analysis, *side.front(), sequence).innermost_own_frame(&side == &sides.front() ? odd_path : usual_path);
    const std::string origin = own_frame ? short_location(process, *own_frame) : place;
    listed.push_back(
        {{"ranks", ranks_of(processes_of(side))},
         {"operation", operation_name(operation.kind)},
         {"count", operation.count},
         {"type", type_name(operation.type)},
         {"operator",
          reduces(operation.kind) ? Fact::Value(std::string(reduction_name(operation.reduction))) : Fact::Value()},
         {"root", operation.root >= 0 ? Fact::Value(int64_t{operation.root}) : Fact::Value()},
         {"location", place},
         {"name", describe(process, operation)},
         {"from", origin},
         {"state", kStates[static_cast<int>(operation.progress)]}});
    if (i > 5 && i != sides.size()) continue;
    finding.table.push_back(rank_cells(side));
    finding.table.back().insert(finding.table.back().end(), {describe(operation), place});
    origins.push_back(origin);
  }
  const bool origins_are_news =
      !std::equal(origins.begin() + 1, origins.end(), finding.table.begin() + 1,
                  [](const std::string& origin, const auto& row) { return origin == row.back(); });
  for (size_t row = 0; origins_are_news && row < origins.size(); ++row) finding.table[row].push_back(origins[row]);
  if (sides.size() > 6)
    finding.evidence.push_back(fmt::format("there are {} different calls; the table shows six", sides.size()));
  finding.data.emplace_back("field", difference(odd, usual));
  finding.data.emplace_back("sides", listed);
  for (const Member* member : {&odd_member, &usual_member}) {
    if (const Caught caught = caught_before(*member->process, *member->collective(sequence)))
      finding.evidence.push_back(describe(analysis, *member->process, caught));
  }
  explain_parting(analysis, sides[1], sides[0], sequence, finding);
}

struct Mismatch {
  Finding finding;
  int64_t time_ns = 0;
  bool is_on_one_line = false;  // All sides call from the same line, so none of them is in an exception handler.
};

// The first member of each side must still have the collective `noticed`. The ranks may have diverged before it.
Mismatch mismatch_at(const Analysis& analysis, std::vector<Members> sides, uint64_t noticed, bool earlier_ones_agree) {
  const uint64_t sequence =
      sides.size() == 2 ? first_shifted_pair(analysis.locator, *sides[0].front(), *sides[1].front(), noticed) : noticed;
  // Put members whose evidence reaches back to that collective first, since the first member represents its side.
  for (Members& side : sides)
    std::stable_partition(side.begin(), side.end(),
                          [&](const Member* member) { return member->collective(sequence) != nullptr; });
  Finding finding{.data = {{"sequence", sequence}}};
  finding.evidence = {fmt::format("collective {} on {}{}", sequence,
                                  communicator_name(analysis.locator, *sides[0].front()->communicator),
                                  sequence > 1 && earlier_ones_agree ? "; all earlier ones agree" : "")};
  if (sequence != noticed) {
    finding.evidence.push_back(
        fmt::format("the sizes agreed, so NCCL paired these and went on; from here on, it combined values that do not "
                    "belong together"));
  }
  blame(analysis, sides, sequence, finding);
  describe_sides(analysis, sides, sequence, finding);
  const Member &odd = *sides[1].front(), &usual = *sides[0].front();
  return {std::move(finding), job_time(*odd.process, odd.collective(sequence)->called_ns),
          are_on_one_line(analysis, odd, usual, sequence) &&
              odd.collective(sequence)->kind == usual.collective(sequence)->kind};
}

std::optional<Mismatch> check_arguments(const Analysis& analysis, const Communicator& communicator) {
  const auto divergence = find_divergence(communicator.members);
  if (!divergence) return std::nullopt;
  const uint64_t sequence = divergence->sequence;
  std::vector<Members> sides = sides_by(communicator.members, [&](const Member& member) {
    const Operation* operation = member.collective(sequence);
    return operation != nullptr ? std::optional(operation->signature()) : std::nullopt;
  });
  if (sides.size() > 1) return mismatch_at(analysis, std::move(sides), sequence, divergence->agreed + 1 == sequence);
  sides = sides_by(communicator.members, [&](const Member& member) { return member.digest_at(sequence); });
  Finding finding{
      .summary = fmt::format("{} and {} made different calls somewhere in collectives {} to {}", names_of(sides[1]),
                             names_of(sides[0]), divergence->agreed + 1, sequence),
      .evidence = {fmt::format("on {}; the calls have been overwritten, but their digests differ",
                               communicator_name(analysis.locator, communicator))},
      .fix =
          "run again with a larger GPUTRACE_BUFFER, or stop sooner, to see the call; then make all ranks agree on it",
      .data = {{"sequence", sequence}},
      .place = {sides[1].front()->process, sides[1].front()->site}};
  blame(analysis, sides, 0, finding);
  return Mismatch{std::move(finding)};
}

// If all calls have the same size, ranks that are out of step seem to agree until one of them runs out of calls, so
// compare their stacks.
std::optional<Mismatch> check_paths(const Analysis& analysis, const Communicator& communicator) {
  const auto [behind, ahead] = std::ranges::minmax(communicator.members, {}, &Member::collective_count);
  const uint64_t last = behind->collective_count;
  const bool has_finished =
      behind->process->succeeded() || (behind->closed_ns != 0 && behind->state != MemberState::kAborted);
  if (last == ahead->collective_count || !has_finished || behind->process->own_failure() != nullptr)
    return std::nullopt;
  if (first_shifted_pair(analysis.locator, *behind, *ahead, last) == last) return std::nullopt;
  std::vector<Members> sides = sides_by(communicator.members, [&](const Member& member) {
    return member.collective(last) != nullptr ? std::optional(member.collective_count == last) : std::nullopt;
  });
  return mismatch_at(analysis, std::move(sides), last, true);
}

// The job ended well, yet some ranks made calls that the others never did.
std::optional<Mismatch> check_totals(const Analysis& analysis, const Communicator& communicator) {
  const Members& members = communicator.members;
  const auto left_normally = [](const Member* member) {
    return member->process->succeeded() && member->state != MemberState::kAborted && member->error == 0;
  };
  std::vector<Members> sides =
      sides_by(members, [](const Member& member) { return std::optional(member.collective_count); });
  if (sides.size() < 2 || !std::all_of(members.begin(), members.end(), left_normally)) return std::nullopt;
  // An early exit cuts a process's threads off at different calls, which is not a mismatch.
  if (std::ranges::count(departed_absentees(analysis), members.front()->process) != 0) return std::nullopt;
  const Member& odd = *sides[1].front();
  const Member& usual = *sides[0].front();
  const Member& ahead = odd.collective_count > usual.collective_count ? odd : usual;
  const uint64_t sequence = std::min(odd.collective_count, usual.collective_count) + 1;
  Finding finding{
      .summary = fmt::format("{} made {} where {} made {}", names_of(sides[1]),
                             counted(odd.collective_count, "collective"), names_of(sides[0]), usual.collective_count),
      .evidence = {fmt::format("on {}; all ranks exited with status 0",
                               communicator_name(analysis.locator, communicator))},
      .fix = std::string(remedy("operation", false)),
      .data = {{"sequence", sequence}, {"field", "order"}}};
  int64_t time_ns = 0;
  if (const Operation* extra = ahead.collective(sequence)) {
    finding.evidence.push_back(
        fmt::format("the first unmatched one is {} on {}", describe(*extra), name_of(*ahead.process)));
    finding.place = {ahead.process, extra->site};
    time_ns = job_time(*ahead.process, extra->called_ns);
  }
  blame(analysis, sides, 0, finding);
  const bool first_is_ahead = sides[0].front()->collective_count > sides[1].front()->collective_count;
  explain_early_end(analysis, processes_of(sides[first_is_ahead ? 1 : 0]), processes_of(sides[first_is_ahead ? 0 : 1]),
                    finding);
  return Mismatch{std::move(finding), time_ns};
}

// Calls that ranks make after one of them has failed, in handlers or while exiting, are effects of that failure.
bool follows_a_failure(const Communicator& communicator, int64_t time_ns) {
  return std::ranges::any_of(communicator.members, [&](const Member* member) {
    const Process& process = *member->process;
    const bool is_dated =
        process.ended_ns || (process.own_failure() != nullptr && !process.own_failure()->is_only_an_ending());
    const bool gave_up = process.gave_up_ns && job_time(process, *process.gave_up_ns) < time_ns;
    return gave_up || (process.own_failure() != nullptr && is_dated && failed_by(process) < time_ns);
  });
}

Findings check(const Analysis& analysis) {
  std::multimap<int64_t, Finding> by_time;
  for (const Communicator& communicator : analysis.job.communicators) {
    // A rank whose collectives were not all counted would only seem to differ.
    const auto counts_all = [](const Member* member) { return member->process->provenance.counts_operations; };
    if (communicator.members.size() < 2 || !std::ranges::all_of(communicator.members, counts_all)) continue;
    std::optional<Mismatch> mismatch = check_arguments(analysis, communicator);
    if (!mismatch) mismatch = check_paths(analysis, communicator);
    if (!mismatch) mismatch = check_totals(analysis, communicator);
    if (!mismatch || (!mismatch->is_on_one_line && follows_a_failure(communicator, mismatch->time_ns))) continue;
    mismatch->finding.explains.standstills = processes_of(communicator.members);
    by_time.emplace(mismatch->time_ns, std::move(mismatch->finding));
  }
  Findings found;
  for (auto& [time_ns, finding] : by_time) found.push_back(std::move(finding));
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "collective-mismatch",
    .meaning =
        "Ranks disagree on a collective: its operation, count, type, operator, root, or place in the order. NCCL does "
        "not check this, so the job hangs or computes nonsense. The finding gives the first place where the ranks' "
        "paths "
        "part, even if the sizes still agreed there, and the reason if the stacks, the source or an exception show it. "
        "Operations that only move data need equal bytes, not equal types, and calls from different lines may pair up.",
    .example = R"(if rank == 0:
    dist.barrier()  # the other ranks are already in the next all_reduce)",
    .fix = "Make all ranks call the same collectives, in the same order, with the same sizes.",
    .data =
        "sequence, field (operation, count, type, operator, root or order), reason (exception, caught-exception, "
        "skipped-module, rank-condition or uneven-steps; absent if unknown), sides: ranks, operation, count, type, "
        "operator, root, location, name, from, state (called, enqueued or finished)",
    .depth = Depth::kDisagreement,
    .means_hang = true,
    .reads_logs = true,
    .check = check};

}  // namespace gputrace::rules::collective_mismatch
