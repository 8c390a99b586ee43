#include "analyzers/model/communicators.hpp"

#include <algorithm>

namespace gputrace {
namespace {

const Operation* numbered(const std::vector<Operation>& operations, uint64_t sequence) {
  // The newest ones are numbered without a break.
  if (const uint64_t age = operations.empty() ? 0 : operations.back().sequence - sequence;
      age < operations.size() && operations.rbegin()[static_cast<ptrdiff_t>(age)].sequence == sequence)
    return &operations.rbegin()[static_cast<ptrdiff_t>(age)];
  const auto found = std::ranges::lower_bound(operations, sequence, {}, &Operation::sequence);
  return found != operations.end() && found->sequence == sequence ? &*found : nullptr;
}

}  // namespace

const Operation* Member::collective(uint64_t sequence) const { return numbered(collectives, sequence); }

const Operation* Member::transfer(Channel channel, uint64_t sequence) const {
  const auto found = transfers.find(channel);
  return found != transfers.end() ? numbered(found->second, sequence) : nullptr;
}

std::optional<uint32_t> Member::digest_at(uint64_t sequence) const {
  if (sequence > collective_count) return std::nullopt;
  if (const Operation* operation = collective(sequence)) return operation->digest;
  for (const auto& [checkpoint, digest] : checkpoints) {
    if (checkpoint == sequence) return digest;
  }
  return std::nullopt;
}

const Member* Communicator::member(int rank) const {
  const auto found = std::ranges::lower_bound(members, rank, {}, &Member::rank);
  return found != members.end() && (*found)->rank == rank ? *found : nullptr;
}

}  // namespace gputrace
