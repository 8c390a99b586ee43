// What is known of a process's whole run, however long: its steps, and what it did again and again.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "analyzers/model/units.hpp"
#include "tracer/values/operation_kind.hpp"

namespace gputrace {

// Steps are counted as a progress bar counts them: a process is at step 3 once it has done three.
struct Steps {
  enum class Basis { kNone, kOptimizer, kBackward, kLoop };

  Basis basis = Basis::kNone;
  uint64_t count = 0;
  Site site;                       // Of the optimizer's step, of backward(), or of the loop's first work.
  std::vector<int64_t> latest_ns;  // When the latest ones were counted, oldest first.

  // Nothing if there are no steps, or that time is too long ago.
  std::optional<uint64_t> at(int64_t time_ns) const;
};

// All calls of one kind of collective or transfer at one place.
struct CollectiveSite {
  Site site;
  OperationKind kind = OperationKind::kAllReduce;
  uint8_t type = 0;
  uint64_t largest_count = 0;
  uint64_t calls = 0;
  int64_t last_ns = 0;
  uint64_t last_step = 0;  // Of training; zero in any other loop.
};

// All exceptions of one type that came to one handler by one way.
struct CaughtExceptions {
  Site site;  // The traceback, whose outermost frame has the handler.
  std::string type;
  std::string message;
  uint64_t count = 0;
  int64_t last_ns = 0;
  uint64_t last_step = 0;  // Of training; zero in any other loop.
};

}  // namespace gputrace
