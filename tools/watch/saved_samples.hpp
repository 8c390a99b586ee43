// The stacks that were seen in a process's pauses, and the file beside its trace that holds them.
#pragma once

#include "tools/watch/side_file.hpp"
#include "tracer/format/profile.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {

struct SampledStack {
  wire::Id total;  // The TimeTotal of the pause.
  uint32_t count;
  std::vector<Frame> frames;  // Innermost first.
};

// Keeps the most frequent, as far as they fit.
void save_samples(const SideFile& file, const wire::CpuShortage& shortage, std::vector<const SampledStack*> stacks);
// Appends what the file holds as definitions.
void add_samples(Trace& trace, const SideFile& file);

}  // namespace gputrace
