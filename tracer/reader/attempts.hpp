// Sorts the processes of one run into attempts by what happened: a rank whose holder ended and that is taken again
// begins a new one. docs/clusters.md states the rules for users.
#pragma once

#include <cstdint>
#include <vector>

namespace gputrace {

// How far the clocks of two hosts may disagree.
inline constexpr int64_t kClockSkewNs = 10'000'000'000;
// The unit of a process's start time: Linux's USER_HZ is 100.
inline constexpr int64_t kStartTickNs = 10'000'000;

// What is known of one process. Times are by its own host's clock.
struct Life {
  uint64_t host = 0;
  uint64_t id = 0;          // Its pid, made unique across hosts and containers. It may be used again later.
  uint64_t parent = 0;      // Likewise.
  int64_t launched_ns = 0;  // When the command that led to it was given.
  int64_t started_ns = 0;
  int64_t last_alive_ns = 0;
  bool is_seen_to_end = false;  // A process that was killed unobserved may have lived long after its last sign.
  bool succeeded = false;
  bool used_gpu = false;
  int rank = -1;  // This and the next three are what its variables say.
  int world_size = -1;
  uint64_t rendezvous = 0;
  int restart_count = 0;
  std::vector<uint64_t> communicators;  // Identities that are equal on all members.
};

// A launcher, or a server beside a trainer that restarts, lives through several attempts.
struct AttemptRange {
  int first = 0;
  int last = 0;

  bool holds(int attempt) const { return first <= attempt && attempt <= last; }
  bool operator==(const AttemptRange&) const = default;
};

// One range for each life. An attempt's number is never below the restart count of its ranks.
std::vector<AttemptRange> assign_attempts(const std::vector<Life>& lives);

}  // namespace gputrace
