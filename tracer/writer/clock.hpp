// Timestamps. Events hold raw ticks; the reader converts them with the rate kept in the header.
#pragma once

#include <cstdint>
#include <ctime>

#include "tracer/arch/arch.hpp"
#include "tracer/format/layout.hpp"

namespace gputrace {

inline int64_t clock_ns(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000LL + now.tv_nsec;
}

extern bool ticks_are_cycles;

inline uint64_t ticks() {
  if (ticks_are_cycles) [[likely]]
    return arch::read_cycles();
  return clock_ns(CLOCK_MONOTONIC);
}

class ClockCalibration {
 public:
  void start(wire::Clock& clock);
  // Refines the rate, and notes that the process is alive.
  void update(wire::Clock& clock) const;

 private:
  int64_t origin_monotonic_ns_;
};

}  // namespace gputrace
