// What a program is busy with, and whose memory an allocation is, by the frames of a stack.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "analyzers/model/stacks.hpp"

namespace gputrace {

enum class Activity {
  kData,
  kCollection,
  kCompilation,
  kAllocator,
  kCheckpoint,
  kResting,    // Waiting for a request, or for another thread.
  kHost,       // Any other pause.
  kLaunching,  // The host's work between calls that follow each other closely.
  kAfterWait,  // Like kLaunching, but the GPU is idle because the host had waited for it.
  kNoCpu,
  kGpu,
  kRanks,
};

// Frames are innermost first.
std::optional<Activity> activity_of(std::span<const Frame> frames);
// Whether a line of the user's takes an iterator's next item, and whether it seems to be about a batch of data.
bool takes_next_item(std::string_view line);
bool mentions_data(std::string_view line);

struct Allocator {
  enum class Kind {
    kDirect,
    kCache,  // It keeps freed memory, so the line that made it grow need not be the one that uses that memory now.
    kArena,  // It takes most of the GPU at its start.
    kNccl,
  };

  std::string name;
  Kind kind = Kind::kDirect;
  std::string_view limit = {};  // How to make it take less.
};
Allocator allocator_of(const Stacks& stacks, Site site);

}  // namespace gputrace
