// What a host does with its time, as far as its calls show. Traces store these numbers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gputrace {

enum class TimeUse : uint8_t {
  kWork,          // Between calls that follow each other closely.
  kAfterWait,     // Like kWork, but from a wait that left the GPU idle until the next launch.
  kPause,         // A millisecond or more without a call.
  kBeforeUpload,  // A pause that ends in a copy to the GPU.
  kLoading,       // Loading GPU code, and the pause before that.
  kCollection,    // In Python's garbage collector.
  kAllocator,     // In a call that allocates or frees.
  kOwnWait,       // Waiting for GPU work that includes no collective.
  kSharedWait,    // Waiting for GPU work that may in turn wait for other ranks.
  kNccl,          // Blocked in a call of NCCL's.
};
inline constexpr size_t kTimeUses = 10;

constexpr bool is_wait(TimeUse use) { return use >= TimeUse::kOwnWait; }
constexpr bool is_dense(TimeUse use) { return use <= TimeUse::kAfterWait; }

// What counts as a step. A later value replaces an earlier one once it is seen.
enum class StepBasis : uint32_t { kNone, kLoop, kBackward, kOptimizer };

// The first steps load code and fill caches. They are timed, but stay out of all totals.
inline constexpr uint64_t kWarmUpSteps = 2;

// Steps are sorted by how long they spent at a place: under 1 ms, under 4 ms, under 16 ms, and so on.
inline constexpr size_t kDurationClasses = 8;

}  // namespace gputrace
