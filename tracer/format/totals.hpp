// Definitions that sum up what a process did again and again. They are updated in place, and so outlive the rings.
#pragma once

#include <algorithm>

#include "tracer/format/definitions.hpp"
#include "tracer/values/operation_kind.hpp"

namespace gputrace::wire {

enum class PassKind : uint32_t {
  kBackward,
  kOptimizer,  // Counted only if a backward pass came since the last.
};

inline constexpr size_t kTimedPasses = 512;

struct Passes : Typed<Type::kPasses> {
  PassKind kind;
  uint32_t was_captured;  // One went into a graph, whose launches then make further ones.
  Site site;              // Of the latest.
  uint64_t count;
  uint64_t began[kTimedPasses];  // Pass n, from zero, is at n % kTimedPasses.
};

// Detects loops without reading code. Frames get rising ids as a program first reaches them, so the larger id of a site
// gives its order in the program. Work at a site that is not later than the previous one means that the thread has
// jumped back to the head of a loop.
constexpr uint64_t order_of(Site site) {
  return uint64_t{std::max(site.python, site.native)} << 32 | std::min(site.python, site.native);
}

// A call from Python may launch several kernels, each from another native site.
constexpr bool is_same_call(Site one, Site other) {
  return one.python == other.python && (one.python != 0 || one.native == other.native);
}

struct Loop : Typed<Type::kLoop> {
  Site head;
  int32_t thread;
  uint32_t is_one_call;  // It counts the returns from the head's own call, and another record those from further on.
  uint64_t returns;
  uint64_t first_ticks;  // Of the first return and of the last, as are the next two.
  uint64_t last_ticks;
  uint64_t first_work;  // How many launches and collectives the thread had made.
  uint64_t last_work;
};

// Estimates the launches and collectives of a loop with at least two returns. It adds one pass before the first return
// and one after the last.
constexpr double work_in(const Loop& loop) {
  const auto returns = static_cast<double>(loop.returns);
  return static_cast<double>(loop.last_work - loop.first_work) / (returns - 1) * (returns + 1);
}

// A job's steps are the passes of the outermost loop that holds this share of the busiest one's work. Those inside it
// run over layers, blocks or chunks.
inline constexpr double kMostOfTheWork = 0.6;
constexpr std::pair<uint64_t, uint32_t> depth_of(const Loop& loop) { return {order_of(loop.head), loop.is_one_call}; }

// One kind of collective or transfer, at one place.
struct CollectiveSite : Typed<Type::kCollectiveSite> {
  Site site;
  OperationKind operation;
  uint8_t type;  // Of the call with the largest count.
  uint8_t reserved[6];
  uint64_t largest_count;
  uint64_t calls;
  uint64_t last_ticks;
  uint64_t last_step;  // Training steps that were done by then.
};

// Python exceptions of one type that came to a handler by one way. Tail: the message of the first.
struct CaughtExceptions : Typed<Type::kCaughtExceptions> {
  Id traceback;  // Its outermost frame has the handler.
  Id type;
  uint64_t count;
  uint64_t last_ticks;
  uint64_t last_step;
};

static_assert(sizeof(Passes) == 4120 && sizeof(Loop) == 56 && sizeof(CollectiveSite) == 48 &&
              sizeof(CaughtExceptions) == 32);

}  // namespace gputrace::wire
