#include <algorithm>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/describe/suspects.hpp"
#include "analyzers/rule.hpp"
#include "tracer/format/agreement.hpp"

namespace gputrace {
namespace {

uint64_t signature_of(const Operation& operation) {
  return wire::signature(operation.kind, operation.count, operation.type, operation.reduction, operation.root);
}

// The digest of the member's first `sequence` collectives, if its trace still has that.
std::optional<uint32_t> digest_at(const Member& member, uint64_t sequence) {
  if (sequence > member.record.collectives) return std::nullopt;
  if (const Operation* operation = member.collective(sequence)) return operation->digest;
  for (size_t index = 0; index < wire::kCheckpoints; ++index) {
    if (wire::checkpoint_sequence(index) == sequence) return static_cast<uint32_t>(member.record.checkpoints[index]);
  }
  return std::nullopt;
}

bool disagree_at(const Members& members, uint64_t sequence) {
  std::optional<uint32_t> first;
  for (const Member* member : members) {
    const auto digest = digest_at(*member, sequence);
    if (digest && first && *digest != *first) return true;
    if (digest) first = digest;
  }
  return false;
}

struct Divergence {
  uint64_t agreed;    // All up to this one are known to agree.
  uint64_t sequence;  // The first that is known to differ.
};

// Digests that differ once differ for ever, so most communicators are cleared by one look at each member's last.
std::optional<Divergence> find_divergence(const Members& members) {
  std::set<uint64_t> probes;
  for (const Member* member : members) {
    if (!member->collectives.empty()) probes.insert(member->collectives.back().sequence);
    for (size_t index = 0; member == members.front() && index < wire::kCheckpoints; ++index)
      probes.insert(wire::checkpoint_sequence(index));
  }
  const auto differing =
      std::find_if(probes.begin(), probes.end(), [&](uint64_t sequence) { return disagree_at(members, sequence); });
  if (differing == probes.end()) return std::nullopt;
  Divergence found{0, *differing};
  while (found.sequence > 1 && disagree_at(members, found.sequence - 1)) --found.sequence;
  const auto known_to_all = [&](uint64_t sequence) {
    return std::all_of(members.begin(), members.end(), [&](const Member* member) {
      return member->record.collectives < found.sequence || digest_at(*member, sequence);
    });
  };
  probes.insert(found.sequence - 1);
  for (const uint64_t sequence : probes) {
    if (sequence < found.sequence && (sequence == 0 || known_to_all(sequence))) found.agreed = sequence;
  }
  return found;
}

// Largest first.
template <class Key>
std::vector<Members> sides_by(const Members& members, Key key) {
  std::map<uint64_t, Members> groups;
  for (const Member* member : members) {
    if (const std::optional<uint64_t> value = key(*member)) groups[*value].push_back(member);
  }
  std::vector<Members> sides;
  sides.reserve(groups.size());
  for (auto& [value, group] : groups) sides.push_back(std::move(group));
  std::sort(sides.begin(), sides.end(), [](const Members& a, const Members& b) {
    return std::pair(b.size(), a.front()->record.rank) < std::pair(a.size(), b.front()->record.rank);
  });
  return sides;
}

// The minority is the culprit. Ranks that have not got this far could still turn a narrow majority.
void blame_minority(const std::vector<Members>& sides, Finding& finding) {
  if (sides[0].size() == sides[1].size())
    return finding.evidence.emplace_back("the sides are equally large, so the trace cannot say which is wrong"), void();
  for (size_t side = 1; side < sides.size(); ++side) {
    for (const Member* member : sides[side]) finding.culprits.push_back({member->process, member->record.device});
  }
}

std::string_view difference(const Operation& odd, const Operation& usual) {
  if (odd.kind != usual.kind) return "operation";
  if (odd.root != usual.root) return "root";
  if (odd.type != usual.type && (wire::reduces(odd.kind) || odd.count == usual.count)) return "type";
  return odd.count != usual.count ? "count" : "operator";
}

std::string_view remedy(std::string_view field, bool same_line) {
  if (!same_line || field == "operation")
    return "make every rank call the same collectives in the same order; look for a condition, an early exit or a loop "
           "count that differs between ranks";
  if (field == "count") return "give every rank a tensor of the same size here; pad it, or agree on the size first";
  if (field == "type") return "give every rank a tensor of the same type here; cast it before the call";
  return field == "root" ? "pass the same root on every rank: the rank that sends or gathers, not the caller's own"
                         : "pass the same reduction operator on every rank";
}

// Otherwise the report names a call that is nowhere on the user's line.
bool is_written_as_barrier(const Diagnosis& diagnosis, const Process& process, const Operation& operation) {
  if (operation.kind != wire::Operation::kAllReduce || operation.count != 1) return false;
  const std::optional<Frame> frame = diagnosis.locator.location(process, operation.site);
  return frame && uses_name(diagnosis.locator.source_line(process, *frame), "barrier");
}

void describe_sides(const Diagnosis& diagnosis, const std::vector<Members>& sides, uint64_t sequence,
                    Finding& finding) {
  const Member& usual_member = *sides[0].front();
  const Member& odd_member = *sides[1].front();
  const Operation& usual = *usual_member.collective(sequence);
  const Operation& odd = *odd_member.collective(sequence);
  const auto verb = [](const Members& side) { return side.size() == 1 ? "calls" : "call"; };
  finding.summary = fmt::format("{} {} {} where {} {} {}", names_of(sides[1]), verb(sides[1]), describe(odd),
                                names_of(sides[0]), verb(sides[0]), describe(usual));
  finding.place = {odd_member.process, odd.site};
  const bool same_line =
      diagnosis.where(*odd_member.process, odd.site) == diagnosis.where(*usual_member.process, usual.site);
  finding.fix = remedy(difference(odd, usual), same_line);
  if (is_written_as_barrier(diagnosis, *odd_member.process, odd) ||
      is_written_as_barrier(diagnosis, *usual_member.process, usual))
    finding.evidence.emplace_back("a barrier reaches NCCL as an all_reduce of one value");
  finding.table = {{"rank", "host", "GPU", "call", "at"}};
  constexpr std::string_view kStates[] = {"called", "enqueued", "finished"};
  std::vector<Facts> listed;
  for (size_t i = 1; i <= sides.size(); ++i) {
    const Members& side = sides[i % sides.size()];
    const Operation& operation = *side.front()->collective(sequence);
    const std::string place = diagnosis.where(*side.front()->process, operation.site);
    listed.push_back(
        {{"ranks", ranks_of(processes_of(side))},
         {"operation", operation_name(operation.kind)},
         {"count", operation.count},
         {"type", type_name(operation.type)},
         {"operator", wire::reduces(operation.kind) ? Fact::Value(std::string(reduction_name(operation.reduction)))
                                                    : Fact::Value()},
         {"root", operation.root >= 0 ? Fact::Value(int64_t{operation.root}) : Fact::Value()},
         {"location", place},
         {"state", kStates[static_cast<int>(operation.progress)]}});
    if (i > 5 && i != sides.size()) continue;
    finding.table.push_back(rank_cells(side));
    finding.table.back().insert(finding.table.back().end(), {describe(operation), place});
  }
  if (sides.size() > 6)
    finding.evidence.push_back(fmt::format("there are {} different calls; the table shows six", sides.size()));
  finding.data.emplace_back("field", difference(odd, usual));
  finding.data.emplace_back("sides", listed);
  for (const Member* member : {&odd_member, &usual_member}) {
    const Operation* previous = member->collective(sequence - 1);
    const std::string caught = caught_before(diagnosis, *member->process, previous != nullptr ? previous->called_ns : 0,
                                             member->collective(sequence)->called_ns);
    if (!caught.empty()) finding.evidence.push_back(caught);
  }
}

std::optional<Finding> check_arguments(const Diagnosis& diagnosis, const Communicator& communicator, int64_t& time_ns) {
  const auto divergence = find_divergence(communicator.members);
  if (!divergence) return std::nullopt;
  const uint64_t sequence = divergence->sequence;
  Finding finding{.data = {{"sequence", sequence}}};
  std::vector<Members> sides = sides_by(communicator.members, [&](const Member& member) {
    const Operation* operation = member.collective(sequence);
    return operation != nullptr ? std::optional(signature_of(*operation)) : std::nullopt;
  });
  if (sides.size() > 1) {
    finding.evidence = {
        fmt::format("collective {} on {}{}", sequence, communicator_name(diagnosis, communicator),
                    sequence > 1 && divergence->agreed + 1 == sequence ? "; all earlier ones agree" : "")};
    describe_sides(diagnosis, sides, sequence, finding);
    time_ns = sides[1].front()->collective(sequence)->called_ns;
  } else {
    sides = sides_by(communicator.members,
                     [&](const Member& member) { return std::optional<uint64_t>(digest_at(member, sequence)); });
    finding.summary = fmt::format("{} and {} made different calls somewhere in collectives {} to {}",
                                  names_of(sides[1]), names_of(sides[0]), divergence->agreed + 1, sequence);
    finding.evidence = {fmt::format("on {}; the calls have been overwritten, but their digests differ",
                                    communicator_name(diagnosis, communicator))};
    finding.fix =
        "run again with a larger GPUTRACE_BUFFER, or stop sooner, to see the call; then make all ranks agree on it";
    finding.place = {sides[1].front()->process, sides[1].front()->record.site};
  }
  blame_minority(sides, finding);
  return finding;
}

// The job ended well, yet some ranks made calls that the others never did.
std::optional<Finding> check_totals(const Diagnosis& diagnosis, const Communicator& communicator, int64_t& time_ns) {
  const Members& members = communicator.members;
  const auto left_normally = [](const Member* member) {
    return member->process->succeeded() && member->record.state != wire::CommunicatorState::kAborted &&
           member->record.result == 0;
  };
  const std::vector<Members> sides =
      sides_by(members, [](const Member& member) { return std::optional(member.record.collectives); });
  if (sides.size() < 2 || !std::all_of(members.begin(), members.end(), left_normally)) return std::nullopt;
  const Member& odd = *sides[1].front();
  const Member& usual = *sides[0].front();
  const Member& ahead = odd.record.collectives > usual.record.collectives ? odd : usual;
  const uint64_t sequence = std::min(odd.record.collectives, usual.record.collectives) + 1;
  Finding finding{
      .summary =
          fmt::format("{} made {} where {} made {}", names_of(sides[1]), counted(odd.record.collectives, "collective"),
                      names_of(sides[0]), usual.record.collectives),
      .evidence = {fmt::format("on {}; all ranks exited with status 0", communicator_name(diagnosis, communicator))},
      .fix = std::string(remedy("operation", false)),
      .data = {{"sequence", sequence}, {"field", "order"}}};
  if (const Operation* extra = ahead.collective(sequence)) {
    finding.evidence.push_back(
        fmt::format("the first unmatched one is {} on {}", describe(*extra), name_of(*ahead.process)));
    finding.place = {ahead.process, extra->site};
    time_ns = extra->called_ns;
  }
  blame_minority(sides, finding);
  return finding;
}

void check(Diagnosis& diagnosis) {
  std::multimap<int64_t, std::pair<const Communicator*, Finding>> by_time;
  for (const Communicator& communicator : diagnosis.job.communicators) {
    if (communicator.members.size() < 2) continue;
    // A rank whose collectives were not all counted would only seem to differ.
    const auto miscounts = [](const Member* member) {
      return member->process->trace.header.dropped[wire::kDropCaptured] != 0;
    };
    if (std::any_of(communicator.members.begin(), communicator.members.end(), miscounts)) continue;
    int64_t time_ns = 0;
    std::optional<Finding> finding = check_arguments(diagnosis, communicator, time_ns);
    if (!finding) finding = check_totals(diagnosis, communicator, time_ns);
    if (finding) by_time.emplace(time_ns, std::pair(&communicator, std::move(*finding)));
  }
  // A rank that is out of step is so on all its communicators; the first tells the story.
  std::set<const Process*> involved;
  for (auto& [time_ns, entry] : by_time) {
    auto& [communicator, finding] = entry;
    const Processes members = processes_of(communicator->members);
    const bool follows =
        std::any_of(members.begin(), members.end(), [&](const Process* process) { return involved.contains(process); });
    involved.insert(members.begin(), members.end());
    for (const Process* process : members) diagnosis.account_for(*process);
    claim_waits_on(diagnosis, members);
    if (!follows) diagnosis.report(std::move(finding));
  }
}

}  // namespace

extern const Rule kCollectiveMismatch{
    .name = "collective-mismatch",
    .meaning =
        "Ranks disagree on a collective: its operation, count, type, operator, root, or place in the order. NCCL does "
        "not check this, so the job hangs or computes nonsense. The finding gives the first difference; the minority "
        "is the culprit, and a tie accuses nobody. Operations that only move data need equal bytes, not equal types.",
    .example = R"(if rank == 0:
    dist.barrier()  # the other ranks are already in the next all_reduce)",
    .fix = "Make all ranks call the same collectives, in the same order, with the same sizes.",
    .data =
        "sequence, field (operation, count, type, operator, root or order), sides: ranks, operation, count, type, "
        "operator, root, location, state (called, enqueued or finished)",
    .check = check};

}  // namespace gputrace
