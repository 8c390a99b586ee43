// The way by which a rank came to a call: its whole stack, and the loops and branches that each frame is in.
#pragma once

#include "analyzers/model/job.hpp"

namespace gputrace {

class Path {
 public:
  Path(Locator& locator, const Process& process, Site site);

  // How many frames, from the outermost on, are on the same lines in both.
  size_t shared_with(const Path& other) const;
  bool operator==(const Path& other) const;

  // A block of source code, such as a loop or a branch, around the frame at `depth`.
  struct Block {
    size_t depth;
    SourceBlock lines;
  };
  // Innermost first, and only outside frameworks.
  std::vector<Block> blocks() const;
  // Whether this path runs through a block of the other's.
  bool is_within(const Path& other, const Block& block) const;

  // The innermost branch on the rank that this path has taken and the other has not; for a decorator, its frame.
  std::optional<Frame> rank_condition_against(const Path& other) const;
  // The innermost frame that differs from the other path's and is not in a framework.
  std::optional<Frame> innermost_own_frame(const Path& other) const;

  std::vector<Frame> frames;  // Outermost first.

 private:
  Locator* locator_;
  const Process* process_;
};

// NCCL goes on pairing the calls of ranks that are out of step as long as their sizes agree. Returns the first such
// wrong pair before `sequence`, or `sequence` if there is none. Calls from different lines do not count if the ranks
// are in step again afterwards, as is common with barriers.
uint64_t first_shifted_pair(Locator& locator, const Member& one, const Member& other, uint64_t sequence);

// How often the process has called collectives by that path, since it started.
uint64_t calls_by(Locator& locator, const Process& process, const Path& path);

}  // namespace gputrace
