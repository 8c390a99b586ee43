// All processes of one attempt of one run, joined into communicators, worlds and ranks.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <set>

#include "analyzers/model/process.hpp"

namespace gputrace {

// Ranks that number each other from zero. Most jobs are one world; a trainer with its inference server is two.
struct World {
  int size = 0;
  std::map<int, const Process*> by_rank;

  const Process* process_of(int rank) const {
    const auto found = by_rank.find(rank);
    return found != by_rank.end() ? found->second : nullptr;
  }
  bool complete() const { return static_cast<int>(by_rank.size()) >= size; }
};

// Who ended the job, if it did not end by itself.
enum class Stop { kNone, kFromOutside, kHangTimeout, kStallTimeout };

// Its parts point to each other, so it can be moved but not copied.
struct Job {
  std::vector<std::unique_ptr<Process>> processes;  // By world and rank, then the others.
  std::deque<Communicator> communicators;           // Oldest first.
  std::vector<World> worlds;                        // Oldest first; none if the job has no ranks.
  std::set<std::string, std::less<>> used_gpus;     // The UUIDs of those that any process worked on.
  std::map<std::string, HostEvidence> hosts;        // One for each process's host.
  int64_t last_seen_ns = 0;
  bool all_ended = true;  // Not counting launchers.
  Stop stop = Stop::kNone;

  // Of all worlds together.
  int rank_count() const {
    int count = 0;
    for (const World& world : worlds) count += world.size;
    return count;
  }
  // The step that all of its training ranks have reached; without any, that of its other loops.
  std::optional<uint64_t> step() const;
  const HostEvidence& host_of(const Process& process) const { return hosts.at(process.host); }
  bool has_traces() const {
    return std::ranges::any_of(processes, [](const auto& process) { return process->provenance.is_traced; });
  }
  bool was_timed_out() const { return stop == Stop::kHangTimeout || stop == Stop::kStallTimeout; }
};

// What the analysis needs from outside the evidence. The tools supply it, since it reads libraries and sources.
class Locator {
 public:
  virtual ~Locator() = default;
  // The innermost frame of the user's own code.
  virtual std::optional<Frame> location(const Process& process, Site site) = 0;
  // Native and Python frames, innermost first. `complete` keeps those of frameworks and the interpreter.
  virtual std::vector<Frame> stack(const Process& process, Site site, bool complete) = 0;
  // Empty if it is not available.
  virtual std::string source_line(const Process& process, const Frame& frame) = 0;
  // Those that hold the frame's line, innermost first.
  virtual std::vector<SourceBlock> blocks_around(const Process&, const Frame&) { return {}; }
};

}  // namespace gputrace
