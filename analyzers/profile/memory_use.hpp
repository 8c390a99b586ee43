// Who holds a GPU's memory, and how that grows.
#pragma once

#include "analyzers/knowledge/activities.hpp"
#include "analyzers/model/job.hpp"

namespace gputrace {

struct MemoryLine {
  Site site;
  std::optional<Frame> frame;
  uint64_t bytes = 0;  // At the moment that was asked about.
  uint64_t grown = 0;  // From the warm-up to then.
};

struct LibraryMemory {
  Allocator allocator;
  uint64_t bytes = 0;
  std::vector<MemoryLine> lines;  // The largest first.
};

enum class Moment { kPeak, kEnd };
// The moment to report on: the end, unless the process had by then freed most of its memory.
Moment telling_moment(const MemoryProfile& memory);

// The largest first.
std::vector<LibraryMemory> libraries_of(const Process& process, const MemoryProfile& memory, Moment moment,
                                        Locator& locator);

// Null if the process has allocated nothing there.
const MemoryProfile* memory_on(const Process& process, int ordinal);

struct GpuUsers {
  const Process* first;  // `device` is the GPU as this process saw it.
  const Device* device;
  std::vector<std::pair<const Process*, const MemoryProfile*>> users;

  uint64_t peak() const;
};
// Each physical GPU that the job has allocated on, in the order of the ranks.
std::vector<GpuUsers> gpu_users(const Job& job);

struct Growth {
  uint64_t from_step;
  uint64_t to_step;
  uint64_t bytes;    // Added in those steps.
  uint64_t reached;  // Held after them.

  double bytes_per_step() const { return static_cast<double>(bytes) / static_cast<double>(to_step - from_step); }
};
// Empty unless the memory has risen steadily up to the last step, with no sign of levelling off.
std::optional<Growth> growth_of(const Process& process, const MemoryProfile& memory);

// The library and line that grew most; no line if none did.
std::pair<Allocator, std::optional<MemoryLine>> fastest_grower(const std::vector<LibraryMemory>& libraries);

}  // namespace gputrace
