// Definitions that say where a process's time and memory went. They are updated in place, and so outlive the rings.
// Durations are ticks.
#pragma once

#include "tracer/format/definitions.hpp"
#include "tracer/values/time_use.hpp"

namespace gputrace::wire {

// One step, or several in a row.
struct StepSpan {
  uint64_t first_step;
  uint64_t ended;
  uint32_t steps;
  Id longest;  // The TimeTotal of the longest stretch that was no wait.
  float ticks[kTimeUses];
};

// Tail: two arrays of `capacity` StepSpans. The first is a ring of the latest steps. The second covers all of them, in
// spans that are joined in pairs whenever it is full.
struct StepTimes : Typed<Type::kStepTimes> {
  uint32_t capacity;
  uint32_t era;  // Incremented when the basis of steps changes. Totals of an earlier era are void.
  StepBasis basis;
  uint32_t whole_count;
  uint64_t recent_count;
  uint64_t first_step;
  uint64_t open_step;       // The one that has not ended.
  uint64_t measured_steps;  // Those after the warm-up, which the rest is about.
  uint64_t measured[kTimeUses];
  uint64_t outlasting_work;  // As in a TimeTotal, for all of the use kWork.
  StepSpan slowest;
};

struct TimeShare {
  uint64_t ticks;
  uint64_t idle;  // The part in which the GPU is known to have had nothing to do.
  uint64_t calls;
};

// One use of time at one place.
struct TimeTotal : Typed<Type::kTimeTotal> {
  Site site;    // Of the call, or of the one that ended the stretch.
  Site before;  // Of the call before a pause.
  TimeUse use;
  uint8_t reserved[3];
  uint32_t era;
  uint64_t open_step;  // The latest step that came here. What it spent is in `open`, and in none of the rest.
  TimeShare open;
  TimeShare closed;
  // Host time during which the GPU ran out of work, as shown by the next wait ending at once.
  uint64_t outlasting;
  uint64_t most;       // In one step,
  uint64_t most_step;  // and which that was.
  uint64_t class_ticks[kDurationClasses];
  uint32_t class_steps[kDurationClasses];
};

inline void close_open_step(TimeTotal& total, double ns_per_tick) {
  if (total.open.calls == 0) return;
  size_t index = 0;
  const double spent_ns = static_cast<double>(total.open.ticks) * ns_per_tick;
  for (double limit_ns = 1e6; index + 1 < kDurationClasses && spent_ns >= limit_ns; limit_ns *= 4) ++index;
  total.class_ticks[index] += total.open.ticks;
  ++total.class_steps[index];
  if (total.open.ticks > total.most) {
    total.most = total.open.ticks;
    total.most_step = total.open_step;
  }
  total.closed = {total.closed.ticks + total.open.ticks, total.closed.idle + total.open.idle,
                  total.closed.calls + total.open.calls};
  total.open = {};
}

inline constexpr size_t kListedPauses = 32;

// Tells `gputrace run` when to look at a stack, and afterwards which pause it has seen.
struct Pulse : Typed<Type::kPulse> {
  uint64_t clocked;   // All time up to this tick has been accounted for.
  int32_t thread;     // The one that drives the GPU.
  uint32_t is_known;  // Its time is accounted for: it is in a wait, or in the garbage collector.
  uint64_t pause_count;
  struct {
    uint64_t began;
    Id total;
    uint32_t reserved;
  } pauses[kListedPauses];
};

// How often a stack was seen during the pauses of a TimeTotal. A reader adds these and the next from the sampler's
// file.
struct PauseSamples : Typed<Type::kPauseSamples> {
  Id total;
  Id stack;
  uint64_t count;
};

// While the process was stepping.
struct CpuShortage : Typed<Type::kCpuShortage> {
  int64_t watched_ns;
  int64_t queued_ns;     // Its driving thread was ready, but had no CPU.
  int64_t throttled_ns;  // Its cgroup had used up its quota.
};

inline constexpr size_t kMemorySpans = 128;

// What a process holds of one GPU's memory.
struct DeviceMemory : Typed<Type::kDeviceMemory> {
  int32_t device;
  uint32_t era;  // Of the StepTimes whose steps these are.
  uint64_t bytes;
  uint64_t peak;
  uint64_t peak_step;
  uint64_t peak_count;  // How often the peak has risen.
  uint64_t span_steps;  // Span n starts at step n * span_steps. Nothing has changed since the last one.
  uint64_t span_count;
  struct {
    uint64_t most;
    uint64_t last;
  } spans[kMemorySpans];
};

// The part of that which was allocated at one place.
struct MemoryTotal : Typed<Type::kMemoryTotal> {
  Site site;
  int32_t device;
  uint32_t settled_era;
  uint64_t bytes;
  uint64_t blocks;
  uint64_t at_peak;     // What it held at the device's peak, unless that has risen since its last change:
  uint64_t peak_count;  // then this is behind the device's, and `bytes` is the answer.
  uint64_t settled;     // What it held after the warm-up; `bytes` if `settled_era` is not the present one.
};

static_assert(sizeof(StepSpan) == 64 && sizeof(StepTimes) == 200 && sizeof(TimeTotal) == 200 && sizeof(Pulse) == 536 &&
              sizeof(DeviceMemory) == 2104 && sizeof(MemoryTotal) == 56);

}  // namespace gputrace::wire
