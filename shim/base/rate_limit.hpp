// Keeps exceptions that a job uses as control flow from costing it much.
#pragma once

#include <atomic>

#include "tracer/writer/clock.hpp"

namespace gputrace::shim {

// Allows a burst of 64, then 50 a second.
class RateLimit {
 public:
  bool allows() {
    constexpr int64_t kIntervalNs = 20'000'000;
    constexpr int64_t kBurst = 64;
    const int64_t now = clock_ns(CLOCK_MONOTONIC_COARSE);
    const int64_t due = due_ns_.load(std::memory_order_relaxed);
    if (due - now > kBurst * kIntervalNs) return false;
    due_ns_.store((due > now ? due : now) + kIntervalNs, std::memory_order_relaxed);
    return true;
  }

 private:
  std::atomic<int64_t> due_ns_;
};

}  // namespace gputrace::shim
