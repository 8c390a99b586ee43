#include <algorithm>

#include "analyzers/blame/paths.hpp"
#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/absentees.hpp"

namespace gputrace::rules::group_mismatch {
namespace {

constexpr std::string_view kFix =
    "call new_group on every rank, with the same ranks and in the same order, also on those that will not be members";

// One group, and the processes that know it under one key.
struct Claim {
  const Group* group;
  Processes processes;
};

struct Conflict {
  Claim one;
  Claim other;
};

std::string members_of(const Group& group) {
  return fmt::format("ranks {}{}", ranges(group.first_ranks),
                     std::ssize(group.first_ranks) < group.size ? ", ..." : "");
}

bool share_a_rank(const Group& one, const Group& other) {
  return std::ranges::find_first_of(one.first_ranks, other.first_ranks) != one.first_ranks.end();
}

// A group's key is the number of groups that the rank had created before. Ranks that count differently use one key for
// two groups, or two keys for one group.
std::optional<Conflict> find_conflict(const World& world) {
  std::map<std::pair<std::string_view, uint64_t>, Claim> by_key;
  std::map<std::pair<uint64_t, int>, std::map<std::string_view, Claim>> by_ranks;
  for (const auto& [rank, process] : world.by_rank) {
    std::map<uint64_t, int> earlier_ones;
    for (const Group& group : process->groups) {
      if (group.is_default) continue;
      by_key.try_emplace({group.key, group.digest}, Claim{&group}).first->second.processes.push_back(process);
      auto& keys = by_ranks[{group.digest, earlier_ones[group.digest]++}];
      keys.try_emplace(group.key, Claim{&group}).first->second.processes.push_back(process);
    }
  }
  for (auto one = by_key.begin(); one != by_key.end(); ++one) {
    for (auto other = std::next(one); other != by_key.end() && other->first.first == one->first.first; ++other) {
      if (share_a_rank(*one->second.group, *other->second.group)) return Conflict{one->second, other->second};
    }
  }
  for (const auto& [ranks, keys] : by_ranks) {
    if (keys.size() > 1) return Conflict{keys.begin()->second, std::next(keys.begin())->second};
  }
  return std::nullopt;
}

Place place_of(const Process& process, const Group& group) {
  if (group.site.is_known()) return {&process, group.site};
  // A group that creates its communicator eagerly is recorded only after that creation, so use the creation's site.
  const auto member = std::find_if(process.members.rbegin(), process.members.rend(),
                                   [&](const Member& one) { return one.began_ns < group.made_ns; });
  const bool made_it =
      member != process.members.rend() && passes(process.stacks.python(member->site.python), Landmark::kGroupCreation);
  return {&process, made_it ? member->site : Site{}};
}

// The first group that the ranks in `ahead` created and the ranks in `behind`, which are not its members, did not
// count.
const Group* uncounted_group(const Claim& ahead, const Claim& behind) {
  const std::vector<Group>& groups = ahead.processes.front()->groups;
  const auto found =
      std::find_if(groups.data(), ahead.group, [&](const Group& group) { return group.key == behind.group->key; });
  return found != ahead.group ? found : nullptr;
}

Finding describe_conflict(const Analysis& analysis, Claim one, Claim other) {
  if (other.group->size < one.group->size || uncounted_group(other, one) != nullptr) std::swap(one, other);
  const Group* extra = one.group->key == other.group->key ? one.group : uncounted_group(one, other);
  Finding finding{.fix = std::string(kFix),
                  .place = place_of(*one.processes.front(), extra != nullptr ? *extra : *one.group)};
  finding.summary =
      extra != nullptr
          ? fmt::format("{} called new_group for {} where {} called it for {}", names_of(one.processes),
                        members_of(*extra), names_of(other.processes), members_of(*other.group))
          : fmt::format("{} and {} had called new_group a different number of times when they made the group of {}",
                        names_of(one.processes), names_of(other.processes), members_of(*one.group));
  finding.evidence = {"PyTorch pairs the calls by their order, so these ranks do not get the same group"};
  finding.table = {{"ranks", "group of", "number", "at"}};
  std::vector<Facts> listed;
  for (const Claim& claim : {one, other}) {
    const Place place = place_of(*claim.processes.front(), *claim.group);
    const std::string where = analysis.where(*place.process, place.site);
    finding.table.push_back({ranges(ranks_of(claim.processes)), members_of(*claim.group), claim.group->key, where});
    listed.push_back(
        {{"ranks", ranks_of(claim.processes)}, {"members", claim.group->first_ranks}, {"location", where}});
  }
  finding.data.emplace_back("sides", listed);
  return finding;
}

bool is_in_trouble(const Analysis& analysis) {
  return !analysis.waits.serious_waits().empty() ||
         std::ranges::any_of(analysis.job.processes, [](const auto& process) {
           return process->gave_up_ns ||
                  (process->own_failure() != nullptr && process->own_failure()->means(Meaning::kBetweenRanks));
         });
}

std::optional<Finding> check_keys(const Analysis& analysis, const World& world) {
  const std::optional<Conflict> conflict = find_conflict(world);
  if (!conflict) return std::nullopt;
  Finding finding = describe_conflict(analysis, conflict->one, conflict->other);
  if (!is_in_trouble(analysis)) {
    // Groups made by ncclCommSplit then have the wrong members, but raise no error.
    const auto has_wrong_size = [](const Claim& claim) {
      const Process& process = *claim.processes.front();
      return std::ranges::any_of(process.members, [&](const Member& member) {
        return member.origin == Origin::kSplit && member.size > 0 &&
               std::ranges::count(process.groups, member.size, &Group::size) == 0;
      });
    };
    if (!has_wrong_size(conflict->one) && !has_wrong_size(conflict->other)) return std::nullopt;
  }
  for (const auto& [rank, process] : world.by_rank) {
    finding.explains.standstills.push_back(process);
    const Incident* failure = process->own_failure();
    if (failure != nullptr && failure->means(Meaning::kBetweenRanks)) finding.explains.incidents.push_back(failure);
  }
  return finding;
}

bool waits_in_cycle(const Analysis& analysis, const Process& process) {
  return std::ranges::any_of(analysis.waits.cycles(), [&](const Cycle& cycle) {
    return std::ranges::any_of(cycle.sides, [&](const Cycle::Side& side) {
      return std::ranges::count(side.parties, &process, &Gathering::Party::process) != 0;
    });
  });
}

// Some ranks wait in new_group, under a condition, for others that have gone past it.
std::optional<Finding> check_creation(const Analysis& analysis, const Gathering& gathering) {
  const Gathering::Party& party = leading_party(gathering);
  const Path path(analysis.locator, *party.process, party.site);
  if (!passes(path.frames, Landmark::kGroupCreation) || gathering.absent.empty() || !gathering.absent_are_certain ||
      gathering.waiters.empty())
    return std::nullopt;
  const auto has_gone_past = [&](const Process* absent) {
    const Call* last = absent->last_call();
    if (last == nullptr || (!absent->succeeded() && !waits_in_cycle(analysis, *absent))) return false;
    const Path theirs(analysis.locator, *absent, last->site);
    const size_t depth = path.shared_with(theirs);
    const bool is_further = depth < std::min(path.frames.size(), theirs.frames.size()) &&
                            theirs.frames[depth].line > path.frames[depth].line;
    return (absent->succeeded() || is_further) && std::ranges::any_of(path.blocks(), [&](const Path::Block& block) {
             const bool is_branch =
                 block.lines.kind == SourceBlock::Kind::kBranchOnRank ||
                 (block.lines.kind == SourceBlock::Kind::kBranch && !is_installed(path.frames[block.depth].file));
             return is_branch && !theirs.is_within(path, block);
           });
  };
  if (!std::ranges::all_of(gathering.absent, has_gone_past)) return std::nullopt;
  const Processes waiting = processes_of(gathering.waiters);
  Finding finding{.summary = fmt::format("only {} called new_group here; {} went past it", names_of(waiting),
                                         names_of(gathering.absent)),
                  .fix = std::string(kFix),
                  .data = {{"sides", std::vector<Facts>()}},
                  .place = {party.process, party.site},
                  .explains = {.standstills = gathering.absent}};
  std::ranges::copy(waiting, std::back_inserter(finding.explains.standstills));
  finding.evidence = {describe(analysis.locator, gathering)};
  if (party.member != nullptr && party.member->created_ns != 0)
    finding.evidence.emplace_back(
        "the group is split off its parent, which takes every rank, even with use_local_synchronization=True");
  return finding;
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const World& world : analysis.job.worlds) {
    if (auto finding = check_keys(analysis, world)) found.push_back(std::move(*finding));
  }
  for (const Gathering* gathering : analysis.waits.missed_gatherings()) {
    if (auto finding = found.empty() ? check_creation(analysis, *gathering) : std::nullopt)
      found.push_back(std::move(*finding));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "group-mismatch",
    .meaning =
        "Ranks create their process groups differently. PyTorch pairs the calls of new_group by their order, so a rank "
        "that leaves one out waits for ever in a later group, or gets one with other members. The call is at fault "
        "rather than a rank, so nobody is accused.",
    .example = R"(if rank in (1, 2):
    pair = dist.new_group([1, 2]))",
    .fix = "Call new_group on every rank, in the same order.",
    .data = "sides: ranks, members, location",
    .depth = Depth::kMisuse,
    .means_hang = true,
    .check = check};

}  // namespace gputrace::rules::group_mismatch
