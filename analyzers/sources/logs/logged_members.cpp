#include "analyzers/sources/logs/logged_members.hpp"

#include <algorithm>

namespace gputrace {
namespace {

struct Part {
  size_t person;
  const LoggedCommunicator* communicator;
};

// In a log that begins in the middle of a job, the ranks' lines would be paired wrongly. So each member needs the line
// of its creation, or else must start at opCount 0 and have as many lines as the others.
bool can_be_paired(const std::vector<Part>& parts) {
  const LoggedCommunicator& first = *parts.front().communicator;
  return parts.size() > 1 && std::ssize(parts) <= first.size && std::ranges::all_of(parts, [&](const Part& part) {
           const LoggedCommunicator& own = *part.communicator;
           return own.is_from_start || (own.starts_at_zero && own.count == first.count);
         });
}

}  // namespace

std::vector<std::vector<LoggedMember>> logged_members(const People& people) {
  std::map<uint64_t, std::vector<Part>> by_identity;
  for (size_t person = 0; person < people.all.size(); ++person) {
    for (const Voice* voice : people.all[person].voices) {
      for (const auto& [address, communicator] : voice->communicators) {
        const bool is_identified = communicator.identity != 0 || voice->communicators.size() == 1;
        if (communicator.count != 0 && is_identified)
          by_identity[communicator.identity + communicator.size].push_back({person, &communicator});
      }
    }
  }
  std::vector<std::vector<LoggedMember>> members(people.all.size());
  for (const auto& [identity, parts] : by_identity) {
    if (!can_be_paired(parts)) continue;
    for (const auto& [person, communicator] : parts) {
      Member member{.identity = identity,
                    .rank = communicator->rank < communicator->size ? std::max(communicator->rank, -1) : -1,
                    .size = communicator->size,
                    .collective_count = communicator->count,
                    .collectives = {communicator->latest.begin(), communicator->latest.end()}};
      members[person].push_back({std::move(member), &communicator->last});
    }
  }
  return members;
}

}  // namespace gputrace
