// Lays the ranks' recordings side by side, group by group, and makes members of communicators from them.
#pragma once

#include <span>

#include "analyzers/sources/dumps/recording.hpp"

namespace gputrace {

struct RecordedRank {
  Process* process;
  Recording* recording;  // Null for a traced one.

  // Set by add_members: for each of the recording's groups, the id of the process's member.
  std::vector<uint32_t> member_ids = {};
};

// `world_size` is the least that the evidence allows.
void add_members(std::span<RecordedRank> ranks, int world_size);

// Sets the digests so that they differ from the first collective on which any two members disagree. Returns that one.
std::optional<uint64_t> set_digests(std::span<Member* const> members);

// Makes each rank wait for its unfinished operations. Needs their members.
void add_recorded_waits(std::span<const RecordedRank> ranks);

}  // namespace gputrace
