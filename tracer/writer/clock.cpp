#include "tracer/writer/clock.hpp"

#include <atomic>

#include "tracer/inspect/small_file.hpp"

namespace gputrace {

bool ticks_are_cycles = false;

namespace {

struct Reading {
  uint64_t ticks;
  int64_t monotonic_ns;
};

// A thread that is descheduled between the two clocks would skew the rate, so such readings are taken again.
Reading read_both_clocks() {
  constexpr uint64_t kUninterrupted = 2000;
  for (int attempts_left = 3;; --attempts_left) {
    const uint64_t before = ticks();
    const int64_t monotonic_ns = clock_ns(CLOCK_MONOTONIC);
    const uint64_t elapsed = ticks() - before;
    if (elapsed < kUninterrupted || attempts_left == 0) return {before + elapsed / 2, monotonic_ns};
  }
}

// The kernel offers the cycle counter as a clock only while it finds it steady and equal on all cores.
bool cycle_counter_is_reliable() {
  char buffer[128];
  std::string_view sources =
      read_small_file("/sys/devices/system/clocksource/clocksource0/available_clocksource", buffer);
  while (!sources.empty()) {
    if (take_until(sources, ' ') == arch::kCycleClock) return true;
  }
  return false;
}

}  // namespace

void ClockCalibration::start(wire::Clock& clock) {
  ticks_are_cycles = cycle_counter_is_reliable();
  const Reading origin = read_both_clocks();
  origin_monotonic_ns_ = origin.monotonic_ns;
  const int64_t now = clock_ns(CLOCK_REALTIME);
  clock = {origin.ticks, now, 1.0, now};
}

void ClockCalibration::update(wire::Clock& clock) const {
  const Reading now = read_both_clocks();
  const int64_t elapsed_ns = now.monotonic_ns - origin_monotonic_ns_;
  if (now.ticks > clock.origin_ticks) {
    const double rate = static_cast<double>(elapsed_ns) / static_cast<double>(now.ticks - clock.origin_ticks);
    std::atomic_ref(clock.ns_per_tick).store(rate, std::memory_order_relaxed);
  }
  std::atomic_ref(clock.last_seen_ns).store(clock.origin_ns + elapsed_ns, std::memory_order_relaxed);
}

}  // namespace gputrace
