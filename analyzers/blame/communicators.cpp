// Joins the processes' members into communicators, and uses those to compare the hosts' clocks.
#include <algorithm>
#include <unordered_map>
#include <utility>

#include "analyzers/blame/steps.hpp"

namespace gputrace {
namespace {

// ncclCommSplit orders ranks by key, then by their rank in the parent. This is needed only if the new communicator was
// never used.
void number_split(std::vector<Member*>& members) {
  std::ranges::sort(members, {}, [](const Member* member) {
    const Member* parent = member->process->member(member->parent);
    return std::pair(member->key, parent != nullptr ? parent->rank : 0);
  });
  for (size_t rank = 0; rank < members.size(); ++rank) members[rank]->rank = static_cast<int>(rank);
}

std::vector<std::vector<Member*>> members_by_identity(Job& job) {
  std::unordered_map<uint64_t, uint64_t> aliases;
  for (const auto& process : job.processes) {
    for (const Member& member : process->members) {
      if (member.alias != 0) aliases[member.alias] = member.identity;
    }
  }
  std::unordered_map<uint64_t, size_t> index_of;
  std::vector<std::vector<Member*>> groups;
  for (const auto& process : job.processes) {
    for (Member& member : process->members) {
      member.process = process.get();
      const auto alias = aliases.find(member.identity);
      const auto [entry, is_new] =
          index_of.emplace(alias != aliases.end() ? alias->second : member.identity, groups.size());
      if (is_new) groups.emplace_back();
      groups[entry->second].push_back(&member);
    }
  }
  return groups;
}

}  // namespace

void join_communicators(Job& job) {
  for (std::vector<Member*>& members : members_by_identity(job)) {
    Communicator& communicator = job.communicators.emplace_back();
    for (Member* member : members) {
      member->communicator = &communicator;
      communicator.size = std::max(communicator.size, member->size);
    }
    const bool has_unplaced = std::ranges::any_of(members, [](const Member* member) { return member->rank < 0; });
    if (has_unplaced && (communicator.size == 0 || communicator.size == static_cast<int>(members.size())))
      number_split(members);
    std::ranges::stable_sort(members, {}, &Member::rank);
    communicator.members.assign(members.begin(), members.end());
  }
}

// Creating a communicator returns on all ranks at about the same moment, which gives the offsets between hosts' clocks.
// That is coarser than a synchronised clock, so small offsets are ignored.
void align_clocks(Job& job) {
  constexpr int64_t kNoticeable = kSecond / 2;
  std::map<std::string_view, int64_t> offsets;
  const auto was_created = [](const Member* member) { return member->created_ns != 0; };
  for (bool grew = true; std::exchange(grew, false);) {
    for (const Communicator& communicator : job.communicators) {
      const auto anchor = std::ranges::find_if(communicator.members, [&](const Member* member) {
        return was_created(member) && (offsets.empty() || offsets.contains(member->process->host));
      });
      if (anchor == communicator.members.end()) continue;
      const int64_t moment_ns = (*anchor)->created_ns + offsets[(*anchor)->process->host];
      for (const Member* member : communicator.members) {
        const int64_t offset_ns = moment_ns - member->created_ns;
        if (was_created(member))
          grew |= offsets.emplace(member->process->host, std::abs(offset_ns) < kNoticeable ? 0 : offset_ns).second;
      }
    }
  }
  // Bounded, so that no sum with a time can overflow.
  constexpr int64_t kLargest = 1'000'000'000 * kSecond;
  for (const auto& process : job.processes)
    process->clock_offset_ns = std::clamp(offsets[process->host], -kLargest, kLargest);
}

}  // namespace gputrace
